"""Every layout of a checkpoint gives the same model, and a bad one says what is wrong."""

import json
import os
import pickle
import subprocess
import sys

import msgpack
import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl
from tests.interop.rllib import checkpoints as saving
from tests.interop.rllib.checkpoints import (
    OBS,
    ROWS,
    TWO,
    layers,
    policy_folder,
    run,
    single_file,
    torch_dense,
)
from twinrl.core.errors import FormatError, InputError, UnsupportedError
from twinrl.interop import damage
from twinrl.interop.rllib import actions, observations

POLICY = layers(4, 5, 5, 2)
VALUE = layers(4, 5, 5, 1, seed=1)
INTERLEAVED = dict(
    zip(
        ("fc_1", "fc_value_1", "fc_2", "fc_value_2", "fc_out", "value_out"),
        (layer for pair in zip(POLICY, VALUE, strict=True) for layer in pair),
        strict=True,
    )
)
MODULE = saving.torch_named(
    {
        "encoder.actor_encoder.net.mlp.0": POLICY[0],
        "encoder.actor_encoder.net.mlp.2": POLICY[1],
        "pi.net.mlp.0": POLICY[2],
        "encoder.critic_encoder.net.mlp.0": VALUE[0],
        "encoder.critic_encoder.net.mlp.2": VALUE[1],
        "vf.net.mlp.0": VALUE[2],
    }
)
SIZES = {"model": {"fcnet_hiddens": [5, 5], "vf_share_layers": False}}


def imported(path, **options):
    return twinrl.import_rllib(path, backend="numpy", **options)


def one_file(root):
    """Scopes vary, a target is there too, and the order is not Keras's."""
    weights = saving.tf_named({"fc_1_1": VALUE[0]}, "av/target_func") | saving.tf_named(
        {"fc_1_1": VALUE[0]}, "av"
    )
    weights |= dict(reversed(saving.tf_named(INTERLEAVED, "av/func").items()))
    return single_file(root, {"av": weights | {"_optimizer_variables": {}}})


def eager_list(root):
    return policy_folder(root, [array for layer in INTERLEAVED.values() for array in layer], SIZES)


def eager_list_with_a_misleading_config(root):
    config = {"model": {"fcnet_hiddens": [5, 5], "vf_share_layers": True}}
    return policy_folder(root, [array for layer in INTERLEAVED.values() for array in layer], config)


def new_names_in_a_policy(root):
    return policy_folder(root, MODULE, SIZES)


def module_pickle(root):
    saving.module_folder(root, MODULE)
    return root


def module_of_tensors(root):
    return saving.module_folder(root, {name: torch.tensor(x) for name, x in MODULE.items()})


def module_msgpack(root):
    folder = saving.module_folder(root, {})
    (folder / "module_state.pkl").unlink()
    arrays = {
        name: {b"nd": True, b"type": x.dtype.str, b"kind": b"", b"shape": x.shape, b"data": x.tobytes()}
        for name, x in MODULE.items()
    }
    (folder / "module_state.msgpack").write_bytes(msgpack.packb(arrays))
    return root


def module_pt(root):
    folder = root / "learner/module_state/default_policy"
    (folder / "module_state_dir").mkdir(parents=True)
    torch.save(
        {name: torch.tensor(x) for name, x in MODULE.items()}, folder / "module_state_dir/module_state.pt"
    )
    config = {
        "observation_space": saving.as_dict(OBS),
        "action_space": saving.as_dict(TWO),
        "model_config_dict": {},
    }
    spec = {"module_class": "ray.rllib.algorithms.ppo.torch.PPOTorchRLModule", "module_config": config}
    (folder / "rl_module_metadata.json").write_text(json.dumps({"module_spec_dict": spec}))
    return root


def module_pt_that_is_a_pickle(root):
    module_pt(root)
    saving.write(next(root.rglob("module_state.pt")), MODULE)
    return root


@pytest.mark.parametrize(
    "layout",
    [
        one_file,
        eager_list,
        eager_list_with_a_misleading_config,
        new_names_in_a_policy,
        module_pickle,
        module_of_tensors,
        module_msgpack,
        module_pt,
        module_pt_that_is_a_pickle,
    ],
)
def test_each_layout_gives_the_policy_and_the_value(tmp_path, layout):
    (tmp_path / "params.json").write_text('{"model": {}}')
    model, _ = imported(layout(tmp_path), env="CartPole-v1")
    outputs = twinrl.predict(model, ROWS)
    assert_allclose(outputs["dist_inputs"], run(POLICY, ROWS), atol=1e-5)
    assert_allclose(outputs["value"], run(VALUE, ROWS)[:, 0], atol=1e-5)


def test_any_path_into_a_checkpoint_serves(tmp_path):
    policy_folder(tmp_path / "checkpoint_9", torch_dense(layers(4, 3, 2, seed=5)))
    last = policy_folder(tmp_path / "checkpoint_000010", torch_dense(POLICY))
    own = last / "policies/default_policy"
    for path in (tmp_path, last, last / "policies", own, own / "policy_state.pkl"):
        assert_allclose(twinrl.predict(imported(path)[0], ROWS)["dist_inputs"], run(POLICY, ROWS), atol=1e-5)
    assert "checkpoint_000010" in imported(tmp_path)[1][0]


def test_one_of_several_policies_is_picked_by_name(tmp_path):
    policy_folder(tmp_path, torch_dense(layers(4, 3, 2)), name="prey")
    policy_folder(tmp_path, torch_dense(POLICY), name="hunter")
    with pytest.raises(InputError, match="--policy: hunter, prey"):
        imported(tmp_path)
    with pytest.raises(InputError, match="Did you mean 'hunter'"):
        imported(tmp_path, policy="huntr")
    model, _ = imported(tmp_path, policy="hunter")
    assert_allclose(twinrl.predict(model, ROWS)["dist_inputs"], run(POLICY, ROWS), atol=1e-5)


def test_an_early_checkpoint_asks_for_its_spaces_and_its_config(tmp_path, cli):
    file = one_file(tmp_path)
    with pytest.raises(InputError, match="Pass --env"):
        imported(file)
    command = ["import", "rllib", file, "--env", "CartPole-v1", "--out", tmp_path / "model"]
    status, _, error = cli(*command)
    assert status != 0 and "--assume-defaults" in error and not (tmp_path / "model").exists()
    assert "Assumed that fcnet_activation was tanh" in cli(*command, "--assume-defaults")[1]

    (tmp_path / "params.json").write_bytes(b'\xef\xbb\xbf{"model": {"fcnet_activation": "ReLU"}}')
    model, notes = imported(file, env="CartPole-v1")
    assert not any("Assumed" in note for note in notes)
    expected = run(POLICY, ROWS, lambda x: np.maximum(x, 0))
    assert_allclose(twinrl.predict(model, ROWS)["dist_inputs"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model": {"custom_model": "my_net"}}, "custom model my_net"),
        ({"model": {"custom_action_dist": "beta"}}, "custom action distribution beta"),
        ({"model": {"fcnet_hiddens": [5, 64]}}, r"contradicts the weights: fcnet_hiddens is \[5, 64\]"),
        ({"model": {"use_lstm": True}}, "contradicts the weights: use_lstm"),
        ({"model": {"fcnet_activation": "softmax"}}, "activation softmax has no equivalent"),
        ({"observation_filter": "MeanStdFilter"}, "the filter's statistics are not here"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        imported(policy_folder(tmp_path, torch_dense(POLICY), config))


def test_parts_that_are_not_rllibs_own_are_refused_by_name(tmp_path):
    with pytest.raises(UnsupportedError, match="the weight gate belongs to no layer"):
        imported(policy_folder(tmp_path / "a", torch_dense(POLICY) | {"gate": np.ones(2)}))
    with pytest.raises(UnsupportedError, match=r"custom module my_project\.Masked"):
        imported(saving.module_folder(tmp_path / "b", MODULE, cls="my_project.Masked"))
    saving.pipeline(module_pickle(tmp_path / "c"), ["ray.rllib.connectors.env_to_module.FrameStacking"])
    with pytest.raises(UnsupportedError, match="FrameStacking"):
        imported(tmp_path / "c")


@pytest.mark.parametrize("check_fit", [observations.check_fit, actions.check_fit])
def test_choices_in_another_order_do_not_fit(check_fit):
    check_fit(spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([2, 3]))
    with pytest.raises(InputError, match=r"MultiDiscrete\(\[2 3\]\)"):
        check_fit(spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([3, 2]))


def test_an_environment_must_fit(tmp_path):
    policy_folder(tmp_path, torch_dense(POLICY))
    with pytest.raises(InputError, match="the policy acts in Discrete"):
        imported(tmp_path, env="Acrobot-v1")
    policy_folder(tmp_path, torch_dense(POLICY), obs=spaces.Box(0, 1, (5,), np.float32))
    with pytest.raises(InputError, match="the policy takes Box"):
        imported(tmp_path, env="CartPole-v1")
    with pytest.raises(FormatError, match="takes 4 features, but the observation space gives 5"):
        imported(tmp_path)


def test_a_pickles_code_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    imported(policy_folder(tmp_path, torch_dense(POLICY), {"callbacks": Trap()}))
    with pytest.raises(FormatError, match="not on the list"):
        imported(policy_folder(tmp_path, torch_dense(POLICY) | {"extra": Trap()}))
    assert not (tmp_path / "ran").exists()


def test_damage_and_limits_are_named(tmp_path, monkeypatch):
    with pytest.raises(FormatError, match="holds no checkpoint of RLlib"):
        imported(tmp_path)
    file = policy_folder(tmp_path, torch_dense(POLICY)) / "policies/default_policy/policy_state.pkl"
    content = file.read_bytes()
    for damaged in (b"", content[:50], content[: len(content) // 2], pickle.dumps([1]), pickle.dumps({})):
        file.write_bytes(damaged)
        with pytest.raises(FormatError, match="default_policy"):
            imported(tmp_path)
    file.write_bytes(content)
    monkeypatch.setattr(damage, "MAX_WEIGHT_BYTES", 100)
    with pytest.raises(FormatError, match="more than 100 bytes"):
        imported(tmp_path)


@pytest.mark.slow
def test_the_command_loads_no_framework(tmp_path):
    policy_folder(tmp_path / "checkpoint", torch_dense(POLICY))
    program = (
        "import sys; from twinrl.cli.main import run; status = run(sys.argv[1:]); "
        "sys.exit(status or bool({'torch', 'tensorflow', 'ray'} & set(sys.modules)))"
    )
    arguments = ["import", "rllib", tmp_path / "checkpoint", "--out", tmp_path / "model", "--json"]
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=True
    )
    assert json.loads(done.stdout)["notes"]
    found = twinrl.predict(twinrl.load(tmp_path / "model", "numpy"), ROWS)["dist_inputs"]
    assert_allclose(found, run(POLICY, ROWS), atol=1e-5)


def test_an_import_replaces_a_model_only_by_force(tmp_path, cli):
    command = [
        "import",
        "rllib",
        policy_folder(tmp_path / "checkpoint", torch_dense(POLICY)),
        "--out",
        tmp_path / "best",
    ]
    twinrl.save(twinrl.build({}, OBS, TWO, "numpy"), tmp_path / "best")
    before = (tmp_path / "best/weights.safetensors").read_bytes()
    status, _, error = cli(*command)
    assert status != 0 and "--force" in error
    assert (tmp_path / "best/weights.safetensors").read_bytes() == before
    assert cli(*command, "--force")[0] == 0
    found = twinrl.predict(twinrl.load(tmp_path / "best", "numpy"), ROWS)["dist_inputs"]
    assert_allclose(found, run(POLICY, ROWS), atol=1e-5)


def test_a_module_whose_bounds_show_a_lost_filter_is_refused(tmp_path):
    folder = saving.module_folder(tmp_path, MODULE, obs=spaces.Box(-10, 10, (4,)))
    for env in (None, "CartPole-v1"):
        with pytest.raises(InputError, match=r"MeanStdFilter.*--assume-defaults"):
            twinrl.import_rllib(folder, env, backend="numpy")
    twinrl.import_rllib(folder, backend="numpy", assume_defaults=True)
