"""Every example script runs, and every config loads. `cli/test_models.py` checks the parity of the specs."""

import re
import runpy
from pathlib import Path

import gymnasium as gym
import pytest

from twinrl.core.model.spec import ModelSpec
from twinrl.core.specs.documents import read_document
from twinrl.envs import make_env
from twinrl.plugins import import_module
from twinrl.training.config.online import read_config
from twinrl.training.setup.completing import plan_model

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
CONFIGS = sorted(path for path in EXAMPLES.rglob("*") if path.suffix in (".yaml", ".yml", ".json"))


def load_spec(path):
    for module in re.findall(r"--import (\S+)", path.read_text()):  # Its comment names what it needs.
        import_module(str(ROOT / module))
    ModelSpec.read(path)


def load_run_config(path):
    config = read_config(path)
    # A comment may name another environment for an older Gymnasium.
    for env_id, version in re.findall(r"--env (\S+) on Gymnasium (\d+\.\d+)", path.read_text()):
        if gym.__version__.startswith(f"{version}."):
            config = read_config(path, env=env_id)
    with make_env(config.env) as env:
        if config.model is not None:
            plan_model(config.model, config.algorithm, env.observation_space, env.action_space)


def load_env(path):
    with make_env(read_document(path)) as env:
        obs, _ = env.reset(seed=0)
        assert obs in env.observation_space


LOADERS = {"specs": load_spec, "training": load_run_config, "examples": load_env}


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: str(path.relative_to(EXAMPLES)))
def test_a_config_loads(path):
    assert path.parent.name in LOADERS, "say in LOADERS what kind of config this folder holds"
    LOADERS[path.parent.name](path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full_gaussian", "autoregressive", "inside_sb3", "min_gru"])
def test_examples_that_check_themselves(name, capsys, own_registries):
    # Run as a script, an example registers classes of `__main__`, which other tests must not get.
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(EXAMPLES / f"{name}.py", run_name="__main__")
    assert not stop.value.code
    assert "Parity holds." in capsys.readouterr().out


@pytest.mark.slow
def test_a_ppo_loop_of_ones_own_learns(framework, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / f"own_ppo_{framework}.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 0.7
