"""A run finds the list that its action points at, and takes no other list for one."""

from unittest.mock import Mock

import numpy as np
import pytest
from gymnasium import spaces

import twinrl
from tests.training.toy_envs import Toy

ITEMS = spaces.Sequence(spaces.Box(0, 1000, (1,)), stack=True)
BRIEF = {
    "ppo": {"type": "ppo", "num_envs": 2, "rollout_steps": 8, "epochs": 1},
    "dqn": {"type": "dqn", "learning_starts": 8, "batch_size": 4},
    "sac": {"type": "sac", "learning_starts": 8, "batch_size": 4},
}


class Market(Toy):
    """Take the best of up to four offers. The rivals are a list too, which no action points at."""

    observation_space = spaces.Dict(offers=ITEMS, rivals=ITEMS)
    action_space = spaces.Discrete(4)
    most_offers = 4

    def observe(self):
        self.offers, rivals = (self.draw(most) for most in (self.most_offers, 4))
        return {"offers": self.offers, "rivals": rivals}

    def draw(self, most):
        return self.np_random.uniform(0, 1000, (self.np_random.integers(1, most + 1), 1)).astype(np.float32)

    def allowed(self):
        return np.arange(4) < len(self.offers)

    def info(self):
        return {"action_mask": self.allowed()}

    def reward(self, action):
        return action == self.offers.argmax()


class MaskInside(Market):
    observation_space = spaces.Dict(shop=Market.observation_space, action_mask=spaces.MultiBinary(4))
    info = Toy.info

    def observe(self):
        return {"shop": super().observe(), "action_mask": self.allowed().astype(np.int8)}


class NoMask(Market):
    info = Toy.info


class MayWait(Market):
    def allowed(self):
        return super().allowed() | (np.arange(4) == 3)


class MoreOffersThanActions(Market):
    most_offers = 6


class OnlyTheFirst(Market):
    def allowed(self):
        return np.arange(4) == 0


class TwoListsFit(Market):
    def observe(self):
        return dict.fromkeys(self.observation_space, super().observe()["offers"])


def config(env, algorithm="ppo", **rest):
    return {"env": env, "algorithm": BRIEF[algorithm], "steps": 16, "evaluation": False, **rest}


def candidates(env, algorithm="ppo", **rest):
    model = twinrl.train(config(env, algorithm, **rest), "torch", progress=False)
    return model.spec.head.candidate_keys().get(())


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_the_list_that_the_mask_ends_with_holds_the_candidates(algorithm):
    assert candidates(Market, algorithm) == "offers"


def test_critics_that_could_not_learn_to_pick_are_refused():
    with pytest.raises(twinrl.TwinRLError, match="an action picks an item of a list"):
        candidates(Market, "sac")


def test_a_mask_in_the_observation_shows_a_nested_list():
    assert candidates(MaskInside) == ("shop", "offers")


@pytest.mark.parametrize("env", [NoMask, MayWait, MoreOffersThanActions, OnlyTheFirst, TwoListsFit])
def test_a_list_that_the_mask_does_not_single_out_holds_none(env):
    assert candidates(env) is None


@pytest.mark.parametrize(("model", "is_said"), [(None, True), ({"head": {"candidates_key": None}}, False)])
def test_a_run_says_that_it_found_no_candidates_unless_that_was_asked_for(model, is_said, capsys):
    twinrl.train(config(NoMask, model=model), "torch")
    assert ("picks an item of observation.offers or observation.rivals" in capsys.readouterr().err) == is_said


@pytest.mark.parametrize(
    ("algorithm", "model", "key"),
    [
        ("ppo", {"head": {"candidates_key": None}}, None),
        ("ppo", {"head": {"candidates_key": "rivals"}}, "rivals"),
        ("ppo", {"encoder": {"type": "multi_input", "inputs": {"offers": "ignore"}}}, None),
        ("ppo", {"head": {"hidden": [8]}, "memory": "gru"}, "offers"),
        ("dqn", {"head": "q"}, None),
    ],
)
def test_what_is_written_stays(algorithm, model, key):
    assert candidates(Market, algorithm, model=model) == key


def test_a_saved_model_keeps_its_head(tmp_path):
    twinrl.save(twinrl.build({}, Market.observation_space, Market.action_space, "numpy"), tmp_path / "saved")
    assert candidates(Market, init=tmp_path / "saved") is None


def test_a_factory_with_one_object_is_not_played_in():
    env = Market()
    env.close = Mock()
    assert candidates(lambda: env, "dqn") is None
    env.close.assert_called_once()


@pytest.mark.parametrize("model", [None, {"encoder": {"type": "multi_input", "hidden": [8]}}])
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_the_run_resumes_from_its_first_config(algorithm, model, tmp_path):
    first = config(Market, algorithm, model=model)
    twinrl.train(first, "torch", tmp_path / "run", progress=False)
    resumed = twinrl.train(first, resume=tmp_path / "run", steps=32, progress=False)
    assert resumed.spec.head.candidates_key == "offers"


@pytest.mark.slow
def test_a_run_with_no_settings_learns_to_pick_the_best_item():
    model = twinrl.train({"env": Market, "steps": 4096, "evaluation": False}, "torch", progress=False)
    assert twinrl.evaluate(model, Market, episodes=200).mean_return > 0.9  # Without looking, it is 0.52.
