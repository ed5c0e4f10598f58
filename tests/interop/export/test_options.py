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
from tests.models import RAW, THREE, VECTOR, build, normal
from tests.parity.catalogue import BOUNDED, SMALL
from twinrl import backends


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
    with pytest.warns(UserWarning, match="made-up observations.*does not record an environment"):
        done = twinrl.export(model, tmp_path / "p", format, action_mask=True, quantize=quantize)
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


@pytest.mark.slow
def test_the_command_reports_what_quantising_does_in_the_models_own_environment(cli, tmp_path, monkeypatch):
    from twinrl.torch_backend import quantizing

    def upside_down(source, path, quantization):
        """Stands for a quantiser that ruins the policy, so that the report has a known answer."""
        flipped = {name: -x if name.startswith("head.") else x for name, x in source.weights.items()}
        backends.load("torch").export_formats()["onnx"].write(source._replace(weights=flipped), path)

    monkeypatch.setattr(quantizing, "quantize_onnx", upside_down)
    env = gym.make("CartPole-v1")
    model = twinrl.build({"encoder": RAW, "head": "policy"}, env.observation_space, env.action_space, "numpy")
    towards_the_lean = np.float32([[0, 0], [0, 0], [-1, 1], [0, 0]])
    weights = twinrl.get_weights(model)
    twinrl.set_weights(model, {name: towards_the_lean if x.ndim == 2 else x for name, x in weights.items()})
    backends.runtime(model).metadata["environment"] = {"id": "CartPole-v1"}
    twinrl.save(model, tmp_path / "m")
    options = ("--quantize", "INT8", "--action-only", "--json")
    status, out, err = cli("export", tmp_path / "m", "--out", tmp_path / "p.onnx", *options)
    assert (status, err) == (0, "")
    report = json.loads(out)
    assert (report["env"], report["changed_actions"]) == ("CartPole-v1", 1.0)
    assert report["return_before"] == twinrl.evaluate(model).mean_return > 30
    assert report["return_after"] < 12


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
def test_a_model_too_small_to_quantise_says_so(tmp_path):
    model = twinrl.train(
        {"env": "CartPole-v1", "model": {"encoder": {"type": "mlp", "hidden": [32]}}, "steps": 1},
        progress=False,
    )
    with pytest.warns(UserWarning, match="nothing was quantised"):
        done = twinrl.export(model, tmp_path / "small.tflite", "litert", quantize="int8")
    assert done.size == done.size_before
