"""A run learns on the very policy that it acts with."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from twinrl.training.runs import read_metrics


def between_tanh_layers(layer):
    dense = {"type": "dense", "units": 64}
    layers = [dense, layer, "tanh", dense, layer, "tanh"]
    return {"encoder": {"type": "stack", "layers": layers}, "value_tower": "separate"}


MODELS = {
    "dropout": between_tanh_layers({"type": "dropout", "rate": 0.5}),
    "batch_norm": between_tanh_layers("batch_norm"),
    "normalize": {"preprocessors": ["normalize"], "head": {"output_init": "orthogonal"}},
    "memory": between_tanh_layers("batch_norm") | {"memory": {"type": "gru", "size": 8}},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_ppos_ratio_starts_at_one(name, framework, tmp_path):
    # With one update for each rollout, the divergence is that before the first gradient step.
    algorithm = {"type": "ppo", "num_envs": 2, "rollout_steps": 32, "batch_size": 64, "epochs": 1}
    config = {"env": "CartPole-v1", "algorithm": algorithm | {"learning_rate": 0.01}, "model": MODELS[name]}
    settings = {"dtype": "float64", "log_every": 64, "evaluation": False}
    model = twinrl.train(config | settings, framework, tmp_path, steps=256, progress=False)
    assert_allclose(read_metrics(tmp_path)["kl"][1], np.zeros(4), atol=1e-14)
    means = [x for key, x in twinrl.get_weights(model).items() if key.endswith(".mean")]
    assert all(mean.any() for mean in means)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dropout", "batch_norm"])
def test_ppo_learns_with_layers_that_have_a_training_mode(name):
    config = {"env": "CartPole-v1", "model": MODELS[name], "steps": 25_000, "evaluation": False}
    model = twinrl.train(config, "torch", progress=False)
    assert twinrl.evaluate(model, episodes=5).mean_return > 300


@pytest.mark.parametrize("algorithm", ["td3", "sac"])
def test_a_held_policy_with_batch_norm_does_not_move(algorithm, tmp_path):
    spec = {"encoder": {"type": "stack", "layers": [{"type": "dense", "units": 8}, "batch_norm", "relu"]}}
    distribution = "squashed_deterministic" if algorithm == "td3" else "squashed_gaussian"
    spec["head"] = {"type": "policy", "distribution": distribution, "output_init": "orthogonal"}
    env = gym.make("Pendulum-v1")
    first = twinrl.build(spec, env.observation_space, env.action_space, "numpy")
    twinrl.save(first, tmp_path / "first")

    options = {"type": algorithm, "learning_starts": 32, "batch_size": 16, "critic": {"hidden": [8]}}
    config = {"env": "Pendulum-v1", "algorithm": options, "init": tmp_path / "first", "evaluation": False}
    held = twinrl.train(config, "torch", steps=128, progress=False)
    for name, weight in twinrl.get_weights(first).items():
        assert_array_equal(twinrl.get_weights(held)[name], weight, err_msg=name)
