"""The `critic` option of an algorithm that has critics."""

from typing import Any

from twinrl import Options
from twinrl.typing import Activation, EncoderSpec, MemorySpec, PreprocessorSpec, Sizes


class Critic(Options):
    """`encoder` and `memory` read the observation, and `hidden` their features and any action."""

    preprocessors: tuple[PreprocessorSpec, ...] | None = None
    """Left out: those of the model."""
    encoder: EncoderSpec | None = None
    memory: MemorySpec | None = None
    """Left out: one like the model's, with weights of its own."""
    hidden: Sizes = (256, 256)
    activation: Activation = "relu"
    layer_norm: bool = False

    def spec(self, head_type: str, **head_options: Any) -> dict[str, Any]:
        """Return the spec of a network with these layers, and a head of the given type."""
        layers = {"hidden": self.hidden, "activation": self.activation, "layer_norm": self.layer_norm}
        spec = {"encoder": self.encoder, "head": {"type": head_type, **layers, **head_options}}
        optional = {"preprocessors": self.preprocessors, "memory": self.memory}
        return spec | {key: value for key, value in optional.items() if value is not None}
