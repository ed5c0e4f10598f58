"""Unlike spaces, padded to one; and a model that leaves the padding out."""

import math
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from twinrl.core.errors import InputError
from twinrl.core.spaces.agents import Agents, Role

VECTOR = spaces.Box(-1, 1, (2,))


def agents_with(*actions, observations=(VECTOR, VECTOR)):
    return Agents(dict(zip("ab", map(Role, observations, actions), strict=True)))


def built(agents, spec=None, backend="numpy", **keywords):
    return twinrl.build(spec or {}, agents.observation_space(), agents.actions.space, backend, **keywords)


def both(agents):
    """Return a batch with one row for each agent."""
    return {"observation": np.full((2, 2), 0.5, np.float32), "agent": np.arange(2)}


def test_observations_are_padded_with_zeros_and_matched_by_key():
    first = spaces.Dict(at=spaces.Box(1, 2, (1,)), mood=spaces.Discrete(2))
    second = spaces.Dict(at=spaces.Box(-3, 3, (2,)), load=spaces.Box(5, 6, (1,)))
    agents = agents_with(VECTOR, VECTOR, observations=(first, second))
    assert agents.observations.space == spaces.Dict(
        at=spaces.Box(-3, 3, (2,)), load=spaces.Box(0, 6, (1,)), mood=spaces.Discrete(2)
    )
    assert [x.tolist() for x in agents.pad(0, {"at": [1.5], "mood": 1})] == [[1.5, 0], [0], 1]


def test_a_part_called_agent_or_state_keeps_its_name_one_level_down():
    own = spaces.Dict(agent=VECTOR, state=VECTOR)
    assert agents_with(VECTOR, VECTOR, observations=(own, own)).observations.space["observation"] == own


def test_choices_keep_their_values_and_masks_find_their_places():
    agents = agents_with(spaces.MultiDiscrete([2, 2], start=[1, 0]), spaces.MultiDiscrete([2, 3, 2]))
    assert agents.actions.space == spaces.MultiDiscrete([3, 3, 2])
    assert_array_equal(agents.allowed, [[0, 1, 1, 1, 1, 0, 1, 0], [1, 1, 0, 1, 1, 1, 1, 1]])
    assert_array_equal(agents.pad_mask(0, ([0, 1], [1, 0])), [0, 0, 1, 1, 0, 0, 1, 0])
    assert_array_equal(agents.own_action(0, [np.array([2, 1, 0])]), [2, 1])
    with pytest.raises(InputError, match="has 3 flags, which do not fit the actions of a"):
        agents.pad_mask(0, [1, 1, 1])


def test_an_action_is_stretched_over_its_agents_own_bounds(tmp_path):
    agents = agents_with(spaces.Box(0, 1, (1,)), spaces.Box(-4, 4, (2,)))
    assert_allclose(agents.own_action(0, [np.array([2.0, 3.0])]), [0.75])
    assert_allclose(agents.own_action(1, [np.array([2.0, 3.0])]), [2, 3])
    with pytest.raises(InputError, match="different bounds for one component"):
        twinrl.export(built(agents), tmp_path / "policy.onnx", "onnx")


def test_a_choice_that_an_agent_lacks_has_no_probability(backend):
    agents = agents_with(spaces.Discrete(2), spaces.Discrete(4))
    model = built(agents, backend=backend)
    twinrl.set_weights(model, {name: 0 * x for name, x in twinrl.get_weights(model).items()})
    policy = twinrl.distribution(model, model(both(agents)))
    assert_allclose(policy.ops.to_numpy(policy.entropy()), np.log([2, 4]), rtol=1e-6)


@pytest.mark.parametrize("distribution", ["gaussian", "squashed_gaussian", "beta"])
def test_a_padded_component_counts_in_no_probability(backend, distribution):
    """With all weights 0 the components are alike, so one of three has a third of their log-probability."""
    agents = agents_with(spaces.Box(-3, 3, (1,)), spaces.Box(-3, 3, (3,)))
    model = built(agents, {"head": {"type": "policy", "distribution": distribution}}, backend)
    twinrl.set_weights(model, {name: 0 * x for name, x in twinrl.get_weights(model).items()})
    policy = twinrl.distribution(model, model(both(agents)))
    small, large = policy.ops.to_numpy(policy.log_prob(np.float32([[1, 2.5, -2], [1, 1, 1]])))
    assert 3 * small == pytest.approx(large, rel=1e-5)
    if distribution == "gaussian":
        assert_allclose(
            policy.ops.to_numpy(policy.entropy()), np.array([1, 3]) * math.log(math.tau * math.e) / 2, 1e-6
        )


def test_a_critic_does_not_read_padding():
    agents = agents_with(spaces.Box(-1, 1, (1,)), VECTOR)
    critic = built(agents, {"head": "critic"})
    first, second = (critic(both(agents), action=np.float32([[0.5, x]] * 2))["action_values"] for x in (0, 1))
    assert first[0] == second[0]
    assert first[1] != second[1]


def test_padding_counts_in_no_statistic(backend):
    agents = agents_with(VECTOR, VECTOR, observations=(spaces.Box(0, 9, (1,)), spaces.Box(0, 9, (2,))))
    model = built(agents, {"preprocessors": ["normalize"]}, backend)
    rows = np.float32([[1, 0], [3, 0], [5, 4], [5, 8]])
    twinrl.update_statistics(model, {"observation": rows, "agent": np.array([0, 0, 1, 1])})
    weights = twinrl.get_weights(model)
    assert_allclose(weights["preprocessors.0.observation.mean"], [[2, 0], [5, 6]])
    assert_allclose(weights["preprocessors.0.observation.variance"], [[1, 0], [0, 4]])


def test_a_policy_answers_each_agent_in_its_own_space_with_its_own_memory(tmp_path):
    agents = agents_with(spaces.Box(-1, 1, (1,)), VECTOR, observations=(spaces.Box(-1, 1, (1,)), VECTOR))
    twinrl.save(built(agents, {"memory": {"type": "lstm", "size": 4, "prev_actions": 1}}), tmp_path / "model")
    model = pickle.loads(pickle.dumps(twinrl.load(tmp_path / "model", backend="numpy")))
    own = {"a": np.float32([0.5]), "b": np.float32([0.1, 0.9])}
    alone, together = twinrl.Policy(model), twinrl.Policy(model)
    expected = [alone.act(own["a"], True, agent="a") for _ in range(3)]
    found = [together.act_many(own, True) for _ in range(3)]
    assert [each["b"].shape for each in found] == [(2,)] * 3
    assert_allclose([each["a"] for each in found], expected, atol=1e-7)
    assert expected[0] != expected[1]
    together.reset("a")
    assert_allclose(together.act(own["a"], True, agent="a"), expected[0], atol=1e-7)


def test_an_unknown_or_missing_agent_is_refused_with_the_names():
    policy = twinrl.Policy(built(agents_with(VECTOR, VECTOR)))
    with pytest.raises(InputError, match=r"none called 'c'. The agents are: a, b"):
        policy.act(np.zeros(2), agent="c")
    with pytest.raises(InputError, match="agent is needed: this model acts for a, b"):
        policy.act(np.zeros(2))
    with pytest.raises(InputError, match="this model has only one agent"):
        twinrl.Policy(twinrl.build({}, VECTOR, VECTOR, "numpy")).act(np.zeros(2), agent="a")


@pytest.mark.slow
def test_a_model_with_padding_has_parity():
    def mixed(size):
        return spaces.Dict(move=spaces.Box(-1, 1, (size,)), say=spaces.Discrete(size + 1))

    agents = agents_with(mixed(1), mixed(3), observations=(spaces.Box(-1, 1, (1,)), VECTOR))
    spec = {"preprocessors": ["normalize"], "memory": {"type": "gru", "size": 4, "prev_actions": 1}}
    assert twinrl.check_parity(built(agents, spec, "torch"), built(agents, spec, "tf")).ok
