"""Runs that release 1.0 began go on with its masks, its default model and its initial weights.

A new run would begin otherwise on each of these environments. Release 1.0 wrote the files, by `write_runs`.
"""

import shutil
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import twinrl
from twinrl.training.runs import RunFolder

GOLDEN = Path(__file__).parent / "1"
STEPS, RESUMED_STEPS = 32, 64


class Guess(gym.Env):
    """Random observations, and a reward that grows with the action, in episodes of five steps."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), float(np.sum(action)), self.time == 5, False, {}

    def observe(self):
        space = self.observation_space
        return (self.np_random.random(space.shape) * space.high).astype(space.dtype)


class MaskMethod(Guess):
    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(3)

    def action_masks(self):
        return [True, True, False]


class DepthAndThermostat(Guess):
    observation_space, action_space = spaces.Box(0, 65535, (8, 8), np.uint16), spaces.Box(16, 30, (1,))


class TwoLevers(Guess):
    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Box(16, 30, (1,))])


TINY = {"encoder": {"type": "mlp", "hidden": [4]}}
PPO = {"type": "ppo", "num_envs": 2, "rollout_steps": 16, "batch_size": 16, "epochs": 1}
SAC = {"type": "sac", "learning_starts": 16, "batch_size": 8, "train_every": 8, "critic": {"hidden": [4]}}
SHARED = {"steps": STEPS, "dtype": "float64", "evaluation": False}
RUNS = {
    "mask_method": {"env": MaskMethod, "algorithm": PPO, "model": TINY, **SHARED},
    "default_model": {"env": DepthAndThermostat, "algorithm": PPO, **SHARED},
    "nested_sac": {"env": TwoLevers, "algorithm": SAC, "model": TINY, **SHARED},
}


def resumed_head(config, run):
    """Return the weights of the head after more training. They depend on all that came before."""
    weights = twinrl.get_weights(twinrl.train(config, resume=run, steps=RESUMED_STEPS, progress=False))
    return {name: x for name, x in weights.items() if name.startswith("head.")}


def write_runs():
    for name, config in RUNS.items():
        run = GOLDEN / name
        twinrl.train(config, "torch", run, progress=False)
        for litter in (*run.rglob("events.out.*"), *run.rglob(".lock")):
            litter.unlink()
        if name == "default_model":  # As if killed before its first checkpoint, so it starts from its seed.
            shutil.rmtree(run / "checkpoint")
            shutil.rmtree(run / "model")
        with tempfile.TemporaryDirectory() as scratch:
            head = resumed_head(config, shutil.copytree(run, Path(scratch) / name))
        save_file(head, GOLDEN / f"{name}.head.safetensors")


@pytest.mark.parametrize("given", ["its first config", "its saved config"])
@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_goes_on_as_it_would_have(name, given, tmp_path):
    run = shutil.copytree(GOLDEN / name, tmp_path / name)
    config = RUNS[name]
    if given == "its saved config":
        config = RunFolder.read_config(run)
        config["env"]["factory"] = RUNS[name]["env"]
    found = resumed_head(config, run)
    for key, expected in load_file(GOLDEN / f"{name}.head.safetensors").items():
        assert_allclose(found[key], expected, atol=1e-7, err_msg=key)
