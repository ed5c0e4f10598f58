"""PettingZoo environments whose every number says where it came from."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

ANY = spaces.Box(-np.inf, np.inf, (2,), np.float32)


class Script(AECEnv):
    """Agents move in the order of `moves`, and observe `[time, their index]`.

    Each move is `(agent, rewards by agent, the agents that it ends)`. An agent joins just before its first move.
    """

    metadata: ClassVar = {"name": "script"}

    def __init__(self, moves, names="ab", truncates=False):
        self.moves, self.possible_agents, self.truncates = moves, list(names), truncates
        self.taken = []

    def observation_space(self, agent):
        return spaces.Dict(observation=ANY, action_mask=spaces.Box(0, 1, (3,), np.int8))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        is_on_turn = self.time < len(self.moves) and self.moves[self.time][0] == agent
        where = np.array([self.time, self.possible_agents.index(agent)], np.float32)
        return {"observation": where, "action_mask": np.array([1, 1, 0], np.int8) * is_on_turn}

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, []
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = {}, {}, {}, {}
        self.infos = {}
        self._select()

    def _select(self):
        if self.time < len(self.moves):
            self.agent_selection = agent = self.moves[self.time][0]
            if agent not in self.agents:
                self.agents.append(agent)
                self.rewards[agent] = self._cumulative_rewards[agent] = 0
                self.terminations[agent] = self.truncations[agent] = False
                self.infos[agent] = {}
        self._deads_step_first()

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        assert action in (0, 1)
        self.taken.append(int(action))
        _, rewards, ended = self.moves[self.time]
        self.time += 1
        self._cumulative_rewards[agent] = 0
        self.rewards = dict.fromkeys(self.agents, 0) | rewards
        self._accumulate_rewards()
        (self.truncations if self.truncates else self.terminations).update(dict.fromkeys(ended, True))
        return self._select()


def duel(truncates=False):
    """`a` is paid 1 for its first move and 2 during `b`'s. It wins with its second, and `b` loses without moving."""
    moves = [("a", {"a": 1}, ""), ("b", {"a": 2, "b": 3}, ""), ("a", {"a": 10, "b": -20}, "ab")]
    return Script(moves, truncates=truncates)


def relay():
    """`b` leaves early, and `c` joins late."""
    moves = [
        ("a", {}, ""),
        ("b", {"b": 1}, ""),
        ("a", {"b": 2}, "b"),
        ("c", {"c": 4}, ""),
        ("a", {"a": 8}, "ac"),
    ]
    return Script(moves, "abc")


class Rounds(ParallelEnv):
    """`plays[agent]` is the range of rounds that it takes part in. It observes `[round, index]`, and earns their sum.

    As in many real ones, an agent that has ended stays in the dicts.
    """

    metadata: ClassVar = {"name": "rounds", "render_modes": ["rgb_array"]}

    def __init__(self, plays=None, rests=(), render_mode=None):
        self.plays = plays or {"a": range(3), "b": range(1), "c": range(2, 3)}
        self.possible_agents, self.rests, self.render_mode = list(self.plays), rests, render_mode

    def observation_space(self, agent):
        return ANY

    def action_space(self, agent):
        return spaces.Discrete(2)

    def _shown(self):
        self.agents = [name for name, rounds in self.plays.items() if self.time in rounds]
        joined = [name for name, rounds in self.plays.items() if self.time >= rounds.start]
        obs = {name: np.array([self.time, self.possible_agents.index(name)], np.float32) for name in joined}
        masks = {name: np.full(2, (name, self.time) not in self.rests, np.int8) for name in joined}
        return obs, {name: {"action_mask": mask, "score": len(name)} for name, mask in masks.items()}

    def reset(self, seed=None, options=None):
        self.time = 0
        return self._shown()

    def step(self, actions):
        assert set(actions) == set(self.agents)
        rewards = {name: self.time + self.possible_agents.index(name) for name in self.agents}
        self.time += 1
        obs, infos = self._shown()
        return obs, rewards, {name: name not in self.agents for name in obs}, dict.fromkeys(obs, False), infos

    def render(self):
        return np.full((16, 16, 3), 60 * self.time, np.uint8)


class Signals(ParallelEnv):
    """Each agent has its own spaces, sees a random cue, and is paid for answering it. The state holds all cues."""

    metadata: ClassVar = {"name": "signals"}
    state_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, actions=None, observations=None):
        self.possible_agents = ["small", "large"]
        self.actions = actions or (spaces.Discrete(2), spaces.Discrete(4))
        self.observations = observations or (spaces.Box(99, 101, (1,)), spaces.Box(-1, 1, (3,)))
        self.np_random = np.random.default_rng()

    def observation_space(self, agent):
        return self.observations[self.possible_agents.index(agent)]

    def action_space(self, agent):
        return self.actions[self.possible_agents.index(agent)]

    def state(self):
        return self.cues.astype(np.float32)

    def _shown(self):
        self.cues = self.np_random.uniform(-1, 1, 2)
        small, large = np.float32([100 + self.cues[0]]), np.float32([self.cues[1], *self.np_random.random(2)])
        return {"small": small, "large": large}, {"small": {}, "large": {}}

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        return self._shown()

    def step(self, actions):
        rewards = {}
        for name, cue in zip(self.possible_agents, self.cues, strict=True):
            space, action = self.action_space(name), actions[name]
            assert action in space, (name, action)
            if isinstance(space, spaces.Discrete):
                rewards[name] = float(action == (space.n - 1 if cue > 0 else 0))
            else:
                rewards[name] = 1 - float(np.abs(action - cue).mean())
        self.time += 1
        ended = dict.fromkeys(self.agents, self.time == 5)
        self.agents = [] if self.time == 5 else self.agents
        obs, infos = self._shown()
        return obs, rewards, dict.fromkeys(ended, False), ended, infos


def continuous_signals():
    return Signals((spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (3,))))


class Nim(AECEnv):
    """Two players take one or two of seven sticks in turn, and whoever takes the last wins. The first can win."""

    metadata: ClassVar = {"name": "nim"}
    possible_agents = ("first", "second")

    def observation_space(self, agent):
        return spaces.Discrete(8)

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def observe(self, agent):
        return self.sticks

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.sticks = list(self.possible_agents), "first", 7
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {name: {"action_mask": np.array([name == "first"] * 2)} for name in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert self.infos[mover]["action_mask"][action - 1]
        self.sticks -= int(action)
        self.agent_selection = other = "second" if mover == "first" else "first"
        self.infos = {
            mover: {"action_mask": np.zeros(2, bool)},
            other: {"action_mask": np.arange(1, 3) <= self.sticks},
        }
        if not self.sticks:
            self.rewards, self.terminations = {mover: 1, other: -1}, dict.fromkeys(self.agents, True)
        return self._accumulate_rewards()
