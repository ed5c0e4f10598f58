"""What twinrl chooses by itself is never a user's piece, even if users have taken every built-in name."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import twinrl
from tests.golden.make import REPLAY
from twinrl.core.model.registries import REGISTRIES

BOX, IMAGE, TWO = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (40, 40, 3), np.uint8), spaces.Discrete(2)
PPO = {"type": "ppo", "num_envs": 1, "rollout_steps": 8, "batch_size": 8, "curiosity": True}


@pytest.fixture(autouse=True)
def take_every_name(own_registries):
    """The pieces have no `build`, so using one fails."""
    for registry in REGISTRIES:
        for name in registry.spellings:
            registry.add(name, type("Unusable", (registry.base,), {"__module__": __name__}))


@pytest.mark.parametrize("space", [BOX, IMAGE, spaces.Dict(a=BOX, b=IMAGE), spaces.Sequence(BOX, stack=True)])
def test_the_empty_spec_builds_and_is_saved(space, tmp_path):
    model = twinrl.build({"head": {}}, space, BOX, "numpy")
    twinrl.save(model, tmp_path / "model")
    assert twinrl.load(tmp_path / "model", "numpy").spec == model.spec


@pytest.mark.slow
@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        (PPO, "Pendulum-v1"),
        ({"type": "dqn", **REPLAY}, "CartPole-v1"),
        ({"type": "sac", **REPLAY}, "CartPole-v1"),
        ({"type": "sac", **REPLAY}, "Pendulum-v1"),
        ({"type": "td3", **REPLAY}, "Pendulum-v1"),
    ],
)
def test_a_default_model_trains_and_resumes(algorithm, env, tuned, tmp_path):
    config = {"env": env, "algorithm": algorithm, "tuned": tuned, "compile": False, "evaluation": False}
    first = twinrl.train(config, "torch", tmp_path, steps=24, progress=False)
    assert twinrl.train(resume=tmp_path, steps=400, progress=False).spec == first.spec


@pytest.mark.parametrize("algorithm", ["cql", "bc", "iql"])
@pytest.mark.parametrize("actions", [[0, 1], [0.25, 0.6]])
def test_a_model_learns_from_a_log(algorithm, actions):
    log = {"x": np.arange(40.0), "action": np.array(actions * 20), "reward": [0, 1] * 20}
    config = {"algorithm": algorithm, "steps": 2, "log": {"continuous": actions[0] > 0}}
    model = twinrl.offline.train(log, config, "torch", progress=False)
    assert model.spec.to_dict()["encoder"]["type"] == "twinrl.mlp"


def test_imports_give_built_in_parts():
    network = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
    model, _ = twinrl.import_native(network, BOX, TWO, backend="numpy")
    assert model.spec.to_dict()["head"]["type"] == "twinrl.policy"
    assert twinrl.ModelSpec.from_rllib({"use_lstm": True}).to_dict()["memory"]["type"] == "twinrl.lstm"
