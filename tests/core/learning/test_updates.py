"""Whole updates: against Stable-Baselines3's own `train`, and against values worked by hand."""

import math

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose
from stable_baselines3.common.logger import Logger

import twinrl
from twinrl import backends
from twinrl.core.execution.workers import Workers
from twinrl.core.learning.curiosity import CuriosityUpdate
from twinrl.core.learning.descent import Descent
from twinrl.core.learning.network import Network
from twinrl.core.learning.optimizers import Optimizer
from twinrl.core.learning.ppo import PpoUpdate
from twinrl.core.learning.q_learning import QUpdate
from twinrl.core.learning.sac import TWINS, SacUpdate
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.training.building import make_learner, vector_space

BARE = {"type": "mlp", "hidden": []}
RATE, STEPS = 0.01, 3


def network(name, framework, models, optimizer=None, limit=None):
    """`models` gives each part's spec, spaces and weights."""
    runtimes = {}
    for part, (spec, observations, actions, weights) in models.items():
        model = twinrl.build(spec, observations, actions, framework)
        twinrl.set_weights(model, weights)
        runtimes[part] = backends.runtime(model)
    return Network(name, runtimes, optimizer or Optimizer(), limit)


def dense(**layers):
    """Canonical weights from torch layers, which may be joined side by side."""
    weights = {}
    for name, layer in layers.items():
        parts = layer if isinstance(layer, tuple) else (layer,)
        weights[f"{name}.kernel"] = np.concatenate([part.weight.detach().numpy().T for part in parts], 1)
        weights[f"{name}.bias"] = np.concatenate([part.bias.detach().numpy() for part in parts])
    return weights


def repeated(batch, count=STEPS, optimizer=None):
    batches = {name: np.stack([np.asarray(x)] * count) for name, x in batch.items()}
    return batches | {"coefficients": (optimizer or Optimizer()).coefficients(RATE, 0, count)}


def assert_weights(learner, net, expected, vector=None):
    state = learner.read()
    found = net.weights(NUMPY_OPS, state | {net.name: state[vector or net.name]})
    for part, weights in expected.items():
        for name, weight in weights.items():
            assert_allclose(found[part][name], weight, atol=2e-5, err_msg=name)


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
    net = network(
        "model",
        framework,
        {"model": (spec, theirs.observation_space, theirs.action_space, weights())},
        limit=0.5,
    )
    theirs.learn(32)
    rollout, learner = theirs.rollout_buffer, make_learner([net], Workers())
    advantages = rollout.advantages.ravel()
    batch = {
        "inputs/obs": rollout.observations,
        "action/action": rollout.actions.ravel().astype(int),
        "advantage": (advantages - advantages.mean()) / advantages.std(ddof=1),
        "log_prob": rollout.log_probs.ravel(),
        "return": rollout.returns.ravel(),
        "value": rollout.values.ravel(),
        "weight": np.full(32, 1 / 32),
    }
    results = learner.run(
        PpoUpdate(learner, net, 0.5, 0.01), repeated(batch | {"clip_range": 0.01, "entropy_weight": 0.05})
    )
    assert theirs.logger.name_to_value["train/clip_fraction"] > 0
    assert results["loss"][-1] == pytest.approx(theirs.logger.name_to_value["train/loss"], rel=1e-5)
    assert_weights(learner, net, {"model": weights()})


def fixed_batch(theirs):
    """Fill the replay, and make it give one batch from then on."""
    theirs.learn(60)
    theirs.set_logger(Logger(None, []))
    drawn = theirs.replay_buffer.sample(48)
    theirs.replay_buffer.sample = lambda *_, **__: drawn
    batch = {"inputs/obs": drawn.observations, "next/obs": drawn.next_observations, "action": drawn.actions}
    batch |= {"reward": drawn.rewards[:, 0], "discount": 0.99 * (1 - drawn.dones[:, 0])}
    return {name: tensor.numpy() for name, tensor in batch.items()}


def test_dqn_equals_stable_baselines(framework):
    layers = {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-5}}
    theirs = sb3.DQN("MlpPolicy", "CartPole-v1", RATE, 100, max_grad_norm=0.1, policy_kwargs=layers, seed=0)

    def weights():
        return dense(**{"encoder.layers.0": theirs.q_net.q_net[0], "head.q.output": theirs.q_net.q_net[2]})

    spec = {"encoder": {"type": "mlp", "hidden": [8], "activation": "relu"}, "head": "q"}
    net = network(
        "model",
        framework,
        {"model": (spec, theirs.observation_space, theirs.action_space, weights())},
        limit=0.1,
    )
    learner, batch = make_learner([net], Workers()), fixed_batch(theirs)
    learner.write({"model.target": learner.read()["model"]})
    theirs.train(STEPS)
    results = learner.run(
        QUpdate(learner, net, double=False), repeated(batch | {"action": batch["action"][:, 0]})
    )
    assert results["loss"].mean() == pytest.approx(theirs.logger.name_to_value["train/loss"], rel=1e-5)
    assert_weights(learner, net, {"model": weights()})


def test_sac_equals_stable_baselines(framework):
    theirs = sb3.SAC("MlpPolicy", "Pendulum-v1", RATE, 100, tau=0.1, policy_kwargs={"net_arch": [8]}, seed=0)
    actor, adam, sensed = theirs.actor, Optimizer(epsilon=1e-8), theirs.observation_space

    def policy_weights():
        return dense(
            **{"encoder.layers.0": actor.latent_pi[0], "head.policy.output": (actor.mu, actor.log_std)}
        )

    def critic_weights(critic):
        twins = zip(TWINS, critic.q_networks, strict=True)
        return {
            f"{twin}.head": dense(**{"head.q.hidden.0": q[0], "head.q.output": q[2]}) for twin, q in twins
        }

    head = {"type": "policy", "distribution": "squashed_gaussian"}
    spec = {"encoder": {"type": "mlp", "hidden": [8], "activation": "relu"}, "head": head}
    policy = network(
        "model", framework, {"model": (spec, sensed, theirs.action_space, policy_weights())}, adam
    )
    q, one = {"encoder": BARE, "head": {"type": "q", "hidden": [8]}}, spaces.Discrete(1)
    parts = {
        name: (q, vector_space(4), one, weights) for name, weights in critic_weights(theirs.critic).items()
    }
    parts |= {f"{twin}.encoder": ({"encoder": BARE, "head": None}, sensed, one, {}) for twin in TWINS}
    critics, temperature = network("critics", framework, parts, adam), Descent("log_temperature", adam)
    learner, batch = make_learner([policy, critics], Workers()), fixed_batch(theirs)
    learner.write({"critics.target": learner.read()["critics"], **temperature.initial_state(np.zeros(1))})

    torch.manual_seed(1)
    noise = np.array([[torch.randn(48, 1).numpy() for _ in range(2)] for _ in range(STEPS)])
    torch.manual_seed(1)
    theirs.train(STEPS)
    batches = repeated(batch | {"action": 2 * batch["action"]}, optimizer=adam)
    update = SacUpdate(learner, policy, critics, temperature, -1.0, 0.1)
    results = learner.run(update, batches | {"noise": noise[:, 0], "next_noise": noise[:, 1]})
    for name in ("critic_loss", "actor_loss"):
        assert results[name].mean() == pytest.approx(theirs.logger.name_to_value[f"train/{name}"], rel=1e-3)
    assert_allclose(learner.read()["log_temperature"], theirs.log_ent_coef.detach(), atol=1e-5)
    assert_weights(learner, policy, {"model": policy_weights()})
    assert_weights(learner, critics, critic_weights(theirs.critic))
    assert_weights(learner, critics, critic_weights(theirs.critic_target), "critics.target")


def table(framework, online, lagging, head=None):
    """A learner whose Q-values, or atom logits, are the same in every state."""

    def weights(values):
        return {
            "head.q.output.kernel": np.zeros((1, np.size(values))),
            "head.q.output.bias": np.ravel(values),
        }

    spec = {"encoder": BARE, "head": {"type": "q", **(head or {})}}
    net = network("model", framework, {"model": (spec, vector_space(1), spaces.Discrete(3), weights(online))})
    learner = make_learner([net], Workers())
    learner.write(
        {"model.target": net.learned.pack({f"model/{k}": x for k, x in weights(lagging).items()}, "float32")}
    )
    return learner, net


def q_step(learner, update, masks, discount, **more):
    rows = np.zeros((len(masks), 1))
    batch = {"inputs/obs": rows, "next/obs": rows, "next/action_mask": np.array(masks, bool)}
    batch |= {"action": np.zeros(len(masks), int), "reward": np.ones(len(masks)), "discount": discount}
    return {name: x[0] for name, x in learner.run(update, repeated(batch | more, 1)).items()}


def test_q_targets_by_hand(framework):
    learner, net = table(framework, online=[0.0, 9.0, -1.0], lagging=[2.0, 10.0, 4.0])
    masks, discounts = [[1, 0, 1], [1, 0, 1], [1, 1, 1], [0, 0, 0], [0, 0, 0]], [0.9, 0.9**3, 0.0, 0.0, 0.9]
    start = learner.read()

    def targets(update, **more):
        learner.write(start)
        return -q_step(learner, update, masks, discounts, **more)["error"]

    assert_allclose(targets(QUpdate(learner, net, double=False)), [4.6, 3.916, 1, 1, 1], rtol=1e-6)
    assert_allclose(targets(QUpdate(learner, net, double=True)), [2.8, 2.458, 1, 1, 1], rtol=1e-6)
    sarsa = targets(QUpdate(learner, net), next_action=[0, 2, 1, 0, 0])
    assert_allclose(sarsa, [2.8, 3.916, 1, 1, 1], rtol=1e-6)


def test_weights_the_penalty_and_the_target_rate_by_hand(framework):
    learner, net = table(framework, online=[0.0, 0.0, 0.0], lagging=[4.0, 0.0, 0.0])
    update = QUpdate(learner, net, loss="mse", conservative_weight=2.0)
    results = q_step(learner, update, [[1, 1, 1]] * 2, [0.5, 0.0], weight=[0.25, 0.75], target_rate=0.25)
    assert results["loss"] == pytest.approx(0.25 * 9 + 0.75 * 1 + 2 * math.log(3))
    assert learner.read()["model.target"][0] == pytest.approx(0.75 * 4 + 0.25 * RATE, abs=1e-6)


def test_the_categorical_loss_by_hand(framework):
    # The best next action has all its mass on the atom 1, which 1 + 0.5 * 1 splits between 1 and 2.
    lagging = [[50.0, 0, 0], [0, 50.0, 0], [0, 0, 50.0]]
    online = np.log([[0.5, 0.3, 0.2], [1, 1, 1], [1, 1, 1]])
    learner, net = table(framework, online, lagging, {"num_atoms": 3, "v_min": 0, "v_max": 2})
    results = q_step(learner, QUpdate(learner, net, double=False), [[1, 1, 0]], [0.5])
    assert results["loss"] == pytest.approx(-0.5 * math.log(0.3) - 0.5 * math.log(0.2))


def test_the_curiosity_loss_by_hand(framework):
    two, linear = (
        spaces.Discrete(2),
        {"type": "stack", "layers": [{"type": "dense", "units": 1, "bias": False}]},
    )
    inverse = {
        "head.policy.output.kernel": [[0, 0], [0, math.log(3) / 10]],
        "head.policy.output.bias": [0, 0],
    }
    parts = {
        "features": (
            {"encoder": linear, "head": None},
            vector_space(1),
            two,
            {"encoder.layers.0.kernel": [[2]]},
        ),
        "forward": (
            {"encoder": linear, "head": None},
            vector_space(3),
            two,
            {"encoder.layers.0.kernel": [[1], [0], [5]]},
        ),
        "inverse": ({"encoder": BARE, "head": "policy"}, vector_space(2), two, inverse),
    }
    net = network("curiosity", framework, parts)
    learner = make_learner([net], Workers())
    batch = {"inputs/obs": [[1.0]], "next/obs": [[5.0]], "action/action": [1]}
    results = learner.run(CuriosityUpdate(learner, net, beta=0.2), repeated(batch, 1))
    # The features go from 2 to 10 and are predicted as 7; the action taken gets the probability 3/4.
    assert results["loss"][0] == pytest.approx(0.8 * -math.log(0.75) + 0.2 * 4.5)


@pytest.mark.parametrize(
    ("distribution", "actions", "taken"),
    [("categorical", spaces.Discrete(2), 0), ("gaussian", vector_space(1), [0.0])],
)
def test_a_sampled_entropy_has_the_exact_one_as_its_mean_and_gradient(distribution, actions, taken):
    model = twinrl.build(
        {"encoder": BARE, "head": {"distribution": distribution}}, vector_space(1), actions, "torch"
    )
    twinrl.set_weights(
        model,
        {"head.policy.output.bias": [1.0, 0.0][: model.plan.actions.width]},
        only="head.policy.output.bias",
    )
    rows, sgd = 20_000, Optimizer(type="sgd")
    zeros = np.zeros(rows)
    batch = {"inputs/obs": zeros[:, None], "action/action": [taken] * rows, "weight": zeros + 1 / rows}
    batch |= {
        "log_prob": zeros,
        "advantage": zeros,
        "return": zeros,
        "clip_range": 0.2,
        "entropy_weight": 1.0,
    }

    def step(**noise):
        net = Network("model", {"model": backends.runtime(model)}, sgd, None)
        learner = make_learner([net], Workers())
        before = learner.read()["model"]
        results = learner.run(PpoUpdate(learner, net, 0.0), repeated(batch | noise, 1, sgd), ["model"])
        return [*results["loss"], *(results["model"] - before) / RATE]

    exact = step()
    assert np.abs(exact[1:]).max() > 0.1
    assert_allclose(
        step(entropy_noise=model.plan.draw_action_noise(np.random.default_rng(0), (rows,))), exact, atol=0.02
    )
