"""A run fills in what its spec leaves out, so that it learns from any image and explores any bounded range."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_equal

import twinrl
from tests.training.cases import CURIOUS, DQN, PPO, SAC, SMALL, noisy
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


@pytest.mark.slow
def test_ppo_finds_the_best_action_in_a_range_far_from_zero():
    model = train(Thermostat, QUICK_PPO, 4096)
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
    spec = {
        "preprocessors": model.spec.preprocessors[:1],
        "encoder": {"type": "mlp", "hidden": []},
        "head": None,
    }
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
    "observations",
    [spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Box(0, 1, (8, 8, 3)), spaces.Box(0, 1, (3,), bool), TWO],
)
def test_what_is_already_in_unit_range_gets_no_preprocessor(observations):
    assert train(noisy(observations, TWO), PPO | {"rollout_steps": 2}, 4).spec.preprocessors == ()


def test_indices_for_an_embedding_are_not_normalised():
    observations = spaces.Dict(word=spaces.Box(0, 9, (2,), np.int64), speed=VECTOR)
    words = {"type": "stack", "layers": [{"type": "embedding", "size": 3}]}
    spec = train(
        noisy(observations, TWO), model={"encoder": {"type": "multi_input", "inputs": {"word": words}}}
    ).spec
    assert [step.keys for step in spec.preprocessors] == [(("speed",),)]


@pytest.mark.slow
def test_a_users_own_spec_learns_in_a_range_far_from_zero():
    model = train(Thermostat, QUICK_PPO, 4096, model={"encoder": SMALL})
    assert twinrl.Policy(model).act(0, deterministic=True) == pytest.approx(26, abs=1)


@pytest.mark.parametrize("key", ["distribution", "box_distribution"])
def test_a_named_gaussian_starts_in_the_middle_of_the_range_and_covers_it(key):
    model = train(Thermostat, PPO | {"learning_rate": 0}, model={"head": {key: "gaussian"}})
    drawn = twinrl.Policy(model).step(np.zeros(400, int)).action
    assert_allclose(np.quantile(drawn, [0.1, 0.5, 0.9]), [16, 23, 30], atol=1)


def test_what_a_spec_writes_out_stays():
    model = {"preprocessors": [], "head": {"distribution": {"type": "gaussian", "rescale": False}}}
    spec = train(noisy(DEPTH, Thermostat.action_space), model=model | {"scale_values": False}).spec
    assert (spec.preprocessors, spec.head.distribution.options.rescale, spec.scale_values) == (
        (),
        False,
        False,
    )


def test_a_users_head_that_cannot_reach_the_actions_is_refused():
    class Plain(twinrl.Head):
        outputs = ("dist_inputs", "value")

        def build(self, scope, context):
            layer = scope.dense("both", context.feature_size, context.score_size + 1)
            return lambda call, inputs: {
                "dist_inputs": layer(call, inputs.features)[:, 1:],
                "value": layer(call, inputs.features)[:, 0],
            }

    class Open(Plain):
        distribution: str = "squashed_gaussian"

    with pytest.raises(twinrl.TwinRLError, match="Give Plain the option `distribution"):
        train(Thermostat, model={"head": Plain})
    assert 16 < twinrl.Policy(train(Thermostat, model={"head": Open})).act(0, deterministic=True) < 30


class MaskInside(Toy):
    """Each step masks two of four actions."""

    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(4), x=VECTOR)
    action_space = spaces.Discrete(4)

    def observe(self):
        self.allowed = self.np_random.permutation(np.int8([1, 1, 0, 0]))
        return {"action_mask": self.allowed, "x": np.float32(self.np_random.uniform(-1, 1, 3))}

    def reward(self, action):
        assert self.allowed[action], "a masked action was taken"
        return float(action)


@pytest.mark.parametrize("model", [None, {}], ids=["no model", "a spec"])
@pytest.mark.parametrize("algorithm", [PPO, DQN, SAC], ids=["ppo", "dqn", "sac"])
def test_a_mask_inside_the_observation_is_obeyed(algorithm, model):
    assert train(MaskInside, algorithm, 96, model=model).spec.mask_key == "action_mask"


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
