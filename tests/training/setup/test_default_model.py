"""A run with no `model` learns from any image and explores any bounded range; other defaults stay."""

import warnings

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_equal

import twinrl
from tests.training.cases import CURIOUS, DQN, PPO, SAC, noisy
from tests.training.toy_envs import Toy

VECTOR, TWO = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)
DEPTH = spaces.Box(0, 65535, (8, 8, 1), np.uint16)
QUICK_PPO = {"type": "ppo", "rollout_steps": 32, "epochs": 4, "batch_size": 64}
LARGEST = np.finfo(np.float32).max


class Thermostat(Toy):
    """The best setting is 26."""

    action_space = spaces.Box(16, 30, (1,))

    def reward(self, action):
        return -abs(action[0] - 26)


class NearObject(Toy):
    """A depth image, with a near object in its left or its right half. Naming the half pays."""

    def __init__(self, space=DEPTH, near=20_000, far=60_000):
        self.observation_space, self.near, self.far = space, near, far

    def observe(self):
        image = np.full(self.observation_space.shape, self.far, self.observation_space.dtype)
        row, column = self.np_random.integers(7), 4 * self.cue + self.np_random.integers(3)
        image[row : row + 2, column : column + 2] = self.near
        return image


def train(env, algorithm=PPO, steps=32, backend="torch", out=None, **settings):
    config = {"env": env, "algorithm": algorithm, "steps": steps, "evaluation": False, **settings}
    return twinrl.train(config, backend, out)


def test_ppo_finds_the_best_action_in_a_range_far_from_zero():
    model = train(Thermostat, QUICK_PPO, 2048)
    assert twinrl.Policy(model).act(0, deterministic=True) == pytest.approx(26, abs=1)


def test_ppo_learns_from_a_sixteen_bit_image():
    model = train(NearObject, QUICK_PPO, 1536)
    assert twinrl.evaluate(model, NearObject, episodes=30).mean_return > 0.9


@pytest.mark.parametrize(("low", "high"), [(16, 30), (-500, 500), (0, 1e6), (-0.01, 0.01), (-30, -16)])
def test_the_first_actions_spread_over_a_bounded_range_inside_a_nested_space(low, high):
    box = spaces.Box(np.float32([low, 7, -np.inf]), np.float32([high, 7, np.inf]))
    actions = spaces.Dict(pick=TWO, move=spaces.Tuple([VECTOR, box]))
    model = train(noisy(VECTOR, actions), PPO | {"learning_rate": 1e-9})
    drawn = twinrl.Policy(model).step(np.zeros((400, 3), np.float32)).action["move"][1]
    shares = np.histogram(drawn[:, 0], bins=5, range=(low, high))[0] / 400
    assert shares.min() > 0.08 and shares.max() < 0.35
    assert_equal(drawn[:, 1], 7)


@pytest.mark.parametrize(
    ("image", "algorithm", "actions"),
    [
        (DEPTH, DQN | {"curiosity": CURIOUS}, TWO),
        (spaces.Box(0, 255, (8, 8, 3), np.float32), SAC, VECTOR),
        (spaces.Box(-1000, 3000, (8, 8), np.int16), PPO, TWO),
        (spaces.Box(0, 1e-3, (2, 8, 8, 1), np.float64), PPO, TWO),
    ],
)
def test_every_algorithm_scales_a_nested_image_by_its_bounds(image, algorithm, actions):
    model = train(noisy(spaces.Dict(eyes=spaces.Tuple([image]), speed=VECTOR), actions), algorithm)
    spec = {"preprocessors": model.spec.preprocessors, "encoder": {"type": "mlp", "hidden": []}, "head": None}
    scaler = twinrl.build(spec, model.observation_space, actions, "numpy")
    obs = {"eyes": (np.stack([image.low, image.high]),), "speed": np.full((2, 3), 0.5)}
    features = twinrl.predict(scaler, obs)["features"]
    assert_allclose(features[:, :-3].T, [[0, 1]] * image.low.size, atol=1e-6)
    assert_equal(features[:, -3:], 0.5)


def test_an_image_whose_bounds_tell_nothing_is_normalised():
    weights = twinrl.get_weights(train(lambda: NearObject(spaces.Box(0, np.inf, (8, 8, 1)))))
    assert weights["preprocessors.0.mean"].mean() == pytest.approx(57_500)


def test_images_in_a_sequence_are_normalised():
    model = train(noisy(spaces.Dict(crops=spaces.Sequence(DEPTH)), TWO))
    assert twinrl.get_weights(model)["preprocessors.0.crops.values.mean"].mean() > 30_000


@pytest.mark.parametrize(
    ("observations", "low", "high"),
    [
        (spaces.Box(0, 255, (8, 8, 3), np.uint8), -1, 1),
        (spaces.Box(0, 1, (8, 8, 3)), -2, 2),
        (spaces.Box(-1, 1, (8, 8)), 0, 1),
        (spaces.Box(0, 2000, (3,)), -0.4, 0.4),
        (spaces.Box(-np.inf, np.inf, (8, 17)), -LARGEST, LARGEST),
    ],
)
def test_spaces_that_the_plain_defaults_suit_keep_them(observations, low, high):
    with warnings.catch_warnings(action="error", category=UserWarning):
        spec = train(noisy(observations, spaces.Box(low, high, (1,))), PPO | {"rollout_steps": 2}, 4).spec
    assert (spec.preprocessors, spec.head.distribution.type) == ((), "gaussian")


def test_a_users_own_spec_stays_as_it_is_and_gets_warnings():
    with pytest.warns(UserWarning) as caught:
        spec = train(noisy(DEPTH, Thermostat.action_space), model={}).spec
    assert (spec.preprocessors, spec.head.distribution.type) == ((), "gaussian")
    said = " ".join(str(warning.message) for warning in caught)
    assert "uint16 image with values from 0 to 65535" in said and "hardly explore" in said


def test_a_spec_that_follows_the_warnings_gets_none():
    model = {"preprocessors": ["normalize"], "head": {"distribution": "squashed_gaussian"}}
    with warnings.catch_warnings(action="error", category=UserWarning):
        train(noisy(DEPTH, Thermostat.action_space), model=model)


@pytest.mark.filterwarnings("ignore:.*(image|explore)")
@pytest.mark.parametrize("first", [{"model": {}}, {}], ids=["plain default", "fitted default"])
def test_a_run_resumes_with_the_default_model_that_it_began_with(first, tmp_path):
    config = {"env": noisy(DEPTH, Thermostat.action_space), "algorithm": PPO, "evaluation": False}
    began = twinrl.train(config | first, "torch", tmp_path, steps=32)
    assert twinrl.train(config, resume=tmp_path, steps=64).spec.to_dict() == began.spec.to_dict()


@pytest.mark.parametrize(
    ("low", "high"),
    [
        ([-LARGEST], [LARGEST]),
        ([-np.inf], [np.inf]),
        ([-1, 500], [1, 500]),
        ([16, 0, -LARGEST], [30, 0, LARGEST]),
    ],
)
def test_sac_trains_with_unbounded_and_fixed_components(low, high):
    box = spaces.Box(np.float32(low), np.float32(high))
    model = train(noisy(VECTOR, box), SAC, 64)
    decision = twinrl.Policy(model).step(np.zeros((20, 3), np.float32))
    assert all(action in box for action in decision.action)
    assert np.isfinite(decision.log_prob).all() and decision.action[:, 0].std() > 0.1
