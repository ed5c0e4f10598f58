"""Normalise observations by their running mean and variance."""

from typing import Any

from gymnasium import spaces

from twinrl.core.errors import SpecError, UnsupportedError
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.preprocessor import PREPROCESSORS, Key, Preprocessor, with_floats
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import Positive
from twinrl.core.specs.places import at


@PREPROCESSORS.register("normalize", "normalise")
class Normalize(Preprocessor):
    """`(x - mean) / sqrt(variance + epsilon)`, clipped, with the moments of all that it was told to see."""

    keys: tuple[Key, ...] | None = None
    """The parts to normalise. Left out: every `Box` but `uint8` images, which are scaled by their bounds."""
    clip: Positive | None = 10.0
    epsilon: Positive = 1e-8

    def build(self, scope: Scope, space: Space) -> tuple[Forward, Space]:
        steps = [(field, self._build_one(scope.child(*field.path), field)) for field in self._fields(space)]
        for field, _ in steps:
            space = with_floats(space, field.path, field)

        def forward(call: Call, obs: Any) -> Any:
            normalised = obs
            for field, step in steps:
                length = None if field.length is None else tree.get(obs, field.length.path)
                normalised = tree.put(normalised, field.path, step(call, (tree.get(obs, field.path), length)))
            return normalised

        return forward, space

    def _fields(self, space: Space) -> list[Field]:
        boxes = [field for field in Layout(space).fields if isinstance(field.space, spaces.Box)]
        if self.keys is None:
            return [field for field in boxes if not field.scaled]
        chosen = set()
        for index, key in enumerate(self.keys):
            with at("keys", index):
                path = tree.find(space, key)[0]
                inside = {field.name for field in boxes if field.path[: len(path)] == path}
                if not inside:
                    raise SpecError(f"{key!r} holds no Box, and only a Box can be normalised.")
            chosen |= inside
        return [field for field in boxes if field.name in chosen]

    def _build_one(self, scope: Scope, field: Field) -> Forward:
        mean = scope.weight("mean", field.leaf_shape, 0.0, statistic=True)
        variance = scope.weight("variance", field.leaf_shape, 1.0, statistic=True)
        count = scope.weight("count", (), 0.0, statistic=True)
        clip, epsilon = self.clip, self.epsilon

        def forward(call: Call, given: tuple[Tensor, Tensor | None]) -> Tensor:
            ops, (x, length) = call.ops, given
            if "16" in ops.dtype:
                raise UnsupportedError(
                    f"{scope.name}: {ops.dtype} cannot hold a normaliser's statistics. Use float32."
                )
            moments = mean(call), variance(call)
            if call.updating and not mean.frozen:
                *moments, seen = _merge(call, *_rows(call, field, x, length), (*moments, count(call)))  # type: ignore[assignment]
                for weight, value in zip((mean, variance, count), (*moments, seen), strict=True):
                    weight.assign(call, value)
            x = (x - moments[0]) / ops.sqrt(moments[1] + epsilon)
            return x if clip is None else ops.clip(x, -clip, clip)

        return forward


def _rows(call: Call, field: Field, x: Tensor, length: Tensor | None) -> tuple[Tensor, Tensor]:
    """The items of `x` as rows, and a weight of 0 or 1 for each, shaped to broadcast."""
    ops = call.ops
    weight = ops.zeros(ops.shape(x)[:1]) + 1 if call.valid is None else ops.cast(call.valid)
    if length is not None:
        weight = weight[:, None] * ops.cast(ops.arange(field.shape[0]) < length[:, None])
    return ops.reshape(x, (-1, *field.leaf_shape)), ops.reshape(weight, (-1, *[1] * len(field.leaf_shape)))


def _merge(call: Call, x: Tensor, weight: Tensor, old: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, variance and count of the old data and the new together (Chan et al., 1979)."""
    ops, (mean, variance, count) = call.ops, old
    added = ops.sum(weight)
    batch_mean = ops.sum(x * weight, 0) / ops.maximum(added, 1.0)
    batch_variance = ops.sum((x - batch_mean) ** 2 * weight, 0) / ops.maximum(added, 1.0)
    share, gap = added / ops.maximum(count + added, 1.0), batch_mean - mean
    variance = (1 - share) * variance + share * batch_variance + share * (1 - share) * gap * gap
    return mean + share * gap, variance, count + added
