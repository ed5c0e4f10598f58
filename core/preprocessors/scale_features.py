"""Put raw features of mixed kinds on one scale, inside the model."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal, Self

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call
from twinrl.core.graph.layer import LAYERS, BuiltLayer, Layer
from twinrl.core.graph.preprocessor import PREPROCESSORS, BuiltPreprocessor, Preprocessor
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Array, Nest, Ops, Shape, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Key, Space
from twinrl.core.specs.options import AnyCase, Count, Number, Options, Positive

CLIP = 10.0
MISSING = float(np.finfo(np.float32).min)
"""Stands for a missing feature in an observation, where a NaN would be refused."""


class Column(Options):
    """How one raw feature reaches the encoder.

    A `number` gives `(x - center) / scale`, clipped. A `skewed` one is first replaced by
    `sign(x) * log(1 + |x| / unit)`. A `category` gives no number. Each of `levels`, and each code below
    `codes`, adds an entry that is 1 where the feature equals it, so a value never seen before gives zeros.
    A missing value gives zeros too, and with `flag_missing` a 1 in an entry of its own.
    """

    kind: Annotated[Literal["number", "skewed", "category"], AnyCase] = "number"
    center: Number = 0.0
    scale: Positive = 1.0
    unit: Positive = 1.0
    levels: tuple[Number, ...] = ()
    codes: Count = 0
    flag_missing: bool = False


class FeatureScaler:
    """Applies one `Column` to each raw feature.

    Attributes:
        width: The size of its output: the scaled numbers, then the flags of levels, then those of missing values.
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        number_indices = [index for index, column in enumerate(columns) if column.kind != "category"]
        numbers = [columns[index] for index in number_indices]
        self._number_indices = None if len(numbers) == len(columns) else np.array(number_indices, np.int64)
        self._is_skewed = np.array([column.kind == "skewed" for column in numbers], bool)
        self._has_skewed = bool(self._is_skewed.any())  # `torch.compile` cannot branch on an array.
        self._center = np.array([column.center for column in numbers])
        self._scale = np.array([column.scale for column in numbers])
        self._unit = np.array([column.unit for column in numbers])

        level_indices = []
        levels = []
        for index, column in enumerate(columns):
            for level in (*column.levels, *range(column.codes)):
                level_indices.append(index)
                levels.append(level)
        self._level_indices = np.array(level_indices, np.int64)
        self._levels = np.array(levels, np.float64)

        self._flagged_indices = np.flatnonzero([column.flag_missing for column in columns])
        self.width = len(numbers) + len(levels) + len(self._flagged_indices)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        """Return `[..., width]` for raw `x [..., features]`, in which NaN and `MISSING` are missing values."""
        parts = []
        if len(self._center):
            parts.append(self._standardise(ops, _take_features(ops, x, self._number_indices)))
        if len(self._levels):
            is_at_level = _take_features(ops, x, self._level_indices) == ops.asarray(self._levels)
            parts.append(ops.cast(is_at_level))
        if len(self._flagged_indices):
            present = _is_present(_take_features(ops, x, self._flagged_indices))
            parts.append(1.0 - ops.cast(present))
        return parts[0] if len(parts) == 1 else ops.concat(parts)

    def _standardise(self, ops: Ops, x: Tensor) -> Tensor:
        present = _is_present(x)
        x = ops.where(present, x, 0.0)
        if self._has_skewed:
            magnitude = ops.log(1.0 + ops.abs(x) / ops.asarray(self._unit))
            signed_log = ops.where(x < 0.0, -magnitude, magnitude)
            x = ops.where(ops.asarray(self._is_skewed, "bool"), signed_log, x)
        scaled = (x - ops.asarray(self._center)) / ops.asarray(self._scale)
        return ops.where(present, ops.clip(scaled, -CLIP, CLIP), 0.0)


def _take_features(ops: Ops, x: Tensor, indices: Array | None) -> Tensor:
    """Return the features of `x` at `indices`, or all of them for None."""
    return x if indices is None else ops.take(x, ops.asarray(indices, "int"), axis=-1)


def _is_present(x: Tensor) -> Tensor:
    return x > MISSING / 2  # False for a NaN too.


@LAYERS.register("scale_features")
class ScaleFeaturesLayer(Layer):
    """Scales raw features. A vector has one column for each entry, and an image one plain number for all."""

    columns: tuple[Column, ...]

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        scaler = FeatureScaler(self.columns)
        if shape == (len(self.columns),) and scaler.width:
            return lambda call, x: scaler(call.ops, x), (scaler.width,)
        is_one_number = len(self.columns) == scaler.width == 1 and self.columns[0].kind != "category"
        if len(shape) > 1 and is_one_number:
            return lambda call, x: scaler(call.ops, x), shape
        raise SpecError(f"{len(self.columns)} columns do not describe the features of shape {shape}.")


@PREPROCESSORS.register("scale_features")
class ScaleFeatures(Preprocessor):
    """Scales raw features as the layer of that name does, in the observation or in its part at `key`."""

    columns: tuple[Column, ...]
    key: Key = ()

    def less_privileged(self, is_privileged: Callable[[Key], bool]) -> Self | None:
        return None if is_privileged(self.key) else self

    def build(self, scope: Scope, space: Space) -> BuiltPreprocessor:
        path, box = tree.find(space, self.key)
        if not isinstance(box, spaces.Box):
            raise SpecError(f"features to scale must be in a Box, not in a {type(box).__name__}.")
        scale, shape = ScaleFeaturesLayer(columns=self.columns).build(scope, box.shape)

        def forward(call: Call, obs: Nest) -> Nest:
            raw = call.ops.cast(tree.get(obs, path))
            return tree.put(obs, path, scale(call, raw))

        return forward, tree.put(space, path, spaces.Box(-CLIP, CLIP, shape, np.float32))
