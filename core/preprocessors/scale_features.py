"""Put raw features of mixed kinds on one scale, inside the model."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Forward
from twinrl.core.graph.layer import LAYERS, Built, Layer
from twinrl.core.graph.preprocessor import PREPROCESSORS, Key, Preprocessor
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Ops, Shape, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import AnyCase, Count, Number, Options, Positive

CLIP = 10.0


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
    def __init__(self, columns: Sequence[Column]) -> None:
        numbers = [(index, column) for index, column in enumerate(columns) if column.kind != "category"]
        levels = [(index, value) for index, c in enumerate(columns) for value in (*c.levels, *range(c.codes))]
        self._numbers = None if len(numbers) == len(columns) else np.array([i for i, _ in numbers], np.int64)
        self._skewed = np.array([column.kind == "skewed" for _, column in numbers], bool)
        self._center, self._scale, self._unit = (
            np.array([getattr(column, name) for _, column in numbers]) for name in ("center", "scale", "unit")
        )
        self._leveled = np.array([index for index, _ in levels], np.int64)
        self._levels = np.array([value for _, value in levels], np.float64)
        self._flagged = np.flatnonzero([column.flag_missing for column in columns])
        self.width = len(numbers) + len(levels) + len(self._flagged)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        """From raw `[..., features]`, in which NaN and `MISSING` are missing values, to `[..., width]`."""

        def chosen(indices: Tensor) -> Tensor:
            return x if indices is None else ops.take(x, ops.asarray(indices, "int"), axis=-1)

        parts = []
        if len(self._center):
            parts.append(self._standardise(ops, chosen(self._numbers)))
        if len(self._levels):
            parts.append(ops.cast(chosen(self._leveled) == ops.asarray(self._levels)))
        if len(self._flagged):
            parts.append(1.0 - ops.cast(_present(chosen(self._flagged))))
        return parts[0] if len(parts) == 1 else ops.concat(parts)

    def _standardise(self, ops: Ops, x: Tensor) -> Tensor:
        present = _present(x)
        x = ops.where(present, x, 0.0)
        if self._skewed.any():
            size = ops.log(1.0 + ops.abs(x) / ops.asarray(self._unit))
            x = ops.where(ops.asarray(self._skewed, "bool"), ops.where(x < 0.0, -size, size), x)
        scaled = (x - ops.asarray(self._center)) / ops.asarray(self._scale)
        return ops.where(present, ops.clip(scaled, -CLIP, CLIP), 0.0)


def _present(x: Tensor) -> Tensor:
    return x > MISSING / 2


@LAYERS.register("scale_features")
class ScaleFeaturesLayer(Layer):
    """One column for each entry of a vector; or one plain number for all the entries of an image."""

    columns: tuple[Column, ...]

    def build(self, scope: Scope, shape: Shape) -> Built:
        scaler = FeatureScaler(self.columns)
        if shape == (len(self.columns),) and scaler.width:
            return lambda call, x: scaler(call.ops, x), (scaler.width,)
        if len(shape) > 1 and len(self.columns) == scaler.width == 1 and self.columns[0].kind != "category":
            return lambda call, x: scaler(call.ops, x), shape
        raise SpecError(f"{len(self.columns)} columns do not describe the features of shape {shape}.")


@PREPROCESSORS.register("scale_features")
class ScaleFeatures(Preprocessor):
    """The layer of that name, on the observation or on its part at `key`."""

    columns: tuple[Column, ...]
    key: Key = ()

    def build(self, scope: Scope, space: Space) -> tuple[Forward, Space]:
        path, box = tree.find(space, self.key)
        if not isinstance(box, spaces.Box):
            raise SpecError(f"features to scale must be in a Box, not in a {type(box).__name__}.")
        step, shape = ScaleFeaturesLayer(columns=self.columns).build(scope, box.shape)
        return (
            lambda call, obs: tree.put(obs, path, step(call, call.ops.cast(tree.get(obs, path)))),
            tree.put(space, path, spaces.Box(-CLIP, CLIP, shape, np.float32)),
        )


MISSING = float(np.finfo(np.float32).min)
"""Stands for a missing feature in an observation, where a NaN would be refused."""
