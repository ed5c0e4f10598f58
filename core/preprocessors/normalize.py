"""The `normalize` preprocessor, which standardises observations by their running mean and variance."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import SpecError, UnsupportedError
from twinrl.core.graph.call import Call
from twinrl.core.graph.preprocessor import PREPROCESSORS, BuiltPreprocessor, Preprocessor
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Nest, Ops, Shape, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Key, Padded, Path, Space
from twinrl.core.specs.options import Positive
from twinrl.core.specs.places import at


@PREPROCESSORS.register("normalize", "normalise")
class Normalize(Preprocessor):
    """Gives `(x - mean) / sqrt(variance + epsilon)`, clipped, with the moments of all that it has been shown."""

    keys: tuple[Key, ...] | None = None
    """The parts to normalise. Left out: every `Box` but `uint8` images, which are scaled by their bounds."""
    clip: Positive | None = 10.0
    epsilon: Positive = 1e-8
    one_hot: bool = False
    """Whether discrete and binary parts are normalised too, as the floats that an encoder would make of them."""

    def build(self, scope: Scope, space: Space) -> BuiltPreprocessor:
        normalizers = []
        for field in self._chosen_fields(space):
            normalizers.append((field, self._build_normalizer(scope.child(*field.path), field)))
            space = _with_unbounded_box(space, field.path, _shape(field))

        def forward(call: Call, obs: Nest) -> Nest:
            for field, normalize in normalizers:
                x = tree.get(obs, field.path)
                if not isinstance(field.space, spaces.Box):
                    x = field.encode(call.ops, x)
                lengths = None if field.length is None else tree.get(obs, field.length.path)
                obs = tree.put(obs, field.path, normalize(call, x, lengths))
            return obs

        return forward, space

    def less_privileged(self, is_privileged: Callable[[Key], bool]) -> Self:
        if self.keys is None:
            return self
        return self.replace(keys=[key for key in self.keys if not is_privileged(key)])

    def _chosen_fields(self, space: Space) -> list[Field]:
        fields = Layout(space).fields
        if self.one_hot and any(field.length for field in fields):
            raise SpecError("one_hot does not apply to an observation that holds a Sequence.")
        boxes = [field for field in fields if self.one_hot or isinstance(field.space, spaces.Box)]
        if self.keys is None:
            return [field for field in boxes if not field.scaled]
        chosen = set()
        for index, key in enumerate(self.keys):
            with at("keys", index):
                path, _ = tree.find(space, key)
                inside = {field.name for field in boxes if tree.is_inside(field.path, path)}
                if not inside:
                    raise SpecError(
                        f"{key!r} holds no Box, and only a Box can be normalised without one_hot."
                    )
            chosen |= inside
        return [field for field in boxes if field.name in chosen]

    def _build_normalizer(
        self, scope: Scope, field: Field
    ) -> Callable[[Call, Tensor, Tensor | None], Tensor]:
        """Return `normalize(call, x, lengths)` for one field. `lengths [N]` is None outside a `Sequence`."""
        running_mean = scope.weight("mean", _shape(field), 0.0, statistic=True)
        running_variance = scope.weight("variance", _shape(field), 1.0, statistic=True)
        running_count = scope.weight("count", (), 0.0, statistic=True)
        clip = self.clip
        epsilon = self.epsilon

        def normalize(call: Call, x: Tensor, lengths: Tensor | None) -> Tensor:
            ops = call.ops
            if ops.dtype in ("float16", "bfloat16"):
                raise UnsupportedError(
                    f"{scope.name}: {ops.dtype} cannot hold a normaliser's statistics. Use float32."
                )
            mean = running_mean(call)
            variance = running_variance(call)
            if call.updating and not running_mean.frozen:
                so_far = _Moments(mean, variance, running_count(call))
                mean, variance, count = _merge(ops, so_far, _batch_moments(call, field, x, lengths))
                running_mean.assign(call, mean)
                running_variance.assign(call, variance)
                running_count.assign(call, count)
            x = (x - mean) / ops.sqrt(variance + epsilon)
            return x if clip is None else ops.clip(x, -clip, clip)

        return normalize


def _shape(field: Field) -> Shape:
    """Return the shape of one value of `field`, as it is normalised."""
    return field.leaf_shape if isinstance(field.space, spaces.Box) else (field.width,)


class _Moments(NamedTuple):
    mean: Tensor
    variance: Tensor
    samples: Tensor


def _batch_moments(call: Call, field: Field, x: Tensor, lengths: Tensor | None) -> _Moments:
    """Return the moments of `x [N, *field.shape]`. Each item of a `Sequence` is a sample, and padding is none."""
    ops = call.ops
    is_sample = ops.zeros(ops.shape(x)[:1]) + 1 if call.valid is None else ops.cast(call.valid)
    if lengths is not None:
        is_item = ops.arange(field.shape[0]) < lengths[:, None]
        is_sample = is_sample[:, None] * ops.cast(is_item)
    x = ops.reshape(x, (-1, *_shape(field)))
    is_sample = ops.reshape(is_sample, (-1, *[1] * len(_shape(field))))

    count = ops.sum(is_sample)
    mean = ops.sum(x * is_sample, axis=0) / ops.maximum(count, 1.0)
    variance = ops.sum((x - mean) ** 2 * is_sample, axis=0) / ops.maximum(count, 1.0)
    return _Moments(mean, variance, count)


def _merge(ops: Ops, old: _Moments, new: _Moments) -> _Moments:
    """Return the moments of two sets of samples together (Chan et al., 1979)."""
    count = old.samples + new.samples
    share = new.samples / ops.maximum(count, 1.0)
    delta = new.mean - old.mean
    mean = old.mean + share * delta
    variance = (1 - share) * old.variance + share * new.variance + share * (1 - share) * delta * delta
    return _Moments(mean, variance, count)


def _with_unbounded_box(space: Space, path: Path, shape: Shape) -> Space:
    """Return `space` with an unbounded float `Box` of this `shape` at `path`, so that nothing scales it again."""
    if not path:
        return spaces.Box(-np.inf, np.inf, shape, np.float32)
    if isinstance(space, Padded):
        item_space = _with_unbounded_box(space.feature_space, path[1:], shape)
        return Padded(item_space, space.max_length, space.stack)
    _, child = tree.find_child(space, path[0])
    replaced: Space = tree.put(space, path[:1], _with_unbounded_box(child, path[1:], shape))
    return replaced
