import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import twinrl
from tests.models import build
from twinrl.torch_backend.ops import TorchOps

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "env", "module"),
    [
        ("mlp", "CartPole-v1", None),
        ("mlp", "Pendulum-v1", None),
        ("mlp", "Blackjack-v1", None),
        ("minigrid", "MiniGrid-Empty-5x5-v0", None),
        ("impala", "examples.frames", None),
        ("rainbow", EXAMPLES / "pong_frames.yaml", None),
        ("everything", "Chores-v0", "chores.py"),
        ("full_gaussian", "Pendulum-v1", "full_gaussian.py"),
    ],
)
def test_parity_holds_on_real_environments(cli, tmp_path, spec, env, module):
    if env == "examples.frames":
        env = tmp_path / "small.yaml"
        env.write_text("id: ALE/Pong-v5\natari: {screen_size: 24}\nframe_stack: 2")
    imports = ["--import", EXAMPLES / module] if module else []
    status, out, err = cli("parity", EXAMPLES / "specs" / f"{spec}.yaml", "--env", env, "--json", *imports)
    assert (status, json.loads(out)["ok"], err) == (0, True, "")


@pytest.mark.slow
def test_parity_of_a_saved_model_and_its_exit_status_when_a_backend_is_wrong(cli, tmp_path, monkeypatch):
    twinrl.save(build({}), tmp_path / "m")
    assert cli("parity", tmp_path / "m", "--backend", "TF")[0] == 0
    monkeypatch.setattr(TorchOps, "tanh", lambda self, x: 1.001 * x.tanh())
    status, out, _ = cli("parity", tmp_path / "m")
    assert status == 1
    assert "The first layer that differs: encoder.layers.0" in out


@pytest.mark.parametrize(
    "flags", [("--env", "Acrobot-v1"), ("--obs", "Discrete(2)", "--actions", "Discrete(2)")]
)
def test_the_summary_of_a_saved_model_takes_no_other_spaces(flags, cli, tmp_path):
    space = gym.spaces.Discrete(3)
    twinrl.save(twinrl.build({}, space, space, "numpy"), tmp_path / "model")
    status, _, err = cli("summary", tmp_path / "model", *flags)
    assert status == 2
    assert f"has its own spaces. Leave out {flags[0]}" in err


def test_summary_counts_the_nature_network(cli):
    arguments = ("summary", EXAMPLES / "specs" / "nature_dqn.yaml", "--env", EXAMPLES / "pong_frames.yaml")
    assert json.loads(cli(*arguments, "--json")[1])["parameters"] == 1_687_206
    assert "(7, 7, 64)" in cli(*arguments)[1]


@pytest.mark.parametrize(
    ("text", "extra", "message"),
    [
        ("head: {type: q, duelling: true}", ["--env", "CartPole-v1"], "Did you mean 'dueling'"),
        ('"\\e[31m": 1', ["--env", "CartPole-v1"], "\\x1b[31m"),
        ("{}", [], "--env is needed"),
        ("{}", ["--obs", "Discrete(2)"], "--actions is needed"),
        ("{}", ["--obs", "Discrete(2)", "--env", "CartPole-v1"], "Choose one way"),
        ("{}", ["--obs", "Discrete(2)", "--actions", "Discrete("], "--actions: expected a space"),
        ("{}", ["--env", "CartPol-v1"], "Did you mean 'CartPole-v1'"),
        ("{}", ["--env", "MiniGrid-Empty-5x5-v0"], "obs.mission: MissionSpace spaces are not supported"),
        ("{}", ["--env", "CartPole-v1", "--import", "no_such_module"], "importing no_such_module failed"),
    ],
)
@pytest.mark.parametrize("command", ["summary", "parity"])
def test_bad_input_is_one_message_and_status_2(cli, tmp_path, command, text, extra, message):
    (tmp_path / "spec.yaml").write_text(text)
    status, out, err = cli(command, tmp_path / "spec.yaml", *extra)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_an_entry_point_registers_pieces(cli, tmp_path, monkeypatch):
    (tmp_path / "plugged.py").write_text(
        "import twinrl\nfrom tests.models import Gain\nclass Plugged(Gain): ...\n"
        "twinrl.register_layer('plugged', Plugged)"
    )
    (info := tmp_path / "plugged-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugged\nVersion: 1.0")
    (info / "entry_points.txt").write_text("[twinrl.plugins]\nmine = plugged")
    (tmp_path / "spec.yaml").write_text("encoder: {type: stack, layers: [plugged]}")
    monkeypatch.syspath_prepend(tmp_path)
    assert "encoder.layers.0.gain" in cli("summary", tmp_path / "spec.yaml", "--env", "CartPole-v1")[1]


class Strict(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": np.arange(5) == 3}

    def step(self, action):
        if action != 3:
            raise ValueError("not allowed")
        return 1, 0.0, False, False, self.reset()[1]


@pytest.mark.parametrize(
    ("masks", "status", "message"), [("true", 0, ""), ("false", 2, "ValueError: not allowed")]
)
def test_parity_keeps_to_an_environments_masks_and_reports_its_errors(cli, tmp_path, masks, status, message):
    gym.registry["Strict-v0"] = gym.envs.registration.EnvSpec("Strict-v0", Strict)
    (env := tmp_path / "env.yaml").write_text(f"id: Strict-v0\nmasks: {masks}")
    found, _, err = cli("parity", EXAMPLES / "specs" / "mlp.yaml", "--env", env)
    assert found == status
    assert message in err


def test_parity_names_a_missing_path_an_unfit_environment_and_a_layer_that_gives_nan(cli, tmp_path):
    class Root(twinrl.Layer):
        def build(self, scope, shape):
            return lambda call, x: call.ops.sqrt(x - 9), shape

    assert "no such spec, model or run" in cli("parity", tmp_path / "nope")[2]
    twinrl.save(build({}), tmp_path / "m")
    assert "Pendulum-v1 does not fit the model" in cli("parity", tmp_path / "m", "--env", "Pendulum-v1")[2]
    twinrl.register_layer("root", Root)
    (spec := tmp_path / "spec.yaml").write_text("encoder: {type: stack, layers: [root]}\nfreeze: Head")
    with np.errstate(invalid="ignore"):
        status, out, _ = cli("parity", spec, "--env", "CartPole-v1")
    assert (status, out.split()[-1]) == (1, "encoder.layers.0")


def test_spaces_in_place_of_an_environment(cli):
    spaces = ["--obs", "Dict(a=Box(-1, 1, (3,)), b=Tuple(Discrete(2)))", "--actions", "Discrete(2)"]
    status, out, _ = cli("summary", EXAMPLES / "specs" / "mlp.yaml", *spaces, "--json")
    first = json.loads(out)["layers"][0]
    assert (status, first["parameters"], first["activation"]) == (0, (5 + 1) * 64, "tanh")
    assert "Parity holds" in cli("parity", EXAMPLES / "specs" / "mlp.yaml", *spaces)[1]


@pytest.mark.parametrize("command", ["summary", "parity"])
def test_import_takes_the_place_of_a_file_that_the_config_of_the_environment_names(cli, tmp_path, command):
    (module := tmp_path / f"moved_for_{command}.py").write_text("")
    config = {"algorithm": "ppo", "env": "CartPole-v1", "imports": [f"gone/{module.name}"]}
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    (spec := tmp_path / "spec.yaml").write_text("encoder: {type: mlp, hidden: []}")
    status, _, error = cli(command, spec, "--env", file, "--import", module)
    assert status == 0, error
