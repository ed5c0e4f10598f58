"""Give your own pieces the names that specs and saved models know them by.

A piece may take the name of a built-in one, which is always reached as `twinrl.NAME`.
"""

from twinrl.core.graph.distribution import DISTRIBUTIONS, Distribution
from twinrl.core.graph.encoder import ENCODERS, Encoder
from twinrl.core.graph.head import HEADS, Head
from twinrl.core.graph.layer import LAYERS, Layer
from twinrl.core.graph.memory import MEMORIES, Memory
from twinrl.core.graph.preprocessor import PREPROCESSORS, Preprocessor
from twinrl.core.model import built_in  # noqa: F401  Importing it registers the built-in classes, which are refused.


def register_distribution(name: str, cls: type[Distribution]) -> None:
    """Let a head select `cls` with `distribution: {type: name}`.

    Args:
        name: What specs call it. Registering it again replaces the class.
        cls: A subclass of `twinrl.Distribution`.
    """
    DISTRIBUTIONS.add(name, cls)


def register_head(name: str, cls: type[Head]) -> None:
    """Let a spec select `cls` with `head: {type: name}`.

    Args:
        name: What specs call it. Registering it again replaces the class.
        cls: A subclass of `twinrl.Head`.
    """
    HEADS.add(name, cls)


def register_layer(name: str, cls: type[Layer]) -> None:
    """Let a stack list `cls` as `{type: name}`.

    Args:
        name: What specs call it. Registering it again replaces the class.
        cls: A subclass of `twinrl.Layer`.
    """
    LAYERS.add(name, cls)


def register_memory(name: str, cls: type[Memory]) -> None:
    """Let a spec select `cls` with `memory: {type: name}`.

    Args:
        name: What specs call it. Registering it again replaces the class.
        cls: A subclass of `twinrl.Memory`.
    """
    MEMORIES.add(name, cls)


def register_encoder(name: str, cls: type[Encoder]) -> None:
    """Let a spec select `cls` wherever it takes an encoder.

    Args:
        name: What specs call it. Registering it again replaces the class.
        cls: A subclass of `twinrl.Encoder`.
    """
    ENCODERS.add(name, cls)


register_model = register_encoder


def register_preprocessor(name: str, cls: type[Preprocessor]) -> None:
    """Let a spec list `cls` under `preprocessors`.

    Args:
        name: What specs call it. Registering it again replaces the class.
        cls: A subclass of `twinrl.Preprocessor`.
    """
    PREPROCESSORS.add(name, cls)
