"""TD3 against Stable-Baselines3's own `train`; discrete SAC, cloning and IQL against values worked by hand."""

import math

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose

from tests.algorithms.test_ppo_dqn_sac import (
    BARE,
    RATE,
    assert_weights,
    dense,
    fixed_batch,
    run,
    train_state,
    vector_space,
    write,
)
from tests.training.cases import SMALL
from tests.training.toy_envs import Masked
from twinrl.algorithms.bc import Bc
from twinrl.algorithms.iql import Iql
from twinrl.algorithms.sac import Sac
from twinrl.algorithms.td3 import Td3
from twinrl.core.learning.batches import ReplayBatch
from twinrl.testing import assert_algorithm

QUICK = {"batch_size": 8, "critic": {"hidden": [8]}}


@pytest.mark.slow
def test_td3_equals_stable_baselines(framework, monkeypatch):
    steps = 4
    theirs = sb3.TD3("MlpPolicy", "Pendulum-v1", RATE, 100, tau=0.1, policy_kwargs={"net_arch": [8]}, seed=0)

    def policy_weights(actor):
        return {"model": dense(**{"encoder.layers.0": actor.mu[0], "head.policy.output": actor.mu[2]})}

    def critic_weights(critic):
        twins = [
            dense(**{"head.critic.hidden.0": q[0], "head.critic.output": q[2]}) for q in critic.q_networks
        ]
        return {"model": {name: np.stack([twin[name] for twin in twins]) for name in twins[0]}}

    td3 = Td3(learning_rate=RATE, optimizer={"epsilon": 1e-8}, target_update_rate=0.1, critic={"hidden": [8]})
    spec = {"encoder": {"type": "mlp", "hidden": [8], "activation": "relu"}, "head": td3.default_head()}
    spaces_ = theirs.observation_space, theirs.action_space
    state = train_state(td3, framework, spec, *spaces_, policy_weights(theirs.actor)["model"])
    write(state, "critic", critic_weights(theirs.critic))
    state.copy_to_targets()
    batch = fixed_batch(theirs)

    rng = np.random.default_rng(0)  # They get our noise.

    def our_noise(self, mean, std):
        return std * torch.tensor(rng.standard_normal(self.shape, np.float32))

    monkeypatch.setattr(torch.Tensor, "normal_", our_noise)
    theirs.train(steps)
    monkeypatch.undo()
    results = run(state, td3.update, batch, steps)
    assert len(results["actor_loss"]) == steps // 2
    for name in ("critic_loss", "actor_loss"):
        assert results[name].mean() == pytest.approx(theirs.logger.name_to_value[f"train/{name}"], rel=1e-4)
    assert_weights(state, "model", policy_weights(theirs.actor))
    assert_weights(state, "model", policy_weights(theirs.actor_target), "model.target")
    assert_weights(state, "critic", critic_weights(theirs.critic))
    assert_weights(state, "critic", critic_weights(theirs.critic_target), "critic.target")


def constant(prefix, values):
    """The weights of an output layer that gives `values` for an observation of one number."""
    return {f"{prefix}.kernel": np.zeros((1, len(values))), f"{prefix}.bias": values}


def one_step(algorithm, state, action, mask=None, discount=0.5):
    obs = {"obs": np.zeros((len(action), 1))} | (
        {} if mask is None else {"action_mask": np.array(mask, bool)}
    )
    rows = np.ones(len(action))
    batch = ReplayBatch(obs, {"action": np.array(action)}, rows, discount * rows, obs)
    return {name: x[0] for name, x in run(state, algorithm.update, batch, 1).items()}


@pytest.mark.slow
def test_discrete_sac_by_hand_with_a_mask(framework):
    sac = Sac(learning_rate=0, temperature=2.0, critic={"hidden": [], "encoder": BARE})
    policy = constant("head.policy.output", np.log([1.0, 3.0, 50.0]))
    state = train_state(
        sac, framework, {"encoder": BARE, "head": "policy"}, vector_space(1), spaces.Discrete(3), policy
    )
    write(
        state,
        "critic",
        {"0": constant("head.q.output", [4, 9, 99]), "1": constant("head.q.output", [5, 8, 99])},
    )
    state.copy_to_targets()
    results = one_step(sac, state, [1], mask=[[1, 1, 0]])

    # The mask leaves the probabilities 1/4 and 3/4, and the lower twins' values are 4 and 8.
    entropy = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75))
    soft_value = 7 + 2 * entropy
    target = 1 + 0.5 * soft_value
    assert results["critic_loss"] == pytest.approx(0.5 * ((9 - target) ** 2 + (8 - target) ** 2))
    assert results["actor_loss"] == pytest.approx(-soft_value)
    assert results["entropy_surplus"] == pytest.approx(entropy - 0.5 * math.log(2))


def test_cloning_by_hand(framework):
    policy = constant("head.policy.output", np.log([1.0, 3.0]))
    state = train_state(
        Bc(), framework, {"encoder": BARE, "head": "policy"}, vector_space(1), spaces.Discrete(2), policy
    )
    assert one_step(Bc(), state, [0, 1])["loss"] == pytest.approx(-0.5 * math.log(0.25 * 0.75))

    # Scaled to [-1, 1], the policy gives 0, and the log has 0.5 and -1.
    spec = {"encoder": BARE, "head": {"type": "policy", "distribution": "squashed_deterministic"}}
    state = train_state(
        Bc(), framework, spec, vector_space(1), spaces.Box(0, 4, (1,)), constant("head.policy.output", [0])
    )
    assert one_step(Bc(), state, [[3.0], [0.0]])["loss"] == pytest.approx((0.25 + 1) / 2)


def test_iql_by_hand(framework):
    iql = Iql(
        learning_rate=0,
        critic={"hidden": [], "encoder": BARE},
        normalize_advantages=False,
        inverse_temperature=0.5,
        max_weight=2,
    )
    policy = constant("head.policy.output", np.log([1.0, 3.0]))
    state = train_state(
        iql, framework, {"encoder": BARE, "head": "policy"}, vector_space(1), spaces.Discrete(2), policy
    )
    # The twins value the actions at (1, 6) and (2, 5), and V is 3. So the advantages are -2 and 2.
    kernels = [[[0], [1], [6]], [[0], [2], [5]]]
    write(
        state,
        "critic",
        {"model": {"head.critic.output.kernel": kernels, "head.critic.output.bias": np.zeros((2, 1))}},
    )
    write(state, "value", {"model": constant("head.value.output", [3.0])})
    state.copy_to_targets()
    results = one_step(iql, state, [0, 1])

    assert results["value_loss"] == pytest.approx((0.3 * 4 + 0.7 * 4) / 2)
    assert results["actor_loss"] == pytest.approx((-math.exp(-1) * math.log(0.25) - 2 * math.log(0.75)) / 2)
    assert_allclose(results["critic_loss"], np.square(np.array([1, 2, 6, 5]) - 2.5).sum() / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        ({"type": "td3", "action_noise": "ornstein_uhlenbeck", "prioritized": True, **QUICK}, "Pendulum-v1"),
        ({"type": "sac", **QUICK}, Masked),
        ({"type": "sac", "noise_color": "pink", **QUICK}, "Pendulum-v1"),
        ({"type": "iql", **QUICK}, "Pendulum-v1"),
        ({"type": "bc", "batch_size": 8}, "CartPole-v1"),
    ],
    ids=["td3", "discrete sac", "pink sac", "iql", "bc"],
)
def test_the_backends_agree_and_it_resumes(algorithm, env):
    assert_algorithm(algorithm, env, model={"encoder": SMALL})
