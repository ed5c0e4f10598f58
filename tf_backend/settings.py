"""The attributes that a user may set on a model's Keras layers after it is built."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from twinrl.core.graph import primitives
from twinrl.tf_backend import compat

_OF_THE_SPEC = (
    "activation", "recurrent_activation", "use_bias", "strides", "padding", "dilation_rate", "groups", "epsilon",
    "dropout", "recurrent_dropout", "go_backwards", "stateful", "dtype_policy",
)  # fmt: skip
"""These change a layer's output, so they must stay as the spec has them."""
_OF_TRAINING = ("trainable", "momentum")
"""These change only how it learns. A Keras file keeps them."""


def spec_settings(layer: keras.Layer) -> dict[str, object]:
    """Return the settings that a spec decides. A recurrent layer has most of them on its cell."""
    owners = (layer, getattr(layer, "cell", layer))
    return {name: getattr(owner, name) for owner in owners for name in _OF_THE_SPEC if hasattr(owner, name)}


def refuse_edits(primitive: primitives.Primitive, layer: keras.Layer, as_built: Mapping[str, object]) -> None:
    """Refuse a layer that is quantised, or whose `spec_settings` differ from those that it was built with."""
    if layer.quantization_mode:
        raise primitives.altered(primitive)
    for name, value in spec_settings(layer).items():
        if value != as_built[name]:
            raise primitives.edited(primitive.name, name)


def training_settings(layer: keras.Layer) -> list[dict[str, Any]]:
    """Return how `layer` and each layer inside it learn, as JSON values."""
    return [
        {
            name: getattr(inner, name)
            for name in _OF_TRAINING
            if isinstance(getattr(inner, name, None), bool | float)
        }
        for inner in compat.layers_within(layer)
    ]


def set_training_settings(layer: keras.Layer, settings: Sequence[Mapping[str, Any]]) -> None:
    """Undo `training_settings`. An outer layer comes first, since its `trainable` also sets those inside it."""
    for inner, values in zip(compat.layers_within(layer), settings, strict=True):
        for name in _OF_TRAINING:
            if name in values:
                setattr(inner, name, values[name])
