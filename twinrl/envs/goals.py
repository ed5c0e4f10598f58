"""What a step would have earned with another goal, in an environment that follows Gymnasium-Robotics' convention."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from twinrl.core.errors import InputError, RunError, SpecError
from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Space
from twinrl.envs.clipping import layers
from twinrl.envs.copies import describe_error
from twinrl.envs.episode_metrics import SUCCESS_KEY, as_number
from twinrl.envs.infos import MOST_VALUES
from twinrl.envs.making import Env

ACHIEVED = "achieved_goal"
DESIRED = "desired_goal"
REWARD_METHOD = "compute_reward"
END_METHOD = "compute_terminated"
Goals: TypeAlias = Sequence[Array]
"""Each field of some goals, `[N, ...]`."""
Infos: TypeAlias = Sequence[Mapping[str, Any]] | Array

_TOLERANCE = 1e-4
"""Rewards this close, relative to their size, are one. An environment may work in more digits than it shows."""


class Outcome(NamedTuple):
    """What some steps come to under their goals, each `[N]`."""

    rewards: Array
    terminated: Array


class Disagreement(Exception):
    """A real step is not what the environment's own functions make of it. The argument says how."""


def has_goals(space: Space) -> bool:
    """Return whether observations of this space have an achieved and a desired goal."""
    return isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.spaces.keys()


def goal_layout(space: Space, key: str) -> Layout:
    """Return the layout of one of the two goals, whose fields are named as in the whole observation."""
    assert isinstance(space, spaces.Dict)
    if any(isinstance(leaf, spaces.Sequence) for _, leaf in tree.leaves(space[key])):
        raise SpecError(f"its {key} holds a Sequence")
    return Layout(spaces.Dict({key: space[key]}))


def owner_of(env: Env, method: str) -> Env | None:
    """Return the outermost wrapper that has this method, or the environment; or None."""
    return next((layer for layer in layers(env) if callable(getattr(layer, method, None))), None)


class GoalRules:
    """Asks a copy of the environment that never trains, since its functions may change it.

    Args:
        env: That copy, which has been reset.
        reward_clip: As in `EnvConfig`.

    Attributes:
        achieved: The layout of an achieved goal, and `desired` that of a desired one. Their fields correspond.
        ends_at_goal: Without `compute_terminated`: whether real episodes end where they reach their goal. None until
            one has reached it.

    Raises:
        SpecError: If the environment does not follow the convention. The message is a clause about it.
    """

    def __init__(self, env: Env, reward_clip: float | None) -> None:
        self.env = env
        self.achieved, self.desired = (goal_layout(env.observation_space, key) for key in (ACHIEVED, DESIRED))
        forms = [[(x.path[1:], x.shape) for x in layout.fields] for layout in (self.achieved, self.desired)]
        if forms[0] != forms[1]:
            raise SpecError(f"its {ACHIEVED} and {DESIRED} have different shapes")
        owner = owner_of(env, REWARD_METHOD)
        if owner is None:
            raise SpecError(f"it has no method {REWARD_METHOD}")
        outside = layers(env)[: layers(env).index(owner)]
        self._reward_wrappers = [each for each in reversed(outside) if isinstance(each, gym.RewardWrapper)]
        self._reward_clip = reward_clip
        self._functions = {
            name: getattr(owner_of(env, name), name, None) for name in (REWARD_METHOD, END_METHOD)
        }
        self.ends_at_goal: bool | None = None

    def judge(self, achieved: Goals, desired: Goals, infos: Infos) -> Outcome:
        """Return the rewards, as the agent gets them, and the ends of `N` steps.

        Args:
            achieved: What each step has achieved, from the observation after it.
            desired: The goal to hold it to.
            infos: Each step's `info`.
        """
        rewards = self._rewards(achieved, desired, infos)
        ends = self._ask(END_METHOD, achieved, desired, infos)
        if ends is not None:
            return Outcome(rewards, ends != 0)
        if self.ends_at_goal:
            return Outcome(rewards, rewards == self._rewards(achieved, achieved, infos))
        return Outcome(rewards, np.zeros(len(rewards), bool))

    def ends_for_any_goal(
        self, achieved: Goals, goals: Sequence[Goals], info: Mapping[str, Any], reward: float, ended: bool
    ) -> bool:
        """Return whether a real step has ended its episode for another reason than its goal, such as a fall.

        Args:
            achieved: What the step has achieved, as one row.
            goals: The desired goal after the step, and that before it. Where it moves, either may have counted.
            info: The step's, and likewise its `reward` and whether it has `ended` the episode for good.

        Raises:
            Disagreement: If neither goal explains the step.
        """
        for desired in goals:
            rewards, ends = self.judge(achieved, desired, [info])
            if math.isclose(rewards[0], reward, rel_tol=_TOLERANCE) or self._is_rounding(
                rewards[0], reward, desired, info
            ):
                break
        else:
            raise Disagreement(
                f"a step's reward is {reward:g}, but {REWARD_METHOD} gives {rewards[0]:g} for it"
            )

        if self._functions[END_METHOD] is not None:
            if ends[0] and not ended:
                raise Disagreement(f"an episode goes on where {END_METHOD} says that it ends")
            return ended and not ends[0]
        if rewards[0] == self._rewards(achieved, achieved, [info])[0]:
            self.ends_at_goal = ended and self.ends_at_goal is not False
            return ended and not self.ends_at_goal
        if ended and as_number(info.get(SUCCESS_KEY)):
            raise Disagreement(f"an episode ends near its goal, and there is no {END_METHOD} to say how near")
        return ended

    def _is_rounding(self, computed: float, given: float, desired: Goals, info: Mapping[str, Any]) -> bool:
        """Return whether a reward near 0 is off by no more than the goal's last digits can make it."""
        nudged = [x * (1 + _TOLERANCE) if x.dtype.kind == "f" else x for x in desired]
        play = self._rewards(nudged, desired, [info])[0] - self._rewards(desired, desired, [info])[0]
        return bool(abs(computed - given) < abs(play))

    def _rewards(self, achieved: Goals, desired: Goals, infos: Infos) -> Array:
        rewards = self._ask(REWARD_METHOD, achieved, desired, infos)
        assert rewards is not None
        for wrapper in self._reward_wrappers:
            distinct, places = np.unique(rewards, return_inverse=True)
            rewards = np.array([float(wrapper.reward(x)) for x in distinct.tolist()])[places]
        limit = self._reward_clip
        return rewards if limit is None else np.clip(rewards, -limit, limit)

    def _ask(self, name: str, achieved: Goals, desired: Goals, infos: Infos) -> Array | None:
        """Return what one of the two functions gives for each row, `[N]`. None if there is no `compute_terminated`."""
        function = self._functions[name]
        if function is None:
            return None
        try:
            values = self._for_batch(function, achieved, desired, infos) if len(infos) > 1 else None
            if values is None:
                values = self._for_each(function, achieved, desired, infos)
        except Exception as error:
            if isinstance(error, NotImplementedError) and name == END_METHOD:  # `GoalEnv` leaves it abstract.
                self._functions[name] = None
                return None
            cause = describe_error(error)
            if isinstance(error, KeyError):
                cause += (
                    f". Of an info, only numbers, text and plain collections of up to {MOST_VALUES} are kept"
                )
            raise RunError(f"{name} {cause}.") from error
        if not math.isfinite(values.sum()):
            raise RunError(f"{name} gave a NaN or an infinity.")
        return values

    def _for_batch(
        self, function: Callable[..., Any], achieved: Goals, desired: Goals, infos: Infos
    ) -> Array | None:
        """Return the values from one call, or None unless they agree with some rows that are asked about alone.

        A function that was written for one row may take a batch without complaint, and mix its rows up.
        """
        count = len(infos)
        with contextlib.suppress(Exception):
            goals = (
                self.achieved.nest(_own(achieved, self.achieved)),
                self.desired.nest(_own(desired, self.desired)),
            )
            values = np.asarray(function(goals[0][ACHIEVED], goals[1][DESIRED], infos), np.float64)
            if values.shape == (count,):
                rows = [0, count - 1, int(values.argmin()), int(values.argmax())]
                some = ([x[rows] for x in each] for each in (achieved, desired))
                alone = self._for_each(function, next(some), next(some), [infos[row] for row in rows])
                if (np.abs(values[rows] - alone) <= _TOLERANCE * np.abs(alone)).all():
                    return values
        return None

    def _for_each(self, function: Callable[..., Any], achieved: Goals, desired: Goals, infos: Infos) -> Array:
        rows = _rows(achieved, self.achieved, ACHIEVED), _rows(desired, self.desired, DESIRED)
        values = np.array(list(map(function, *rows, map(dict, infos))), np.float64)
        if values.size != len(infos):
            raise InputError(f"expected one value for a step, got the shape {values.shape[1:]}")
        return values.ravel()


def _own(goals: Goals, layout: Layout) -> list[Array]:
    """Return a copy in the space's own number types, which a function is free to change."""
    return [x.astype(field.dtype) for field, x in zip(layout.fields, goals, strict=True)]


def _rows(goals: Goals, layout: Layout, key: str) -> Iterator[Any]:
    """Yield each goal as an observation holds it."""
    columns = _own(goals, layout)
    if layout.fields[0].path == (key,):
        return iter(columns[0])
    return (layout.nest(row)[key] for row in zip(*columns, strict=True))
