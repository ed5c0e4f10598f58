"""An environment's wrappers as tensor operations, so that an exported file can hold them.

Each array that the model observes is a `Part`: a small tree, whose leaves are arrays of the bare environment's
observation. What a wrapper remembers is state of the file, in which zeros start an episode.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Nest, Ops, Shape, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path, Space

_STEPS = "steps"
"""The entry of the state that counts an episode's steps, `[B, 1]`."""


class Step(NamedTuple):
    """One call of a file.

    Attributes:
        given: Each array of the bare observation, by its path.
        steps: How many steps of each row's episode have gone before, `[B, 1]`. None if no part needs that.
        frames: The state of each `History`, which it replaces by the next.
    """

    ops: Ops
    given: Mapping[Path, Tensor]
    steps: Tensor
    frames: dict["History", Tensor]


class Part(ABC):
    """One array of a wrapped observation."""

    @abstractmethod
    def compute(self, step: Step) -> Tensor:
        """Return its values, `[B, ...]`."""

    @abstractmethod
    def undo(self, x: Array) -> dict[Path, Array]:
        """Return arrays of a bare observation that lead to about `x`. A check makes up its inputs in this way."""

    def sources(self) -> Sequence["Part"]:
        return ()

    def walk(self) -> Iterator["Part"]:
        """Yield this part, and all that it is made of."""
        yield self
        for source in self.sources():
            yield from source.walk()


@dataclasses.dataclass(eq=False)
class Given(Part):
    """The array at `path` of the bare observation."""

    path: Path

    def compute(self, step: Step) -> Tensor:
        return step.given[self.path]

    def undo(self, x: Array) -> dict[Path, Array]:
        return {self.path: x}


@dataclasses.dataclass(eq=False)
class Changed(Part):
    """`forward(ops, x)` of another part. `backward` is roughly its inverse, on arrays."""

    source: Part
    forward: Callable[[Ops, Tensor], Tensor]
    backward: Callable[[Array], Array]

    def compute(self, step: Step) -> Tensor:
        return self.forward(step.ops, self.source.compute(step))

    def undo(self, x: Array) -> dict[Path, Array]:
        return self.source.undo(self.backward(x))

    def sources(self) -> Sequence[Part]:
        return (self.source,)


@dataclasses.dataclass(eq=False)
class Joined(Part):
    """Floats `[B, width]` of several parts, side by side."""

    parts: Sequence[Part]
    widths: Sequence[int]

    def compute(self, step: Step) -> Tensor:
        return step.ops.concat([part.compute(step) for part in self.parts])

    def undo(self, x: Array) -> dict[Path, Array]:
        columns = np.split(x, np.cumsum(self.widths)[:-1], axis=1)
        undone = [part.undo(own) for part, own in zip(self.parts, columns, strict=True)]
        return {path: array for arrays in undone for path, array in arrays.items()}

    def sources(self) -> Sequence[Part]:
        return self.parts


@dataclasses.dataclass(eq=False)
class History(Part):
    """The last `length` values of a part, oldest first, as floats `[B, length * size]`. `length` is 2 or more.

    `padding` stands for the values before an episode's first. With None, the first is repeated.
    """

    source: Part
    shape: Shape
    length: int
    padding: Array | None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def compute(self, step: Step) -> Tensor:
        ops = step.ops
        newest = ops.reshape(ops.cast(self.source.compute(step)), (-1, self.size))
        if self.padding is None:
            at_the_start = ops.concat([newest] * (self.length - 1))
        else:
            at_the_start = ops.asarray(np.tile(np.ravel(self.padding), (1, self.length - 1)))
        frames = ops.concat([ops.where(step.steps > 0, step.frames[self], at_the_start), newest])
        step.frames[self] = frames[:, self.size :]
        return frames

    def undo(self, x: Array) -> dict[Path, Array]:
        return self.source.undo(x[:, -self.size :].reshape(-1, *self.shape))

    def sources(self) -> Sequence[Part]:
        return (self.source,)


class Clock(Part):
    """How many steps of the episode have gone before, `[B, 1]`."""

    def compute(self, step: Step) -> Tensor:
        return step.steps

    def undo(self, x: Array) -> dict[Path, Array]:
        return {}


class ActionChange(NamedTuple):
    """`apply(ops, x)` turns the floats of an action into those of the next environment in.

    It stretches a volume of actions by the factor `exp(log_stretch)`.
    """

    apply: Callable[[Ops, Tensor], Tensor]
    log_stretch: float = 0.0


class Wrappers(NamedTuple):
    """What stands between a model and the bare environment.

    Attributes:
        observation_space: The bare environment's. Likewise `action_space`.
        parts: What the model observes: a `Part` for each leaf, nested as its space is.
        action_changes: From the model's side inwards. An action that has any is one array.
        reward_range: The limits to which the model's rewards are clipped.
    """

    observation_space: Space
    action_space: Space
    parts: Nest
    action_changes: tuple[ActionChange, ...] = ()
    reward_range: tuple[float, float] = (-math.inf, math.inf)

    @classmethod
    def none(cls, observation_space: Space, action_space: Space) -> "Wrappers":
        return cls(
            observation_space, action_space, map_leaves(observation_space, lambda path, _: Given(path))
        )


def map_leaves(space: Space, function: Callable[[Path, Space], Part], path: Path = ()) -> Nest:
    """Return `function(path, leaf)` for each leaf of a space, nested as the space is."""
    children = tree.children(space)
    if children is None:
        return function(path, space)
    parts = {key: map_leaves(child, function, (*path, key)) for key, child in children}
    return parts if isinstance(space, Mapping) else tuple(parts.values())


class Adapter:
    """The wrappers, as far as one plan reads what they give.

    Attributes:
        observations: The arrays of the bare observation that are needed.
        actions: Those of the bare action.
        state_shapes: By its key, the shape of each entry of the wrappers' state, without the batch axis.
    """

    def __init__(self, plan: Plan, wrappers: Wrappers) -> None:
        self.wrappers = wrappers
        self._plan = plan
        self._parts = {field.name: _part_at(wrappers.parts, field.path) for field in plan.observations.fields}
        needed = [each for part in self._parts.values() for each in part.walk()]
        self.observations = Layout(_needed_space(plan, wrappers, needed))
        self.actions = Layout(wrappers.action_space, "action") if wrappers.action_changes else plan.actions

        histories = [part for part in needed if isinstance(part, History)]
        self._keys = {part: f"frames.{index}" if index else "frames" for index, part in enumerate(histories)}
        self.state_shapes: dict[str, Shape] = {
            key: ((part.length - 1) * part.size,) for part, key in self._keys.items()
        }
        if any(isinstance(part, History | Clock) for part in needed):
            self.state_shapes[_STEPS] = (1,)

    def observe(
        self, ops: Ops, given: Mapping[str, Tensor], state: Mapping[str, Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return each field of the model's observation, by name, and the next state.

        Args:
            given: Each field of `observations`, by name, `[B, *shape]`.
            state: Each entry of `state_shapes`, `[B, *shape]`.
        """
        by_path = {field.path: given[field.name] for field in self.observations.fields}
        step = Step(ops, by_path, state.get(_STEPS), {part: state[key] for part, key in self._keys.items()})
        observed = {name: part.compute(step) for name, part in self._parts.items()}
        next_state = {key: step.frames[part] for part, key in self._keys.items()}
        if _STEPS in self.state_shapes:
            next_state[_STEPS] = step.steps + 1
        return observed, next_state

    def undo(self, observed: Mapping[str, Array]) -> dict[str, Array]:
        """Return each field of `observations`, by name, such that the model observes about `observed`."""
        by_path: dict[Path, Array] = {}
        for name, part in self._parts.items():
            by_path |= part.undo(observed[name])
        unchanged = {part.path for part in self._parts.values() if isinstance(part, Given)}
        return {
            field.name: by_path[field.path]
            if field.path in unchanged
            else field.clip_to_space(by_path[field.path])
            for field in self.observations.fields
        }

    def act(self, ops: Ops, actions: Sequence[Tensor]) -> list[Tensor]:
        """Return each field of the bare environment's action, for each field of the model's."""
        if not self.wrappers.action_changes:
            return list(actions)
        (field,), (action,) = self._plan.actions.fields, actions
        action = ops.cast(action) if field.discrete else field.nearest(ops, action)
        for change in self.wrappers.action_changes:
            action = change.apply(ops, action)
        return [action]

    def reward(self, ops: Ops, reward: Tensor) -> Tensor:
        """Return the bare environment's rewards as the model sees them."""
        low, high = self.wrappers.reward_range
        return reward if (low, high) == (-math.inf, math.inf) else ops.clip(reward, low, high)


def _part_at(parts: Nest, path: Path) -> Part:
    """Return the part for a field of the model. That of a `Sequence` lies inside a leaf, which no wrapper changes."""
    for depth, key in enumerate(path):
        if isinstance(parts, Given):
            return Given((*parts.path, *path[depth:]))
        parts = parts[key]
    assert isinstance(parts, Part)
    return parts


def _needed_space(plan: Plan, wrappers: Wrappers, needed: Sequence[Part]) -> Space:
    """Return the bare space less what is not read. A leaf that reaches the model unchanged is as the model has it."""
    read = [part.path for part in needed if isinstance(part, Given)]
    leaves = [path for path, _ in tree.leaves(wrappers.observation_space)]
    unread = [leaf for leaf in leaves if not any(tree.is_inside(path, leaf) for path in read)]
    space = tree.select(wrappers.observation_space, unread, {})
    for path, leaf in tree.leaves(plan.observations.space):
        part = _part_at(wrappers.parts, path)
        if isinstance(part, Given):
            space = tree.put(space, part.path, leaf)
    return space
