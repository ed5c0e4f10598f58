"""Random play: uniform, within the space, and within the masks."""

import collections
import json

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import twinrl
from tests.training.toy_envs import Masked, Toy
from twinrl.core.graph.observed_mask import Allowed
from twinrl.envs import batches
from twinrl.envs.blind_policy import BlindPolicy, constant_levels

NOTHING = spaces.Discrete(1)
MIXED = spaces.Dict(
    bits=spaces.MultiBinary(2),
    dial=spaces.MultiDiscrete([2, 3], start=[5, -1]),
    force=spaces.Box(np.float32([100, -np.inf, 3]), np.float32([200, np.inf, 3])),
    steps=spaces.Box(-1, 2, (1,), np.int64),
)


def shares(values):
    return {value: count / len(values) for value, count in collections.Counter(values.tolist()).items()}


def test_each_part_of_an_action_is_uniform_over_its_range():
    actions = BlindPolicy(NOTHING, MIXED, None, seed=0).choose(4000, None)
    assert all(action in MIXED for action in batches.unstack(MIXED, actions)[:50])
    assert shares(actions["steps"][:, 0]) == pytest.approx(dict.fromkeys([-1, 0, 1, 2], 1 / 4), abs=0.03)
    assert shares(actions["dial"][:, 1]) == pytest.approx(dict.fromkeys([-1, 0, 1], 1 / 3), abs=0.03)
    quartiles = np.quantile(actions["force"], [0.25, 0.75], axis=0)
    np.testing.assert_allclose(quartiles, [[125, -0.5, 3], [175, 0.5, 3]], rtol=0.1)


def test_masked_choices_are_never_taken_and_the_others_equally_often():
    allowed = np.tile(np.array([0, 1, 1, 1, 1, 0, 1, 0, 1], bool), (4000, 1))
    actions = BlindPolicy(NOTHING, MIXED, None, seed=0).choose(4000, Allowed(allowed, {}))
    assert shares(actions["bits"][:, 0]) == {1: 1}
    assert shares(actions["dial"][:, 0]) == {5: 1}
    assert shares(actions["dial"][:, 1]) == pytest.approx({-1: 0.5, 1: 0.5}, abs=0.03)


def test_constant_actions_span_the_space():
    def chosen(space):
        levels = constant_levels(space).items()
        return {name: BlindPolicy(NOTHING, space, None, 0, level).act(0).tolist() for name, level in levels}

    assert chosen(spaces.Discrete(3, start=-1)) == {"-1": -1, "0": 0, "1": 1}
    assert chosen(spaces.Box(2, 6, (1,))) == {"lowest": [2], "middle": [4], "highest": [6]}
    assert chosen(spaces.MultiBinary(2)) == {"lowest": [0, 0], "highest": [1, 1]}


def test_only_a_candidate_that_is_there_is_picked():
    space = spaces.Dict(offers=spaces.Sequence(spaces.Box(0, 1, (4,)), stack=True))
    policy = BlindPolicy(space, spaces.Discrete(6), None, seed=0, candidate_keys={(): "offers"})
    assert {int(policy.act({"offers": np.zeros((2, 4))})) for _ in range(40)} == {0, 1}


class MaskInObservation(Masked):
    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(3))

    def observe(self):
        return {"action_mask": Masked.info(self)["action_mask"] * (self.time == 0)}

    def info(self):
        return {}

    def reward(self, action):
        assert self.observe()["action_mask"][action + 1], "an illegal action"
        return action >= 0


@pytest.mark.parametrize("copies", [0, 3])
@pytest.mark.parametrize("task", [Masked, MaskInObservation])
def test_random_play_obeys_masks(task, copies):
    result = twinrl.evaluate("random", SyncVectorEnv([task] * copies) if copies else task, episodes=300)
    assert result.illegal_actions == 0
    assert result.mean_return == pytest.approx(0.5, abs=0.1)


def test_random_play_follows_its_seed_but_does_not_share_the_environments_draws():
    first, again = (twinrl.evaluate("random", Toy, episodes=40, seed=3) for _ in range(2))
    assert first == again
    openings = [twinrl.evaluate("random", Toy, episodes=1, seed=seed).mean_return for seed in range(60)]
    assert np.mean(openings) == pytest.approx(0.5, abs=0.2)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("random", {}, "give `env`"),
        ("random", {"env": Toy, "temperature": 1}, "nor has a temperature"),
        ("runs/a", {"env": Toy}, "twinrl.load"),
    ],
)
def test_what_does_not_fit_random_play_is_refused(model, arguments, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.evaluate(model, **arguments)


def test_the_command_plays_at_random(cli):
    status, out, _ = cli("evaluate", "random", "--env", "CartPole-v1", "--json")
    assert (status, json.loads(out)["mean_return"]) == (
        0,
        twinrl.evaluate("random", "CartPole-v1").mean_return,
    )
    status, _, err = cli("evaluate", "random")
    assert status == 2 and "--env is needed" in err
