"""Each algorithm learns tiny tasks, and the saved model then needs nothing else to act."""

import numpy as np
import pytest

import twinrl
from tests.training import toy_envs
from twinrl.envs import evaluate
from twinrl.training.runs import read_metrics

PPO = {"type": "ppo", "rollout_steps": 24, "batch_size": 96, "epochs": 4, "learning_rate": 0.01}
DQN = {"type": "dqn", "learning_starts": 100, "batch_size": 32, "learning_rate": 0.01, "epsilon": 0.5}
DQN |= {"target_update_every": 40}
SAC = {"type": "sac", "learning_starts": 100, "batch_size": 32, "learning_rate": 0.01, "temperature": 0.1}
SAC |= {"critic": {"hidden": [32]}, "train_every": 2}
SMALL = {"encoder": {"type": "mlp", "hidden": [16]}}
NORMALIZED = SMALL | {"preprocessors": ["normalize"]}
RAINBOW = {"hidden": [16], "dueling": True, "noisy": True, "num_atoms": 11, "v_min": -1, "v_max": 3}
CANDIDATES = {"type": "parametric_q", "candidates_key": "offers"}
# The encoder has no layers, so only the routes can give the two tasks their opposite actions.
ROUTED = {"encoder": {"type": "mlp", "hidden": []}, "head": {"type": "routed", "tag": {}, "routes": [{}, {}]}}


def memory(kind):
    return SMALL | {"memory": {"type": kind, "size": 16}}


def run(env, algorithm, model, steps, **arguments):
    config = {"env": env, "algorithm": algorithm, "model": model, "steps": steps, "evaluation": None}
    return twinrl.train(config | {"log_every": 100}, arguments.pop("backend", "torch"), **arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "algorithm", "model", "steps"),
    [
        pytest.param(toy_envs.Toy, PPO, ROUTED, 1000, id="ppo-routed"),
        pytest.param(toy_envs.Masked, PPO, SMALL, 1000, id="ppo-masked"),
        pytest.param(
            toy_envs.Aim,
            PPO,
            NORMALIZED | {"head": {"distribution": "squashed_gaussian"}},
            6000,
            id="ppo-box",
        ),
        pytest.param(toy_envs.Recall, PPO, memory("lstm"), 3000, id="ppo-lstm"),
        pytest.param(toy_envs.Recall, PPO | {"learning_rate": 0.003}, memory("gtrxl"), 5000, id="ppo-gtrxl"),
        pytest.param(toy_envs.Masked, DQN, SMALL, 400, id="dqn-masked"),
        pytest.param(toy_envs.Toy, DQN | {"prioritized": True}, SMALL | {"head": RAINBOW}, 400, id="rainbow"),
        pytest.param(toy_envs.Recall, DQN | {"burn_in": 2}, memory("gru"), 600, id="dqn-gru"),
        pytest.param(toy_envs.Shop, DQN, SMALL | {"head": CANDIDATES}, 600, id="dqn-parametric"),
        pytest.param(toy_envs.Aim, SAC, NORMALIZED, 900, id="sac"),
    ],
)
def test_a_tiny_task_is_learned(env, algorithm, model, steps, tmp_path):
    run(env, algorithm, model, steps, out=tmp_path)
    assert min(evaluate(twinrl.load(tmp_path, "numpy"), env, episodes=12).returns) > 0.75


@pytest.mark.slow
def test_tensorflow_learns_too():
    model = run(toy_envs.Toy, PPO, SMALL, 1000, backend="tf")
    assert [twinrl.Policy(model).act(cue, deterministic=True) for cue in (0, 1)] == [0, 1]


@pytest.mark.parametrize(
    ("algorithm", "output", "steps"),
    [(PPO | {"normalize_rewards": False}, "value", 3000), (DQN, "q_values", 1000)],
)
def test_values_bootstrap_through_a_time_limit(algorithm, output, steps):
    model = run(toy_envs.Endless, algorithm | {"gamma": 0.5}, SMALL, steps)
    assert twinrl.predict(model, np.array([0]))[output] == pytest.approx(2, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_curiosity_learns_the_dynamics_and_is_logged_apart_from_the_reward(algorithm, tmp_path):
    curiosity = {"encoder": {"type": "mlp", "hidden": []}, "hidden": [32], "learning_rate": 0.02, "eta": 1}
    run(toy_envs.Corridor, algorithm | {"curiosity": curiosity}, SMALL, 1200, out=tmp_path)
    metrics = {name: values for name, (_, values) in read_metrics(tmp_path).items()}
    assert not metrics["reward"].any() and not metrics["return"].any()
    assert metrics["curiosity_bonus"][0] > 0.3 > 0.05 > metrics["curiosity_bonus"][-1]
    assert metrics["curiosity_inverse_loss"][-1] < 0.1
    assert metrics["loss"][0] > 0.01, "only the bonus can make a value differ from 0"


def test_the_normaliser_has_seen_every_observation_once():
    weights = twinrl.get_weights(run(toy_envs.Aim, PPO, NORMALIZED, 960))
    assert weights["preprocessors.0.count"] == 960
    assert weights["preprocessors.0.mean"] == pytest.approx(1050, abs=6)
    assert weights["preprocessors.0.variance"] == pytest.approx(2500, rel=0.02)
