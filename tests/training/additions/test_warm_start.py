"""A run with `init` measures the saved model, acts with it at once, and lets new critics learn before it moves it."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_equal
from safetensors.numpy import load_file, save_file

import twinrl
from tests.training.cases import PPO, SMALL, assert_same_run
from twinrl.training.additions import warm_start as addition
from twinrl.training.runs import RunFolder, read_metrics
from twinrl.training.trainers import off_policy

GOLDEN = Path(__file__).parents[2] / "golden/1"
SAC = {"type": "sac", "learning_starts": 16, "batch_size": 8, "critic": {"hidden": [4]}}
SQUASHED = {"type": "policy", "distribution": "squashed_gaussian"}


def saved(folder, env="Pendulum-v1", head=SQUASHED):
    env = gym.make(env) if isinstance(env, str) else env
    model = twinrl.build(
        {"encoder": SMALL, "head": head}, env.observation_space, env.action_space, "numpy", seed=5
    )
    twinrl.save(model, folder / "start")
    return model


def config(folder, algorithm, steps, **more):
    init = {"from": folder / "start", "critic_updates": 12}
    return {
        "env": "Pendulum-v1",
        "algorithm": algorithm,
        "init": init,
        "steps": steps,
        "evaluation": False,
        **more,
    }


def policy_weights(model):
    return {name: x for name, x in twinrl.get_weights(model).items() if "value" not in name}


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "held_steps"), [(SAC, 27), (SAC | {"type": "td3"}, 27), (PPO, 64)])
def test_the_policy_is_held_while_the_critics_learn_and_then_moves(algorithm, held_steps, tmp_path):
    start = saved(tmp_path)
    run = tmp_path / "run"
    held = twinrl.train(config(tmp_path, algorithm, held_steps), "torch", run, progress=False)
    assert RunFolder.read_checkpoint(run).state["trainer"]["updates"] == 12
    assert_equal(policy_weights(held), policy_weights(start))
    if algorithm is PPO:  # The saved policy has gained a value, in a tower of its own.
        assert twinrl.get_weights(held)["value_tower.encoder.layers.0.bias"].any()

    moved = twinrl.train(resume=run, steps=256, progress=False)
    assert all((x != policy_weights(start)[name]).any() for name, x in policy_weights(moved).items())
    twinrl.train(config(tmp_path, algorithm, 256), "torch", tmp_path / "unbroken", progress=False)
    assert_same_run(tmp_path / "unbroken", run, metrics=False)


class Worsening(gym.Env):
    """The reward is the action. It notes each one."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, taken):
        self.taken = taken

    def reset(self, *, seed=None, options=None):
        self.is_evaluation = seed == 1_000_000
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.taken.append(action[0])
        # Training pulls the action down, and evaluation wants it up.
        return np.zeros(1, np.float32), action[0] * (1 if self.is_evaluation else -1), True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("warm_start", [True, False])
def test_the_saved_model_acts_first_and_stays_the_best_until_it_is_beaten(warm_start, tmp_path):
    taken = []
    start = saved(tmp_path, Worsening(taken))
    twinrl.set_weights(start, {"head.policy.output.bias": [1.0, -5.0]}, only="head.policy.output.bias")
    twinrl.save(start, tmp_path / "start")
    algorithm = SAC | {"noise_color": "white", "learning_rate": 0.02}
    settings = config(tmp_path, algorithm, 200, env=lambda: Worsening(taken), evaluation={"episodes": 1})
    settings["init"]["warm_start"] = warm_start
    twinrl.train(settings, "torch", tmp_path / "run", progress=False)

    steps, _ = read_metrics(tmp_path / "run")["eval_return"]
    assert steps.tolist() == ([0, 200] if warm_start else [200])
    assert np.allclose(taken[:16], np.tanh(1), atol=0.02) == warm_start
    best = twinrl.get_weights(twinrl.load(tmp_path / "run/best", "numpy"))["head.policy.output.bias"]
    assert (best[0] == 1) == warm_start


@pytest.mark.slow
def test_critics_see_other_actions_while_the_policy_is_held(tmp_path):
    taken = []
    start = saved(tmp_path, Worsening(taken))
    twinrl.set_weights(start, {"head.policy.output.bias": [1.0, -5.0]}, only="head.policy.output.bias")
    twinrl.save(start, tmp_path / "start")
    settings = config(tmp_path, SAC, 400, env=lambda: Worsening(taken), evaluation=False)
    settings["init"]["critic_updates"] = 1000
    twinrl.train(settings, "torch", progress=False)
    assert np.mean(~np.isclose(taken, np.tanh(1), atol=0.03)) == pytest.approx(0.2, abs=0.06)


@pytest.mark.slow
def test_the_anchor_keeps_a_released_policy_nearer_to_its_start(tmp_path, monkeypatch):
    def distance_moved():
        start = saved(tmp_path, Worsening([]))
        settings = config(tmp_path, SAC, 200, env=lambda: Worsening([]), evaluation=False)
        settings["init"]["critic_updates"] = 20
        moved = twinrl.train(settings, "torch", progress=False)
        before, after = (twinrl.predict(each, np.zeros((1, 1)))["dist_inputs"] for each in (start, moved))
        return np.abs(after - before).sum()

    monkeypatch.setattr(addition, "_ANCHOR_STRENGTH", 0.0)
    unanchored = distance_moved()
    monkeypatch.setattr(addition, "_ANCHOR_STRENGTH", 1000.0)
    assert distance_moved() < unanchored / 2


@pytest.mark.slow
def test_a_held_policys_normaliser_stays_as_it_was(tmp_path):
    env = gym.make("Pendulum-v1")
    spec = {"preprocessors": ["normalize"], "encoder": SMALL, "head": SQUASHED}
    twinrl.save(twinrl.build(spec, env.observation_space, env.action_space, "numpy"), tmp_path / "start")
    held = twinrl.train(config(tmp_path, SAC, 100), "torch", tmp_path / "run", progress=False)
    assert twinrl.get_weights(held)["preprocessors.0.count"] == 0
    released = twinrl.train(resume=tmp_path / "run", steps=200, progress=False)
    assert twinrl.get_weights(released)["preprocessors.0.count"] > 0


def test_a_q_model_explores_little_after_a_warm_start(tmp_path):
    saved(tmp_path, "CartPole-v1", head="q")
    rows = []
    twinrl.train(config(tmp_path, "dqn", 8, env="CartPole-v1"), "torch", callback=rows.append, progress=False)
    assert [row.metrics["epsilon"] for row in rows] == [0.05]


def resumed(run):
    return twinrl.get_weights(twinrl.train(resume=run, steps=64, progress=False))


def write_golden_run(scratch):
    """Release 1.0 ran this. The run stops while its actions are still random."""
    saved(scratch)
    settings = {**config(scratch, SAC, 8), "init": scratch / "start", "dtype": "float64"}
    twinrl.train(settings, "torch", GOLDEN / "with_init", progress=False)
    file = GOLDEN / "with_init/config.json"
    file.write_text(file.read_text().replace(f"{scratch}/", ""))
    for litter in (*(GOLDEN / "with_init").rglob("events.out.*"), GOLDEN / "with_init/.lock"):
        litter.unlink(missing_ok=True)
    save_file(
        resumed(shutil.copytree(GOLDEN / "with_init", scratch / "run")),
        GOLDEN / "with_init.weights.safetensors",
    )


def test_a_released_run_goes_on_with_no_warm_start(tmp_path, monkeypatch):
    monkeypatch.setattr(off_policy, "_LENGTHS_OF_A_STRETCH", ())  # That release drew each minibatch alone.
    run = shutil.copytree(GOLDEN / "with_init", tmp_path / "run")
    twinrl.train(resume=run, steps=32, progress=False)
    found = resumed(run)
    for name, expected in load_file(GOLDEN / "with_init.weights.safetensors").items():
        assert_allclose(found[name], expected, atol=1e-7, err_msg=name)


def test_a_warm_start_says_how_long_the_policy_is_held(tmp_path, capfd):
    saved(tmp_path)
    twinrl.train(config(tmp_path, SAC, 8), "torch")
    assert "held still for 12 updates" in " ".join(capfd.readouterr().err.split())
