"""`action_only`, `sample` and `quantize`, in the real runtimes."""

import json
import os

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from tests.interop.runtimes import open_export
from tests.models import THREE, VECTOR, build, normal
from tests.parity.catalogue import BOUNDED, SMALL
from twinrl.interop.export.narrowing import choose_widths


@pytest.mark.slow
def test_an_action_only_file_samples_as_the_policy_does_and_holds_no_value_tower(exported):
    spec = {
        "encoder": SMALL,
        "value_tower": {
            "encoder": {"type": "mlp", "hidden": [1000, 1000]},
            "memory": {"type": "gru", "size": 2},
        },
        "head": {"distribution": {"b": "beta", "c": "full_gaussian", "d": "deterministic"}},
        "aux": {"wide": {"type": "dense", "size": 200_000}},
    }
    model = build(spec, VECTOR, spaces.Dict(a=THREE, b=BOUNDED, c=BOUNDED, d=BOUNDED), dtype="float32")
    done, run = exported(model, action_only=True, sample=True)
    assert list(done.inputs) == ["obs", "noise_a", "noise_b", "noise_c"]
    assert list(done.outputs) == ["action_a", "action_b", "action_c", "action_d", "log_prob"]
    assert done.noise["noise_a"] == [("gumbel", 3)]
    assert done.size < 700_000  # The value tower is 4 MB, and the further output 0.8 MB or more.

    obs = np.float32(normal(20, 4))
    flat = model.plan.draw_action_noise(np.random.default_rng(3), (20,))
    sizes = [done.inputs[name][1][0] for name in done.noise]
    noise = zip(done.noise, np.split(flat, np.cumsum(sizes)[:-1], axis=1), strict=True)
    found = run({"obs": obs} | {name: x.copy() for name, x in noise})
    decision = twinrl.Policy(model, seed=3).step(obs)
    for key, action in decision.action.items():
        assert_allclose(found[f"action_{key}"], action, atol=1e-4)
    assert_allclose(found["log_prob"], decision.log_prob, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "litert"])
@pytest.mark.parametrize(("quantize", "share", "tolerance"), [("float16", 0.6, 2e-3), ("int8", 0.4, 0.1)])
def test_quantising_leaves_masks_bounds_and_statistics_exact(tmp_path, format, quantize, share, tolerance):
    # float16 holds neither the bound 0.3 nor the mean 100,000.
    action_space = spaces.Dict(a=THREE, b=spaces.Box(np.float32([0.3, -9]), np.float32([0.31, 9])))
    spec = {"preprocessors": ["normalize"], "encoder": {"type": "mlp", "hidden": [256, 256]}}
    model = build(spec, spaces.Box(99_990, 100_010, (4,)), action_space, dtype="float32")
    obs = np.float32(100_000 + 5 * normal(200, 4))
    twinrl.update_statistics(model, np.tile(obs, (100, 1)))
    done = twinrl.export(model, tmp_path / "p", format, action_mask=True, quantize=quantize)
    assert "made-up observations" in done.notes[-1]
    assert done.size == done.path.stat().st_size < share * done.size_before
    assert done.inputs == {"obs": ("float32", (4,)), "action_mask": ("bool", (3,))}
    assert 0 < done.mean_action_change < done.max_action_change < tolerance
    assert done.return_after is None

    mask = np.eye(3, dtype=bool)[np.arange(200) % 3]
    run = open_export(done)
    found = run({"obs": obs, "action_mask": mask})
    assert {name: (x.dtype.name, x.shape[1:]) for name, x in found.items()} == done.outputs
    assert_array_equal(found["probabilities_a"], mask)
    assert_array_equal(found["dist_inputs"][:, :3] == np.finfo(np.float32).min, ~mask)
    assert set(found["action_b"][:, 0]) & set(np.float32([0.3, 0.31]))
    expected = twinrl.Policy(model).step(obs, deterministic=True).action["b"]
    assert_allclose(found["action_b"], expected, atol=tolerance)
    alone = run({"obs": obs[:1], "action_mask": mask[:1]})
    assert_allclose(alone["dist_inputs"], found["dist_inputs"][:1], atol=1e-5)


def balancer(common):
    """Balances CartPole by the sign of a small difference between its Q-values. An idle unit has a `common` weight."""
    env = gym.make("CartPole-v1")
    spec = {
        "encoder": {"type": "mlp", "hidden": [256, 512], "activation": "relu"},
        "head": {"type": "q", "dueling": False},
    }
    model = twinrl.build(spec, env.observation_space, env.action_space, "numpy")
    weights = {name: 0 * x for name, x in twinrl.get_weights(model).items()}
    names = {x.shape: name for name, x in weights.items()}
    first, second, last = names[4, 256], names[256, 512], names[512, 2]
    lean = np.float32([0.05, 0.1, 1, 0.3])
    weights[first][:, :2] = np.c_[lean, -lean]
    weights[second][:2, :2] = np.eye(2)
    weights[last][:3] = [[0, 1], [1, 0], [common, common]]
    twinrl.set_weights(model, weights)
    model.twinrl_runtime.metadata["environment"] = {"id": "CartPole-v1", "options": {"max_episode_steps": 40}}
    return model


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_a_kernel_stays_wider_where_8_bits_would_cost_return(cli, tmp_path, format):
    twinrl.save(balancer(common=1000), tmp_path / "m")  # In 8 bits, 1 beside 1,000 rounds to 0.
    options = ("--format", format, "--quantize", "INT8", "--action-only", "--json")
    status, out, _ = cli("export", tmp_path / "m", "--out", tmp_path / "p", *options)
    report = json.loads(out)
    assert (status, report["env"], report["return_before"], report["return_after"]) == (
        0,
        "CartPole-v1",
        40,
        40,
    )
    assert report["notes"][0].startswith("1 of 3 kernels stay wider")
    assert report["size"] < 0.3 * report["size_before"]


def test_quantising_is_refused_if_no_kernel_can_be_narrowed():
    with pytest.raises(twinrl.TwinRLError, match="any one kernel makes this policy act worse"):
        choose_widths({"a": 2000, "b": 3000}, "int8", lambda widths: False)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("c", {"quantize": "int8"}, "quantize applies to litert and onnx, and not to c"),
        ("onnx", {"quantize": "int4"}, "quantize: .*float16.*int8"),
        ("onnx", {"env": "Pendulum-v1"}, "the model acts in Discrete"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_is_written(tmp_path, format, options, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.export(build({}), tmp_path / "policy", format, **options)
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_a_model_too_small_to_quantise_is_refused(tmp_path):
    with pytest.raises(twinrl.TwinRLError, match="nothing to quantise"):
        twinrl.export(build({"encoder": SMALL}), tmp_path / "small.tflite", "litert", quantize="int8")
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_the_format_follows_from_the_path_as_on_the_command_line(tmp_path):
    model = twinrl.build({}, spaces.Box(0, 1, (2,)), spaces.Discrete(2), "numpy")
    assert twinrl.export(model, tmp_path / "policy.pt2").format == "torch"
    with pytest.raises(twinrl.TwinRLError, match=r"in Python, as format="):
        twinrl.export(model, tmp_path / "policy")
