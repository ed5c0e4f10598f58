import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

import twinrl
from tests.models import THREE, VECTOR, build, normal
from tests.parity.catalogue import BOUNDED, NESTED_ACTIONS

SPACES = [
    NESTED_ACTIONS,
    spaces.Box(-1, 1, ()),
    spaces.Box(0.1, 0.3, (2,), np.float64),
    spaces.Box(-np.inf, np.inf, (2,)),
    spaces.Box(1, 3, (2,), np.uint8),
    spaces.Box(0, 1, (2,), bool),
    spaces.MultiDiscrete([[2, 3]], dtype=np.int8),
    spaces.Tuple([spaces.Discrete(1, start=4), spaces.Dict()]),
]


@pytest.mark.parametrize("space", SPACES, ids=lambda space: str(space)[:30])
def test_actions_are_members_of_the_space(space):
    model = build({}, action_space=space, dtype="float32")
    twinrl.set_weights(model, {name: 4 * x for name, x in twinrl.get_weights(model).items()})
    policy = twinrl.Policy(model)
    assert all(
        space.contains(policy.act(x, deterministic=index % 2)) for index, x in enumerate(normal(30, 4))
    )
    assert gym.vector.utils.batch_space(space, 5).contains(policy.step(normal(5, 4)).action)


@pytest.mark.parametrize("distribution", ["squashed_gaussian", "beta", "deterministic"])
def test_saturated_distributions_stay_inside(distribution):
    model = build({"head": {"distribution": distribution}}, action_space=BOUNDED, dtype="float32")
    twinrl.set_weights(model, {name: 200 * x for name, x in twinrl.get_weights(model).items()})
    assert all(
        BOUNDED.contains(twinrl.Policy(model).act(x, index % 2)) for index, x in enumerate(normal(20, 4))
    )


def test_a_model_saved_from_keras_acts_alike_on_every_backend(tmp_path):
    env = gym.make("CartPole-v1")
    twinrl.save(build({}, env.observation_space, env.action_space, "tf", "float32"), tmp_path / "m")
    played = []
    for backend in ("tf", "torch", "numpy"):
        policy, (obs, _), actions = (
            twinrl.Policy(twinrl.load(tmp_path / "m", backend), seed=5),
            env.reset(seed=0),
            [],
        )
        for _ in range(200):
            actions.append(policy.act(obs))
            obs, _, done, _, _ = env.step(actions[-1])
            obs = env.reset()[0] if done else obs
        played.append(actions)
    assert played[0] == played[1] == played[2]
    assert set(played[0]) == {0, 1}


def test_a_q_policy_is_greedy_or_a_softmax_with_its_propensity(backend):
    model, x = build({"head": {"type": "q"}}, backend=backend), np.tile(normal(1, 4), (5000, 1))
    q = twinrl.predict(model, x[:1])["q_values"][0]
    for temperature in (None, 0):
        greedy = twinrl.Policy(model, temperature=temperature).step(x)
        assert_array_equal(greedy.action, q.argmax())
        assert_array_equal(greedy.log_prob, 0)
    soft, expected = twinrl.Policy(model, temperature=0.5).step(x), log_softmax(q / 0.5)
    assert_allclose(soft.log_prob, expected[soft.action])
    assert_allclose(np.bincount(soft.action) / 5000, np.exp(expected), atol=0.025)


def test_act_and_step_carry_what_a_sequence_gives(backend):
    spec = {"memory": {"type": "lstm", "size": 3, "prev_actions": 2, "prev_rewards": 1}}
    model, x, rewards = build(spec, backend=backend), normal(1, 6, 4), normal(1, 6, seed=1)
    starts, mask = np.arange(6)[None] == 4, np.tile([1, 0, 1], (1, 6, 1))
    one, batched, state, decisions = twinrl.Policy(model), twinrl.Policy(model), None, []
    for t in range(6):
        if starts[0, t]:
            one.reset()
        decisions.append(
            batched.step(x[:, t], state, starts[:, t], action_mask=mask[:, t], reward=rewards[:, t])
        )
        state = decisions[-1].state
        assert one.act(x[0, t], action_mask=mask[0, t], reward=rewards[0, t]) == decisions[-1].action[0] != 1
    actions = np.stack([decision.action for decision in decisions], 1)
    outputs = model(
        x, action_mask=mask, episode_start=starts, prev_action=np.roll(actions, 1, 1), prev_reward=rewards
    )
    dist = twinrl.distribution(model, outputs)
    assert_allclose(
        dist.ops.to_numpy(dist.log_prob(actions))[0], [decision.log_prob[0] for decision in decisions]
    )


def test_a_reward_may_be_left_out_only_at_an_episodes_start():
    policy = twinrl.Policy(build({"memory": {"type": "gru", "size": 3, "prev_rewards": 1}}))
    policy.act(np.zeros(4))
    with pytest.raises(twinrl.TwinRLError, match="reward is needed"):
        policy.act(np.zeros(4))
    policy.reset()
    assert THREE.contains(policy.act(np.zeros(4)))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: twinrl.Policy(build({})).act(np.zeros(5)), r"obs: expected the shape \(4,\), got \(5,\)"),
        (lambda: twinrl.Policy(build({})).act([0, np.nan, 0, 0]), "obs: row 0 holds nan"),
        (lambda: twinrl.Policy(build({}, THREE)).act(1.5), "obs: row 0 holds 1.5"),
        (lambda: twinrl.Policy(build({})).act(np.zeros(4), action_mask=[0, 0, 0]), "masks every action"),
        (lambda: twinrl.Policy(build({"head": None})), "head: null"),
        (lambda: twinrl.Policy(build({}), temperature=1.0), "Q heads only"),
        (lambda: twinrl.Policy(build({"head": "q"}), temperature=-1), "greater than or equal to 0"),
        (lambda: twinrl.Policy(VECTOR), "expected a model"),
    ],
)
def test_wrong_uses(use, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        use()


def test_a_policy_follows_new_weights_and_its_copy_follows_its_own_model(backend):
    def prefer(model, action):
        twinrl.set_weights(model, {"head.q.output.bias": 99 * np.eye(3)[action]}, only=["head.q.output.bias"])

    policy = twinrl.Policy(build({"head": "q"}, backend=backend))
    for action in (1, 2):
        prefer(policy.model, action)
        assert policy.act(np.zeros(4)) == action
    other = copy.deepcopy(policy)
    prefer(other.model, 0)
    assert (policy.act(np.zeros(4)), other.act(np.zeros(4))) == (2, 0)


def test_a_deterministic_policy_is_sure_of_its_clipped_action():
    model = twinrl.build({"head": {"distribution": "deterministic"}}, VECTOR, spaces.Box(1, 2, (1,)), "numpy")
    decision = twinrl.Policy(model).step(np.zeros((1, 4)))
    assert (decision.action, decision.log_prob) == (1, 0)


REMEMBERS = {"memory": {"type": "lstm", "size": 3, "prev_actions": 2, "prev_rewards": 1}}
MIXED = spaces.Dict(
    position=VECTOR,
    mode=THREE,
    seen=spaces.Sequence(spaces.Box(0, 1, (2,))),
    pair=spaces.Tuple([THREE, VECTOR]),
)


@pytest.mark.parametrize("memory", [REMEMBERS["memory"], {"type": "gtrxl", "size": 4, "window": 2}, None])
def test_episodes_that_come_wait_and_restart_in_one_batch_act_as_each_would_alone(memory, backend):
    encoder = {"type": "multi_input", "inputs": {"seen": {"type": "set", "max_length": 40}}}
    model = build({"encoder": encoder, "memory": memory}, MIXED, BOUNDED, backend)
    space, rng = copy.deepcopy(MIXED), np.random.default_rng(0)
    space.seed(0)
    keys = ["a", ("b", 1), 7, None, "e"]
    served, reference = twinrl.Policy(model), twinrl.convert(model, "numpy")
    alone = {key: twinrl.Policy(reference) for key in keys}
    for count in (1, 2, 5, 3, 1, 5, 4):
        observations = {keys[index]: space.sample() for index in rng.permutation(5)[:count]}
        rewards = {key: rng.normal() for key in observations}
        actions = served.act_many(observations, deterministic=True, reward=rewards)
        assert list(actions) == list(observations)
        for key, obs in observations.items():
            assert_allclose(actions[key], alone[key].act(obs, True, reward=rewards[key]), atol=1e-6)
        served.reset(keys[count - 1])
        alone[keys[count - 1]].reset()


@pytest.mark.parametrize("space", SPACES, ids=lambda space: str(space)[:30])
def test_many_actions_are_members_of_the_space(space):
    actions = twinrl.Policy(build({}, action_space=space, dtype="float32")).act_many(
        dict(enumerate(normal(5, 4)))
    )
    assert len(actions) == 5
    assert all(map(space.contains, actions.values()))


def test_each_episode_has_its_own_mask_and_its_own_draw():
    masks = {key: [0, 1, 0] for key in range(50)}
    actions = twinrl.Policy(build({})).act_many(dict.fromkeys(range(500), np.zeros(4)), action_mask=masks)
    assert {actions[key] for key in masks} == {1}
    assert set(actions.values()) == {0, 1, 2}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": np.zeros(5)}, r"obs: expected the shape \(4,\), got \(5,\)"),
        ({"observations": [0, np.nan, 0, 0]}, "obs: holds nan"),
        ({"observations": "text"}, "obs: expected numbers"),
        ({"action_mask": [0, 0, 0]}, ".*masks every action"),
        ({"action_mask": [1, 1]}, "action_mask"),
        ({"reward": None}, "reward is needed"),
        ({"reward": np.inf}, "prev_reward"),
        ({"reward": [1, 2]}, "reward: expected one number"),
    ],
)
def test_a_bad_row_is_named_and_moves_no_memory_and_no_draw(change, message, backend):
    model = build(REMEMBERS, action_space=spaces.Dict(a=THREE, b=BOUNDED), backend=backend)
    policy, untouched = twinrl.Policy(model), twinrl.Policy(model)
    first = dict(zip("ab", normal(2, 4), strict=True))
    good = {"observations": first | {"new": np.ones(4)}, "reward": {"a": 1, "b": 2}, "action_mask": {}}
    for each in (policy, untouched):
        each.act_many(first)
    with pytest.raises(twinrl.TwinRLError, match=f"^'b': {message}"):
        policy.act_many(**good | {name: good[name] | {"b": x} for name, x in change.items()})
    np.testing.assert_equal(policy.act_many(**good), untouched.act_many(**good))


def test_copies_carry_their_own_episodes_and_reset_forgets_them_all():
    policy = twinrl.Policy(build({"memory": {"type": "gru", "size": 3}}, action_space=BOUNDED))
    observations = dict(enumerate(normal(2, 4)))
    first = policy.act_many(observations, deterministic=True)
    others = [copy.copy(policy), copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))]
    second = policy.act_many(observations, deterministic=True)
    assert (first[0] != second[0]).any()
    for other in others:
        np.testing.assert_equal(other.act_many(observations, deterministic=True), second)
    policy.reset()
    np.testing.assert_equal(policy.act_many(observations, deterministic=True), first)


def test_wrong_uses_of_act_many():
    policy = twinrl.Policy(build({}))
    assert policy.act_many({}) == {}
    with pytest.raises(twinrl.TwinRLError, match="observations: expected a dict"):
        policy.act_many(np.zeros((2, 4)))
    with pytest.raises(twinrl.TwinRLError, match="no observation for its key '1'"):
        policy.act_many({1: np.zeros(4)}, action_mask={"1": [1, 0, 0]})
