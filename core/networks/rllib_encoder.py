"""The encoder that RLlib's catalogue picks for a space. It resolves to ordinary encoders, and is never saved."""

import warnings
from typing import Any, Self

from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.networks.activations import Activation
from twinrl.core.networks.composites import MultiInput
from twinrl.core.networks.encoders import ENCODERS, Encoder
from twinrl.core.networks.image_layers import Conv
from twinrl.core.networks.initializers import Init, Initializer
from twinrl.core.networks.layers import Dense, Layer
from twinrl.core.networks.stacks import Sizes, Stack
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import Size

# RLlib's filters for a square image, by its side.
_FILTERS = {
    96: [(16, 8, 4), (32, 4, 2), (256, 11, 2)],
    84: [(16, 8, 4), (32, 4, 2), (256, 11, 1)],
    64: [(16, 4, 2), (32, 4, 2), (64, 4, 2), (128, 4, 2)],
    42: [(16, 4, 2), (32, 4, 2), (256, 11, 1)],
    10: [(16, 5, 2), (32, 5, 2)],
}


def _rank(space: Space) -> int:
    return len(space.shape) if isinstance(space, spaces.Box) else 0


@ENCODERS.ships("rllib")
class RllibEncoder(Encoder):
    """What `ModelSpec.from_rllib` gives, since a config does not say what its observations are."""

    fcnet_hiddens: Sizes = (256, 256)
    fcnet_activation: Activation = "tanh"
    fcnet_init: Init = Initializer(type="normc")
    conv_filters: tuple[tuple[Any, ...], ...] | None = None
    conv_activation: Activation = "relu"
    conv_init: Init = Initializer(type="glorot_uniform")
    post_fcnet_hiddens: Sizes = ()
    post_fcnet_activation: Activation | None = None
    """Left out, it is relu; but right after `fcnet_hiddens` RLlib goes on with their activation."""
    post_fcnet_init: Init = Initializer(type="normc")
    outputs: Size | None = None
    """Under `output_layer: false`, the width of the last layer."""

    def sized(self, scores: int) -> Self:
        return self.replace(outputs=scores)

    def resolve(self, space: Space) -> Any:
        ranks = [_rank(leaf) for _, leaf in tree.leaves(space)]
        self._report_unused(ranks)
        if tree.children(space) is not None and max(ranks) > 1:
            if self.outputs is not None:
                raise SpecError("no_final_linear has no meaning for nested observations that hold an image.")
            post = {"hidden": self.post_fcnet_hiddens, "activation": self.post_fcnet_activation or "relu"}
            return self._branch(space).replace(**post, init=self.post_fcnet_init).resolve(space)
        follows_dense = _rank(space) != 3 and self.fcnet_hiddens
        activation = self.post_fcnet_activation or (self.fcnet_activation if follows_dense else "relu")
        layers = self._body(space) + _dense(self.post_fcnet_hiddens, activation, self.post_fcnet_init)
        if self.outputs is not None:
            last = layers.pop() if layers else Dense(units=1, activation=activation, init=self.fcnet_init)
            layers.append(last.replace(**{"channels" if isinstance(last, Conv) else "units": self.outputs}))
        return Stack(layers=tuple(layers)).resolve(space)

    def _report_unused(self, ranks: list[int]) -> None:
        for prefix, used in (("conv_", 3 in ranks), ("fcnet_", set(ranks) != {3})):
            for key, field in RllibEncoder.model_fields.items():
                if key.startswith(prefix) and not used and getattr(self, key) != field.default:
                    reason = "RLlib gives convolutions to a Box of rank 3, and dense layers to the rest"
                    warnings.warn(
                        f"RLlib config: {key} does not apply to this space: {reason}.", stacklevel=2
                    )

    def _branch(self, space: Space) -> Encoder:
        parts = tree.children(space)
        if parts is None:
            return Stack(layers=tuple(self._body(space)))
        inputs = {str(key): self._branch(part) for key, part in parts if any(tree.leaves(part))}
        return MultiInput(inputs=inputs)

    def _body(self, space: Any) -> list[Layer]:
        if _rank(space) != 3:
            return _dense(self.fcnet_hiddens, self.fcnet_activation, self.fcnet_init)
        side = space.shape[1]
        filters = self.conv_filters or (_FILTERS.get(side) if side in space.shape[::2] else None)
        if filters is None:
            raise SpecError(
                f"RLlib has no default filters for images of shape {space.shape}. Set conv_filters."
            )
        layers: list[Layer] = []
        for index, entry in enumerate(filters):
            if len(entry) not in (3, 4):
                raise SpecError(
                    f"conv_filters[{index}]: expected [channels, kernel, stride], got {list(entry)}."
                )
            # RLlib pads all but the last, unless a fourth entry says otherwise.
            padding: Any = entry[3] if len(entry) == 4 else "valid" if index == len(filters) - 1 else "same"
            geometry = dict(zip(("channels", "kernel", "stride"), entry, strict=False))
            layers.append(
                Conv(**geometry, padding=padding, activation=self.conv_activation, init=self.conv_init)
            )
        return layers


def _dense(sizes: Sizes, activation: str, init: Initializer) -> list[Layer]:
    return [Dense(units=units, activation=activation, init=init) for units in sizes]
