"""Give your own pieces the names that specs and saved models know them by."""

from twinrl.core.graph.distribution import DISTRIBUTIONS, Distribution
from twinrl.core.graph.encoder import ENCODERS, Encoder
from twinrl.core.graph.layer import LAYERS, Layer
from twinrl.core.graph.preprocessor import PREPROCESSORS, Preprocessor
from twinrl.core.model import spec as model  # noqa: F401  Importing it registers the built-in names, which are then taken.


def register_distribution(name: str, cls: type[Distribution]) -> None:
    """Let a head select `cls` with `distribution: {type: name}`.

    Args:
        name: Any that no built-in distribution has. Registering it again replaces the class.
        cls: A subclass of `twinrl.Distribution`.
    """
    DISTRIBUTIONS.add(name, cls)


def register_layer(name: str, cls: type[Layer]) -> None:
    """Let a stack list `cls` as `{type: name}`.

    Args:
        name: Any that no built-in layer has. Registering it again replaces the class.
        cls: A subclass of `twinrl.Layer`.
    """
    LAYERS.add(name, cls)


def register_model(name: str, cls: type[Encoder]) -> None:
    """Let a spec select `cls` wherever it takes an encoder.

    Args:
        name: Any that no built-in encoder has. Registering it again replaces the class.
        cls: A subclass of `twinrl.Encoder`.
    """
    ENCODERS.add(name, cls)


def register_preprocessor(name: str, cls: type[Preprocessor]) -> None:
    """Let a spec list `cls` under `preprocessors`.

    Args:
        name: Any that no built-in preprocessor has. Registering it again replaces the class.
        cls: A subclass of `twinrl.Preprocessor`.
    """
    PREPROCESSORS.add(name, cls)
