"""Whole updates: against Stable-Baselines3's own `train`, and against values worked by hand."""

import functools
import math

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose
from stable_baselines3.common.logger import Logger

import twinrl
from twinrl.algorithms.cql import Cql
from twinrl.algorithms.dqn import Dqn
from twinrl.algorithms.ppo import Ppo
from twinrl.algorithms.sac import Sac
from twinrl.backends import runtime
from twinrl.core.errors import UnsupportedError
from twinrl.core.execution.workers import Workers
from twinrl.core.graph.action_distribution import ActionDistribution
from twinrl.core.learning.batches import ReplayBatch, RolloutBatch
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.training.additions import curiosity
from twinrl.training.additions.addition import Transitions
from twinrl.training.config.reading import TrainingConfig
from twinrl.training.networks import plan_networks
from twinrl.training.state import TrainState

BARE = {"type": "mlp", "hidden": []}
RATE, STEPS = 0.01, 3


def vector_space(width):
    return spaces.Box(-np.inf, np.inf, (width,))


def train_state(algorithm, framework, spec, observations, actions, weights=None):
    model = twinrl.build(spec, observations, actions, framework)
    twinrl.set_weights(model, twinrl.get_weights(model) | (weights or {}))
    added = curiosity.plan_curiosity(algorithm.curiosity, model.plan) if algorithm.curiosity else None
    return TrainState(algorithm, model, TrainingConfig(), Workers(), added)


def write(state, name, weights, vector=None):
    """Give a network's vector these weights, by part and by name."""
    flat = {f"{part}/{key}": np.asarray(x) for part, own in weights.items() for key, x in own.items()}
    state.engine.write({vector or name: state.networks[name].learned.pack(flat, "float32")})


def run(state, update, batch, count=STEPS):
    """Apply `update` to one minibatch several times, and return the metrics."""

    def repeated(x):
        if isinstance(x, dict):
            return {name: repeated(part) for name, part in x.items()}
        return None if x is None else np.stack([np.asarray(x)] * count)

    batches = batch._make(map(repeated, batch))
    return (
        state.updater(update).run(batches, np.random.default_rng(0), lambda schedule: schedule.start).metrics
    )


def dense(**layers):
    """Canonical weights from torch layers, which may be joined side by side."""
    weights = {}
    for name, layer in layers.items():
        parts = layer if isinstance(layer, tuple) else (layer,)
        weights[f"{name}.kernel"] = np.concatenate([part.weight.detach().numpy().T for part in parts], 1)
        weights[f"{name}.bias"] = np.concatenate([part.bias.detach().numpy() for part in parts])
    return weights


def assert_weights(state, name, expected, vector=None):
    vectors = state.engine.read()
    found = state.networks[name].weights(NUMPY_OPS, vectors | {name: vectors[vector or name]})
    for part, weights in expected.items():
        for key, weight in weights.items():
            assert_allclose(found[part][key], weight, atol=2e-5, err_msg=key)


@pytest.mark.slow
def test_ppo_equals_stable_baselines(framework):
    settings = {"n_steps": 32, "batch_size": 32, "n_epochs": STEPS, "ent_coef": 0.05, "clip_range_vf": 0.01}
    towers = {"net_arch": {"pi": [8], "vf": [8]}}
    theirs = sb3.PPO(
        "MlpPolicy", "CartPole-v1", RATE, **settings, clip_range=0.01, policy_kwargs=towers, seed=0
    )
    policy = theirs.policy

    def weights():
        towers = policy.mlp_extractor
        layers = {
            "encoder.layers.0": towers.policy_net[0],
            "value_tower.encoder.layers.0": towers.value_net[0],
        }
        return dense(
            **layers, **{"head.policy.output": policy.action_net, "head.value.output": policy.value_net}
        )

    spec = {"encoder": {"type": "mlp", "hidden": [8]}, "value_tower": "separate"}
    ppo = Ppo(learning_rate=RATE, clip_range=0.01, value_clip=0.01, entropy_weight=0.05)
    state = train_state(ppo, framework, spec, theirs.observation_space, theirs.action_space, weights())
    theirs.learn(32)
    rollout = theirs.rollout_buffer
    advantages = rollout.advantages.ravel()
    batch = RolloutBatch(
        obs={"obs": rollout.observations},
        action={"action": rollout.actions.ravel().astype(int)},
        log_prob=rollout.log_probs.ravel(),
        value=rollout.values.ravel(),
        advantage=(advantages - advantages.mean()) / advantages.std(ddof=1),
        returns=rollout.returns.ravel(),
        weight=np.full(32, 1 / 32),
    )
    results = run(state, ppo.update, batch)
    assert theirs.logger.name_to_value["train/clip_fraction"] > 0
    assert results["loss"][-1] == pytest.approx(theirs.logger.name_to_value["train/loss"], rel=1e-5)
    assert_weights(state, "model", {"model": weights()})


def fixed_batch(theirs):
    """Fill the replay, and make it give one batch from then on."""
    theirs.learn(60)
    theirs.set_logger(Logger(None, []))
    drawn = theirs.replay_buffer.sample(48)
    theirs.replay_buffer.sample = lambda *_, **__: drawn
    actions = drawn.actions.numpy()
    if isinstance(theirs.action_space, spaces.Box):
        actions = theirs.policy.unscale_action(actions)
    return ReplayBatch(
        obs={"obs": drawn.observations.numpy()},
        action={"action": actions.reshape(48, *theirs.action_space.shape)},
        reward=drawn.rewards[:, 0].numpy(),
        discount=0.99 * (1 - drawn.dones[:, 0].numpy()),
        next_obs={"obs": drawn.next_observations.numpy()},
    )


def test_dqn_equals_stable_baselines(framework):
    layers = {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-5}}
    theirs = sb3.DQN("MlpPolicy", "CartPole-v1", RATE, 100, max_grad_norm=0.1, policy_kwargs=layers, seed=0)

    def weights():
        return dense(**{"encoder.layers.0": theirs.q_net.q_net[0], "head.q.output": theirs.q_net.q_net[2]})

    spec = {"encoder": {"type": "mlp", "hidden": [8], "activation": "relu"}, "head": "q"}
    dqn = Dqn(learning_rate=RATE, max_grad_norm=0.1, double=False)
    state = train_state(dqn, framework, spec, theirs.observation_space, theirs.action_space, weights())
    batch = fixed_batch(theirs)
    theirs.train(STEPS)
    results = run(state, dqn.update, batch)
    assert results["loss"].mean() == pytest.approx(theirs.logger.name_to_value["train/loss"], rel=1e-5)
    assert_weights(state, "model", {"model": weights()})


@pytest.mark.slow
def test_sac_equals_stable_baselines(framework, monkeypatch):
    theirs = sb3.SAC("MlpPolicy", "Pendulum-v1", RATE, 100, tau=0.1, policy_kwargs={"net_arch": [8]}, seed=0)
    actor = theirs.actor

    def policy_weights():
        return dense(
            **{"encoder.layers.0": actor.latent_pi[0], "head.policy.output": (actor.mu, actor.log_std)}
        )

    def critic_weights(critic):
        twins = zip("01", critic.q_networks, strict=True)
        layers = {
            twin: dense(**{"head.critic.hidden.0": q[0], "head.critic.output": q[2]}) for twin, q in twins
        }
        return {twin: {name: x[None] for name, x in own.items()} for twin, own in layers.items()}

    head = {"type": "policy", "distribution": "squashed_gaussian"}
    spec = {"encoder": {"type": "mlp", "hidden": [8], "activation": "relu"}, "head": head}
    sac = Sac(learning_rate=RATE, optimizer={"epsilon": 1e-8}, target_update_rate=0.1, critic={"hidden": [8]})
    state = train_state(sac, framework, spec, theirs.observation_space, theirs.action_space, policy_weights())
    write(state, "critic", critic_weights(theirs.critic))
    state.copy_to_targets()
    batch = fixed_batch(theirs)

    # They get our noise: for each update, that of the action and then that of the next action.
    noise = state.plan.draw_action_noise(np.random.default_rng(0), (2, STEPS, 48))
    draws = iter(torch.tensor(noise.swapaxes(0, 1).reshape(-1, 48, 1)))
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda *_, **__: next(draws))
    theirs.train(STEPS)
    results = run(state, sac.update, batch)
    for name in ("critic_loss", "actor_loss"):
        assert results[name].mean() == pytest.approx(theirs.logger.name_to_value[f"train/{name}"], rel=1e-3)
    assert_allclose(state.engine.read()["log_temperature"], theirs.log_ent_coef.detach(), atol=1e-5)
    assert_weights(state, "model", {"model": policy_weights()})
    assert_weights(state, "critic", critic_weights(theirs.critic))
    assert_weights(state, "critic", critic_weights(theirs.critic_target), "critic.target")


def q_step(algorithm, framework, online, target, masks, discount, head=None, **more):
    """One update of a model whose Q-values, or atom logits, are the same in every state. Each reward is 1."""

    def weights(values):
        return {
            "head.q.output.kernel": np.zeros((1, np.size(values))),
            "head.q.output.bias": np.ravel(values),
        }

    spec = {"encoder": BARE, "head": {"type": "q", **(head or {})}}
    state = train_state(algorithm, framework, spec, vector_space(1), spaces.Discrete(3), weights(online))
    write(state, "model", {"model": weights(target)}, "model.target")
    obs, count = {"obs": np.zeros((len(masks), 1))}, len(masks)
    next_obs = obs | {"action_mask": np.array(masks, bool)}
    batch = ReplayBatch(obs, {"action": np.zeros(count, int)}, np.ones(count), discount, next_obs, **more)
    return {name: x[0] for name, x in run(state, algorithm.update, batch, 1).items()}, state


MASKS = [[1, 0, 1], [1, 0, 1], [1, 1, 1], [0, 0, 0], [0, 0, 0]]
Q_TABLE = ([0.0, 9.0, -1.0], [2.0, 10.0, 4.0], MASKS, [0.9, 0.9**3, 0.0, 0.0, 0.9])


@pytest.mark.parametrize(
    ("double", "targets"), [(False, [4.6, 3.916, 1, 1, 1]), (True, [2.8, 2.458, 1, 1, 1])]
)
def test_q_targets_by_hand(framework, double, targets):
    assert_allclose(-q_step(Dqn(double=double), framework, *Q_TABLE)[0]["priority"], targets, rtol=1e-6)
    assert q_step(Cql(double=double), framework, *Q_TABLE)[0]["loss"] == pytest.approx(
        np.mean(np.square(targets))
    )


def test_sarsa_targets_by_hand(framework):
    results, _ = q_step(Cql(target="sarsa"), framework, *Q_TABLE, next_action={"action": [0, 2, 1, 0, 0]})
    assert results["loss"] == pytest.approx(np.mean(np.square([2.8, 3.916, 1, 1, 1])))


def test_weights_the_penalty_and_the_target_rate_by_hand(framework):
    cql = Cql(learning_rate=RATE, conservative_weight=2.0, target_update_rate=0.25)
    results, state = q_step(
        cql, framework, [0.0] * 3, [4.0, 0, 0], [[1, 1, 1]] * 2, [0.5, 0.0], weight=[0.25, 0.75]
    )
    assert results["loss"] == pytest.approx(0.25 * 9 + 0.75 * 1 + 2 * math.log(3))
    assert state.engine.read()["model.target"][0] == pytest.approx(0.75 * 4 + 0.25 * RATE, abs=1e-6)


def test_the_categorical_loss_by_hand(framework):
    # The best next action has all its mass on the atom 1, which 1 + 0.5 * 1 splits between 1 and 2.
    target = [[50.0, 0, 0], [0, 50.0, 0], [0, 0, 50.0]]
    online = np.log([[0.5, 0.3, 0.2], [1, 1, 1], [1, 1, 1]])
    atoms = {"num_atoms": 3, "v_min": 0, "v_max": 2}
    results, _ = q_step(Dqn(double=False), framework, online, target, [[1, 1, 0]], [0.5], atoms)
    assert results["loss"] == pytest.approx(-0.5 * math.log(0.3) - 0.5 * math.log(0.2))


def test_the_curiosity_loss_by_hand(framework):
    linear = {"type": "stack", "layers": [{"type": "dense", "units": 1, "bias": False}]}
    ppo = Ppo(curiosity={"encoder": linear, "hidden": [], "beta": 0.2})
    state = train_state(ppo, framework, {}, vector_space(1), spaces.Discrete(2))
    weights = {
        "features": {"encoder.layers.0.kernel": [[2]]},
        "forward": {"encoder.layers.0.kernel": [[1], [0], [5]], "encoder.layers.0.bias": [0]},
        "inverse": {
            "head.policy.output.kernel": [[0, 0], [0, math.log(3) / 10]],
            "head.policy.output.bias": [0, 0],
        },
    }
    write(state, "curiosity", weights)
    batch = Transitions({"obs": [[1.0]]}, {"action": [1]}, {"obs": [[5.0]]})
    results = run(state, functools.partial(curiosity.update, ppo.curiosity), batch, 1)
    # The features go from 2 to 10 and are predicted as 7; the action taken gets the probability 3/4.
    assert results["curiosity_loss"][0] == pytest.approx(0.8 * -math.log(0.75) + 0.2 * 4.5)


@pytest.mark.parametrize(
    ("distribution", "actions", "taken"),
    [("categorical", spaces.Discrete(2), 0), ("gaussian", vector_space(1), [0.0])],
)
def test_a_sampled_entropy_has_the_exact_one_as_its_mean_and_gradient(
    distribution, actions, taken, monkeypatch
):
    spec = {"encoder": BARE, "head": {"distribution": distribution}}
    bias = {"head.policy.output.bias": [1.0, 0.0][: spaces.flatdim(actions)]}
    ppo = Ppo(optimizer="sgd", learning_rate=1, max_grad_norm=None, entropy_weight=1, value_weight=0)
    zeros = np.zeros(20_000)
    batch = RolloutBatch({"obs": zeros[:, None]}, {"action": [taken] * len(zeros)}, *[zeros] * 4, weight=None)

    def step():
        state = train_state(ppo, "torch", spec, vector_space(1), actions, bias)
        before = state.engine.read()["model"]
        return [*run(state, ppo.update, batch, 1)["loss"], *state.engine.read()["model"] - before]

    def no_closed_form(self):
        raise UnsupportedError

    exact = step()
    monkeypatch.setattr(ActionDistribution, "entropy", no_closed_form)
    sampled = step()
    assert np.abs(exact[1:]).max() > 0.1
    assert sampled != exact
    assert_allclose(sampled, exact, atol=0.02)


def test_sacs_critic_with_no_hidden_layer_normalises_the_features_and_the_scaled_action(
    backend, own_registries
):
    observations, actions = vector_space(1), spaces.Box(0, 10, (1,))
    policy = twinrl.build({"head": "policy"}, observations, actions, "numpy")
    sac = Sac(critic={"encoder": BARE, "hidden": [], "layer_norm": True})
    spec = plan_networks(sac, runtime(policy).plan)["critic"].plans["0"].spec
    critic = twinrl.build(spec, observations, actions, backend)
    output = {
        "head.critic.output.kernel": np.array([[[2.0], [5.0]]]),
        "head.critic.output.bias": np.ones((1, 1)),
    }
    twinrl.set_weights(critic, twinrl.get_weights(critic) | output)
    # The action 5 is 0 once scaled. The norm makes (-1, 1) of the input (-3, 0), and (1, -1) of (3, 0).
    outputs = twinrl.predict(critic, np.float32([[-3], [3]]), action=np.float32([[5], [5]]))
    assert_allclose(outputs["action_values"], [[4], [-2]], rtol=1e-4)
