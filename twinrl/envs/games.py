"""A PettingZoo environment, parallel or turn-based, as one Gymnasium environment with a row for each agent.

An agent's transition runs from its turn to its next one, or to its end, and holds every reward in between. While it
waits, its row goes on showing what it acted on.
"""

import sys
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from twinrl.core.errors import InputError, TwinRLError
from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.core.spaces.agents import MASK, STATE, Agents, Role, allows_nothing
from twinrl.core.spaces.layout import Layout, numbers
from twinrl.core.spaces.tree import Space
from twinrl.envs.episode_metrics import as_number, mean_metrics
from twinrl.envs.masks import MASK_METHOD, mask_key_of

ROWS = "agents"
STATUS = "status"
TOTALS = "reward"


class Status:
    """The columns of the flags that go with each agent's row. NumPy indexes far more slowly with an enum."""

    ACTS = 0
    """It is the agent's turn."""
    WAITS = 1
    """It has acted, and neither its next turn nor its end has come."""
    BEGINS = 2
    """None of its transitions is complete yet."""
    COMPLETED = 3
    """This step has completed one."""
    TERMINATED = 4
    TRUNCATED = 5
    COLUMNS = 6


class GameSpace(spaces.Dict):
    """What a `Game` observes.

    - `ROWS`: each agent's padded observation and the environment's state, `[agents, ...]`.
    - `STATUS`: flags `[agents, Status.COLUMNS]`.
    - `TOTALS`: `[2, agents]`: the rewards since each agent's last action, and its return so far.

    Attributes:
        agents: Their names and spaces.
        row: The layout of one agent's row.
        state: The space of the environment's state, if it has one.
        is_turn_based: Whether one agent acts in each step.
    """

    def __init__(self, agents: Agents, state: Space | None, is_turn_based: bool) -> None:
        parts = dict(tree.children(agents.observations.space) or ())
        self.row = Layout(spaces.Dict(parts if state is None else parts | {STATE: state}))
        count = len(agents.names)
        super().__init__({
            ROWS: batch_space(self.row.space, count),
            STATUS: spaces.Box(0, 1, (count, Status.COLUMNS), np.bool_),
            TOTALS: spaces.Box(-np.inf, np.inf, (2, count), np.float64),
        })  # fmt: skip
        self.agents = agents
        self.state = state
        self.is_turn_based = is_turn_based


class Game(gym.Env[Any, Any]):
    """Takes a row of padded actions for each agent, and uses those whose turn it is. Its reward is the agents' mean.

    Attributes:
        game: The PettingZoo environment.
        rows: Each field of the observation's `ROWS`.
        status: Its `STATUS`, and `rewards` and `returns` its `TOTALS`.
        masks: `[agents, flags]`, once an agent's `info` has held a mask.
        acting: The agents whose turn it is.
        steps: How many the episode has taken.
    """

    observation_space: GameSpace

    def __init__(self, game: Any) -> None:
        self.game = game
        self._ids = list(getattr(game, "possible_agents", ()))
        roles = {str(each): Role(game.observation_space(each), game.action_space(each)) for each in self._ids}
        if not roles or len(roles) < len(self._ids):
            raise InputError(
                "it needs `possible_agents`: every agent that may appear, each with its own name."
            )
        self.agents = Agents(roles)
        self._indices = {each: index for index, each in enumerate(self._ids)}
        is_turn_based = isinstance(game, sys.modules["pettingzoo"].AECEnv)
        self.observation_space = GameSpace(self.agents, _state_space(game), is_turn_based)
        self.action_space = batch_space(self.agents.actions.space, len(roles))
        self.metadata = dict(getattr(game, "metadata", {}))
        self.render_mode = getattr(game, "render_mode", None)

        fields = self.observation_space.row.fields
        self._state_fields = [(at, field) for at, field in enumerate(fields) if field.path[0] == STATE]
        self._own_fields = [at for at, field in enumerate(fields) if field.path[0] != STATE]
        self._mask_fields = _mask_fields(self.observation_space)
        self.rows = [np.full((len(roles), *field.shape), field.filler, field.dtype) for field in fields]
        self.masks: Array | None = None

    @property
    def np_random(self) -> np.random.Generator:
        """The PettingZoo environment's own, from which a resumed run replays its episode."""
        own = getattr(self.game.unwrapped, "np_random", None)
        return own if isinstance(own, np.random.Generator) else super().np_random

    @np_random.setter
    def np_random(self, generator: np.random.Generator) -> None:
        self._np_random = generator
        if isinstance(getattr(self.game.unwrapped, "np_random", None), np.random.Generator):
            self.game.unwrapped.np_random = generator

    def has_wrapper_attr(self, name: str) -> bool:
        return name != MASK_METHOD and (hasattr(self.game, name) or hasattr(self.game.unwrapped, name))

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self.game if hasattr(self.game, name) else self.game.unwrapped, name)

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        count = len(self._ids)
        for rows, field in zip(self.rows, self.observation_space.row.fields, strict=True):
            rows[:] = field.filler
        self.status = np.zeros((count, Status.COLUMNS), bool)
        self.status[:, Status.BEGINS] = True
        self._totals = np.zeros((2, count))
        self.rewards, self.returns = self._totals
        self._last_infos: dict[int, Mapping[str, Any]] = {}
        self._state: list[tuple[int, Array]] | None = None
        self.acting: list[int] = []
        self.steps = 0
        given = self.game.reset(seed=seed)
        if self.observation_space.is_turn_based:
            self._next_turn()
        elif isinstance(given, tuple) and len(given) == 2:
            self._next_round(given[0], {}, {}, given[1])
        else:
            raise InputError("a parallel environment's reset must return (observations, infos)")
        if not self.acting:
            raise InputError("no agent is in play after its reset")
        return self._observation(), self._info()

    def step(self, action: Any) -> Any:
        status = self.status
        fields = self.agents.actions.flatten(action)
        actions = {}
        for agent in self.acting:
            actions[self._ids[agent]] = self.agents.own_action(agent, [x[agent] for x in fields])
            status[agent, Status.ACTS] = False
            status[agent, Status.WAITS] = True
            self.rewards[agent] = 0
        status[:, Status.COMPLETED :] = False
        self.acting = []
        self._state = None
        self.steps += 1

        if self.observation_space.is_turn_based:
            self.game.step(*actions.values())
            mean_reward = self._pay(self.game.rewards)
            self._next_turn()
        else:
            observations, rewards, terminations, truncations, infos = self.game.step(self._idle | actions)
            mean_reward = self._pay(rewards)
            self._next_round(observations, terminations, truncations, infos)

        if self.acting:
            return self._observation(), mean_reward, False, False, self._info()
        for agent in np.flatnonzero(status[:, Status.WAITS]).tolist():  # It has left without a word.
            self._complete(agent, Status.TERMINATED)
        truncated = bool(status[:, Status.TRUNCATED].any())
        return self._observation(), mean_reward, not truncated, truncated, self._last_info()

    def _observation(self) -> dict[str, Any]:
        rows = self.observation_space.row.nest(self.rows)
        return {ROWS: rows, STATUS: self.status, TOTALS: self._totals}

    def _info(self) -> dict[str, Any]:
        return {} if self.masks is None else {MASK: self.masks}

    def _last_info(self) -> dict[str, Any]:
        """Each number in the agents' last `info`s is the mean over those that gave it."""
        given = [{key: as_number(x) for key, x in info.items()} for info in self._last_infos.values()]
        means = mean_metrics({key: x for key, x in each.items() if x is not None} for each in given)
        return means | self._info()

    def _index(self, name: Any) -> int:
        if name not in self._indices:
            raise InputError(f"its agent {name!r:.80} is not among its possible_agents")
        return self._indices[name]

    def _pay(self, rewards: Mapping[Any, Any]) -> float:
        """Add one step's rewards to each agent's, and return their mean."""
        paid = [0.0] * len(self._ids)
        for name, reward in rewards.items():
            paid[self._index(name)] = float(reward)
        self._totals += paid
        return sum(paid) / len(paid)

    def _next_turn(self) -> None:
        """Step a turn-based environment past the agents that have ended, to the next that acts."""
        game = self.game
        for _ in range(2 * len(self._ids) + 1):
            if not game.agents:
                return
            name = game.agent_selection
            agent, terminated = self._index(name), game.terminations[name]
            if not (terminated or game.truncations[name]):
                self._show(agent, game.observe(name), game.infos[name])
                self._give_turn(agent)
                return
            if self.status[agent, Status.WAITS]:
                self._end(agent, game.observe(name), game.infos[name], terminated)
            game.step(None)
        raise InputError("an agent that has ended must leave its `agents` when it is stepped with None")

    def _next_round(
        self,
        observations: Mapping[Any, Any],
        terminations: Mapping[Any, Any],
        truncations: Mapping[Any, Any],
        infos: Mapping[Any, Any],
    ) -> None:
        """Take in what a parallel environment gave. An agent with no observation, or no allowed action, waits."""
        in_play = set(map(self._index, self.game.agents))
        observing = []
        for agent, name in enumerate(self._ids):
            if agent in in_play and not (terminations.get(name) or truncations.get(name)):
                observing += [agent] * (name in observations)
            elif self.status[agent, Status.WAITS]:
                terminated = terminations.get(name) or not truncations.get(name)
                self._end(agent, observations.get(name), infos.get(name, {}), terminated)

        def read(agent: int) -> tuple[Any, Mapping[str, Any]]:
            return observations[self._ids[agent]], infos.get(self._ids[agent], {})

        waiting = [agent for agent in observing if _has_no_choice(*read(agent))]
        if len(waiting) == len(observing):  # Then the empty masks are a fault, which whoever acts reports.
            waiting = []
        lowest = [
            field.clip_to_space(np.zeros(field.shape)) for field in self.agents.actions.fields if waiting
        ]
        self._idle = {self._ids[agent]: self.agents.own_action(agent, lowest) for agent in waiting}
        for agent in observing:
            if agent not in waiting:
                self._show(agent, *read(agent))
                self._give_turn(agent)

    def _show(self, agent: int, obs: Any, info: Mapping[str, Any]) -> None:
        """Write an agent's row."""
        for at, value in zip(self._own_fields, self.agents.pad(agent, obs), strict=True):
            _write(self.rows[at], agent, value)
        if self._state is None:
            self._state = self._read_state()
        for at, value in self._state:
            _write(self.rows[at], agent, value)
        mask = info.get(MASK)
        if self.masks is None and mask is not None:
            self.masks = self.agents.allowed.astype(np.float32)
        if self.masks is not None:
            self.masks[agent] = self.agents.pad_mask(agent, mask)

    def _read_state(self) -> list[tuple[int, Array]]:
        """Return each field of the environment's state, with its place in a row."""
        state = {STATE: self.game.state()} if self._state_fields else {}
        values = []
        for at, field in self._state_fields:
            value = numbers(tree.get(state, field.path), field.name)
            if value.shape != field.shape:
                raise InputError(f"its state() has the shape {value.shape}, but its space has {field.shape}")
            values.append((at, value))
        return values

    def _give_turn(self, agent: int) -> None:
        if self.status[agent, Status.WAITS]:
            self._complete(agent)
        self.status[agent, Status.ACTS] = True
        self.acting.append(agent)

    def _end(self, agent: int, obs: Any, info: Mapping[str, Any], terminated: bool) -> None:
        if obs is not None:
            self._show(agent, obs, info)
        # A time limit may fall in another's turn. The empty mask of that moment does not mean that no future is left.
        if self.masks is not None and _has_no_choice(None, info):
            self.masks[agent] = self.agents.allowed[agent]
        if not any(self.rows[at][agent].any() for at in self._mask_fields):
            for at in self._mask_fields:
                self.rows[at][agent] = 1
        self._last_infos[agent] = dict(info)
        self._complete(agent, Status.TERMINATED if terminated else Status.TRUNCATED)

    def _complete(self, agent: int, end: int | None = None) -> None:
        flags = self.status[agent]
        flags[Status.WAITS] = False
        flags[Status.COMPLETED] = True
        flags[Status.BEGINS] = end is not None
        if end is not None:
            flags[end] = True


def _has_no_choice(obs: Any, info: Mapping[str, Any]) -> bool:
    mask = info.get(MASK)
    if mask is None and isinstance(obs, Mapping):
        mask = obs.get(MASK)
    return mask is not None and allows_nothing(mask)


def _write(rows: Array, agent: int, value: Array) -> None:
    if value.dtype != rows.dtype and rows.dtype.kind != "f":
        with np.errstate(invalid="ignore"):
            if (value.astype(rows.dtype) != value).any():
                raise InputError(f"it gave a value that does not fit its space's type, {rows.dtype}")
    rows[agent] = value


def _state_space(game: Any) -> Space | None:
    """Return the space of the environment's `state()`, or None if it has none."""
    pettingzoo = sys.modules["pettingzoo"]
    method = getattr(type(game.unwrapped), "state", None)
    if not callable(method) or method in (pettingzoo.AECEnv.state, pettingzoo.ParallelEnv.state):
        return None
    for holder in (game, game.unwrapped):
        if isinstance(space := getattr(holder, "state_space", None), spaces.Space):
            return space
    game.reset(seed=0)
    try:
        state = numbers(game.state(), "state(), which has no state_space")
    except NotImplementedError:
        return None
    return spaces.Box(-np.inf, np.inf, state.shape, np.float32)


def _mask_fields(space: GameSpace) -> list[int]:
    """Return where the fields of the action mask are in an agent's row."""
    try:
        key = mask_key_of(space.agents.observations.space, space.agents.actions.space)
    except TwinRLError:  # The run says why it is unclear.
        key = None
    if key is None:
        return []
    path, _ = tree.find(space.row.space, key)
    return [at for at, field in enumerate(space.row.fields) if tree.is_inside(field.path, path)]
