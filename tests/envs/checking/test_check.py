"""`check_env` finds each planted fault and nothing else, and nothing in a healthy environment."""

import functools
import json
import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import twinrl
from tests.training.toy_envs import Masked, Recall, Toy
from twinrl.envs.checking import check


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr(check, "SECONDS", math.inf)


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(check, "_STEPS", 400)
    monkeypatch.setattr(check, "MAX_STEPS", 2000)


class Walk(gym.Env):
    """A healthy task: stay near a goal that is drawn for each episode. Each option changes one thing."""

    action_space = spaces.Discrete(3)
    LENGTH = 20

    def __init__(self, **changes):
        self.observation_space = spaces.Box(-1, 1, (3,))
        vars(self).update({name: x for name, x in changes.items() if not hasattr(Walk, name)})
        for name in changes.keys() & vars(Walk).keys():
            value = changes[name]
            is_method = callable(value)
            setattr(self, name, functools.partial(value, self) if is_method else value)

    def reset(self, *, seed=None, options=None):
        self.start(seed)
        self.time = 0
        self.place, self.goal = self.generator().uniform(-0.5, 0.5, 2)
        self.wind = self.generator().uniform(-1, 1)
        return self.observe(), self.info()

    def step(self, action):
        self.time += 1
        self.wind = self.generator().uniform(-1, 1)
        self.place = np.clip(self.place + 0.1 * self.push(action) + 0.02 * self.wind, -1, 1)
        return self.observe(), self.reward(), *self.ending(), self.info()

    def start(self, seed):
        gym.Env.reset(self, seed=seed)

    def generator(self):
        return self.np_random

    def push(self, action):
        return action - 1

    def observe(self):
        return self.state()

    def state(self):
        return np.float32([self.place, self.goal, self.wind])

    def reward(self):
        return -abs(self.place - self.goal)

    def ending(self):
        return False, self.time >= self.LENGTH

    def info(self):
        return {}


def walk(**changes):
    return functools.partial(Walk, **changes)


def beside(space, value, **changes):
    """The walk, with one more key in its observation."""
    return walk(
        observation_space=spaces.Dict(state=spaces.Box(-1, 1, (3,)), extra=space),
        observe=lambda env: {"state": env.state(), "extra": value(env)},
        **changes,
    )


def longer(size, values, low=-1, **changes):
    """The walk, with more components in its observation."""
    return walk(
        observation_space=spaces.Box(low, 1, (3 + size,)),
        observe=lambda env: np.float32([*env.state(), *values(env)]),
        **changes,
    )


def terminates(env):
    return env.time >= env.LENGTH, False


def picture(env):
    image = np.zeros((8, 8, 1), np.uint8)
    image[4, int(3.5 + 2 * env.place)] = 255
    return image


def reused(env):
    buffer = vars(env).setdefault("buffer", np.zeros(3, np.float32))
    buffer[:] = env.state()
    return buffer


def own_generator(env, seed):
    if seed is not None:
        env.rng = np.random.default_rng(seed)


def next_day(env, seed):
    env.day = 0 if seed is not None else env.day + 1
    env.rng = Recording(env.day)


class Recording:
    """Recorded data, with no generator in it."""

    def __init__(self, day):
        self.position = 1000 * day

    def uniform(self, low, high, size=None):
        self.position += 1
        return high * np.sin(self.position**2 + (0 if size is None else np.arange(size)))


def mask_until(step):
    return lambda env: np.full(3, env.time < step, np.int8)


def raising(env):
    if env.time == 7:
        raise KeyError("price")
    return -abs(env.place - env.goal)


class Bandit(Toy):
    def observe(self):
        return 0

    def reward(self, action):
        return self.np_random.random() < 0.3 + 0.4 * action


class Lock(Toy):
    """Pays only for twelve right actions in a row."""

    observation_space, action_space, length, cut_off = spaces.Discrete(13), spaces.Discrete(4), 30, True

    def observe(self):
        self.right = self.right if self.time else 0
        return self.right

    def reward(self, action):
        self.right = min(self.right + 1, 12) if action == (self.right * 7 + 1) % 4 else 0
        return self.right == 12


class Unpaid(Toy):
    length, cut_off = 5, True

    def observe(self):
        return self.last if self.time else 0

    def reward(self, action):
        self.last = int(action)
        return 0


HEALTHY = {
    "a goal for each episode": walk(),
    "a bandit": Bandit,
    "a contextual bandit": Toy,
    "masks that must be obeyed": Masked,
    "a memory test": Recall,
    "a reward that blind play never meets": Lock,
    "a rare reward": walk(reward=lambda env: float(env.place > 0.99 and env.wind > 0.9)),
    "a reward at the end": walk(reward=lambda env: (env.time == 20) * env.place + env.wind),
    "a horizon with a clock": longer(1, lambda env: [1 - env.time / 20], ending=terminates),
    "a horizon with a round clock": longer(
        2, lambda env: [np.sin(env.time * np.pi / 10), np.cos(env.time * np.pi / 10)], ending=terminates
    ),
    "a horizon with a coarse clock": beside(spaces.Discrete(6), lambda env: env.time // 4, ending=terminates),
    "an image with a border": beside(spaces.Box(0, 255, (8, 8, 1), np.uint8), picture),
    "a flattened image": beside(spaces.Box(0, 1, (128,)), lambda env: np.float32(picture(env) > 0).repeat(2)),
    "one-hot entries out of reach": longer(8, lambda env: np.arange(8) == int(3.5 + 2 * env.place)),
    "a part that is declared constant": beside(spaces.Discrete(1), lambda env: 0),
    "a text": beside(spaces.Text(9), lambda env: "go"),
    "a reused array": walk(observe=reused),
    "a generator of its own": walk(start=own_generator, generator=lambda env: env.rng),
    "days of data": walk(start=next_day, generator=lambda env: env.rng),
    "an empty mask at the end": walk(info=lambda env: {"action_mask": mask_until(20)(env)}),
    "a mask that allows everything": walk(
        observation_space=spaces.Dict(state=spaces.Box(-1, 1, (3,)), action_mask=spaces.MultiBinary(3)),
        observe=lambda env: {"state": env.state(), "action_mask": mask_until(20)(env)},
    ),
    "a clock in info": lambda: gym.wrappers.RecordEpisodeStatistics(Walk()),
    "stacked frames": {"factory": Walk, "frame_stack": 3},
}

FAULTY = {
    "a component out of bounds": (longer(1, lambda env: [env.time / 15]), "outside_space", "observation[3]"),
    "a key out of bounds": (
        beside(spaces.Box(0, 1, (1,)), lambda env: np.float32([env.wind])),
        "outside_space",
        "observation.extra",
    ),
    "a final choice out of bounds": (
        beside(spaces.Discrete(20), lambda env: env.time),
        "outside_space",
        "observation.extra",
    ),
    "an item out of bounds": (
        beside(spaces.Sequence(spaces.Box(0, 1, (2,))), lambda env: (np.float32([env.time / 20, env.wind]),)),
        "outside_space",
        "observation.extra[1]",
    ),
    "a wrong shape": (
        beside(spaces.Box(-1, 1, (2,)), lambda env: env.state()),
        "outside_space",
        "observation.extra",
    ),
    "a wrong dtype": (walk(observe=lambda env: np.float64(env.state())), "outside_space", "observation"),
    "a dead component": (longer(1, lambda env: [0]), "never_changes", "observation[3]"),
    "a dead component beside a flag": (
        longer(2, lambda env: [env.wind > 0, 0.5]),
        "never_changes",
        "observation[4]",
    ),
    "a dead component among many": (
        longer(99, lambda env: np.sin(env.wind * np.arange(-50, 49))),
        "never_changes",
        "observation[53]",
    ),
    "a dead key": (beside(spaces.Discrete(4), lambda env: 2), "never_changes", "observation.extra"),
    "a black image": (
        beside(spaces.Box(0, 255, (8, 8, 1), np.uint8), lambda env: 0 * picture(env)),
        "never_changes",
        "observation.extra",
    ),
    "an action that is dropped": (walk(push=lambda env, action: 0), "reward_ignores_actions", "reward"),
    "a reward of noise": (walk(reward=lambda env: env.wind), "reward_ignores_actions", "reward"),
    "noise, in episodes of any length": (
        walk(reward=lambda env: env.wind, ending=lambda env: (abs(env.place) > 0.6, env.time >= 20)),
        "reward_ignores_actions",
        "reward",
    ),
    "pay for nothing": (walk(reward=lambda env: 1), "reward_ignores_actions", "reward"),
    "no pay in any state": (Unpaid, "reward_ignores_actions", "reward"),
    "no pay and no effect": (
        walk(reward=lambda env: 0, push=lambda env, action: 0),
        "reward_ignores_actions",
        "reward",
    ),
    "no end": (walk(ending=lambda env: (False, False)), "never_ends", "episode"),
    "a limit as an end": (walk(ending=terminates), "time_limit_as_end", "terminated"),
    "a limit as both": (walk(ending=lambda env: (env.time >= 20,) * 2), "time_limit_as_end", "terminated"),
    "a limit beside true ends": (
        walk(ending=lambda env: (env.time >= 20 or abs(env.place) > 0.7, False)),
        "time_limit_as_end",
        "terminated",
    ),
    "a seed that is dropped": (walk(start=lambda env, seed: None), "seed_ignored", "seed"),
    "unseeded noise in the steps": (
        walk(generator=lambda env: np.random.default_rng() if env.time > 10 else env.np_random),
        "seed_ignored",
        "seed",
    ),
    "a generator that is seeded once": (
        lambda: Walk(rng=np.random.default_rng(0), generator=lambda env: env.rng),
        "seed_ignored",
        "seed",
    ),
    "an empty mask": (
        walk(info=lambda env: {"action_mask": mask_until(9)(env)}),
        "empty_mask",
        "action_mask",
    ),
    "an empty mask in the observation": (
        walk(
            observation_space=spaces.Dict(state=spaces.Box(-1, 1, (3,)), legal=spaces.MultiBinary(3)),
            observe=lambda env: {"state": env.state(), "legal": mask_until(9)(env)},
        ),
        "empty_mask",
        "observation.legal",
    ),
    "a mask of a wrong size": (
        walk(info=lambda env: {"action_mask": np.ones(2, bool)}),
        "error",
        "action_mask",
    ),
    "a NaN in an observation": (
        longer(1, lambda env: [np.nan if env.time == 5 else env.wind]),
        "not_finite",
        "observation[3]",
    ),
    "a NaN as a reward": (walk(reward=lambda env: np.nan), "not_finite", "reward"),
    "an exception": (walk(reward=raising), "error", "step"),
    "a failing constructor": (lambda: 1 / 0, "error", "environment"),
    "running statistics": (lambda: gym.wrappers.NormalizeObservation(Walk()), "error", "environment"),
    "an empty Dict": (beside(spaces.Dict(), lambda env: {}), "interface", "spaces"),
}


def found(report):
    return [(finding.kind, finding.part) for finding in report.findings]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_environment_gets_no_finding(name, brief):
    report = twinrl.check_env(HEALTHY[name])
    assert report.findings == []
    assert report.ok and "random" in report.baselines


@pytest.mark.parametrize("name", FAULTY)
def test_a_planted_fault_is_the_only_finding(name, brief):
    env, kind, part = FAULTY[name]
    report = twinrl.check_env(env)
    assert found(report) == [(kind, part)]
    assert not report.ok


def test_a_fixed_seed_is_told_from_a_deterministic_start(brief):
    report = twinrl.check_env(walk(start=lambda env, seed: gym.Env.reset(env, seed=42)))
    assert ("seed_ignored", "seed") in found(report)


def test_an_exception_is_named_with_its_step(brief):
    (finding,) = twinrl.check_env(walk(reward=raising)).findings
    assert "At step 7 of an episode, the environment raised KeyError: 'price'" in finding.message


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        "MountainCar-v0",
        "Pendulum-v1",
        "FrozenLake-v1",
        "CliffWalking-v1",
        "Blackjack-v1",
        "Taxi",
    ],
)
def test_gymnasiums_environments_get_no_finding(env):
    assert twinrl.check_env(env).findings == []


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "name",
    [
        "a mask that allows everything",
        "an empty mask at the end",
        "a final choice out of bounds",
        "a dead component",
        "a limit as an end",
        "a reward of noise",
        "an empty mask",
        "a NaN in an observation",
    ],
)
def test_a_vector_environment_is_judged_as_a_plain_one(name, mode, brief):
    make, *fault = FAULTY.get(name) or [HEALTHY[name]]
    env = SyncVectorEnv([make] * 3, autoreset_mode=mode)
    assert found(twinrl.check_env(env)) == ([tuple(fault)] if fault else [])
    assert not env.closed


def test_an_environment_itself_is_checked_and_left_as_it_was(brief):
    inner = Walk()
    inner.close = lambda: pytest.fail("closed")
    env = gym.wrappers.ClipReward(inner, -0.5, 0.5)
    assert twinrl.check_env(env).ok
    assert env.env is inner


@pytest.mark.slow
def test_the_baselines_are_those_of_evaluate_and_obey_masks():
    baselines = twinrl.check_env(Masked).baselines
    assert baselines["random"] == twinrl.evaluate("random", Masked, episodes=100).mean_return
    assert list(baselines) == ["random", "constant -1", "constant 0", "constant 1"]
    assert baselines["constant -1"] == 0
    assert baselines["constant 1"] == pytest.approx(0.75, abs=0.12)  # Where it is masked, a coin is tossed.


def test_a_slow_environment_is_not_judged_on_a_few_steps(monkeypatch):
    monkeypatch.setattr(check, "SECONDS", -1)
    report = twinrl.check_env(walk(ending=lambda env: (False, False)))
    assert report.ok
    assert "too slow" in report.notes[0]


@pytest.mark.slow
def test_the_command_reads_an_id_or_a_config_and_exits_with_1_on_a_fault(cli, tmp_path, brief):
    status, out, _ = cli("check", "CartPole-v1")
    assert status == 0
    assert out.startswith("CartPole-v1: no fault found.") and "constant 1" in out

    config = tmp_path / "run.yaml"
    config.write_text("algorithm: dqn\nenv: {id: MountainCar-v0, options: {max_episode_steps: -1}}")
    status, out, _ = cli("check", config, "--json")
    report = json.loads(out)
    assert (status, report["ok"], report["baselines"]["random"]) == (1, False, -1000)
    assert [finding["kind"] for finding in report["findings"]] == ["never_ends"]

    status, _, err = cli("check", "CartPol-v1")
    assert status == 2 and "Did you mean 'CartPole-v1'?" in err
