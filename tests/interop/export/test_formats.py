import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import twinrl
from tests.interop.runtimes import open_export
from tests.models import IMAGE, RAW, THREE, VECTOR, WITH_NATIVE_PIECES, build, normal
from tests.parity import catalogue
from tests.parity.catalogue import BOUNDED, ENTRIES, ITEMS, MULTI, RAINBOW, SMALL
from tests.parity.catalogue_towers import AUX
from tests.parity.test_catalogue import BUILTIN_TYPES, types_in
from tests.training.cases import PPO
from twinrl.core.model.plan import Plan
from twinrl.core.model.serving import Serving
from twinrl.interop.export.formats import FORMATS, check_request
from twinrl.parity.samples import sample_observations


def inputs(**entries):
    """One model with the encoder of each catalogue entry, since each export takes seconds."""
    encoders = {name: ENTRIES[entry][0]["encoder"] for name, entry in entries.items()}
    return {"type": "multi_input", "inputs": encoders}, spaces.Dict(
        {n: ENTRIES[e][1] for n, e in entries.items()}
    )


LAYERS, LAYERS_SPACE = inputs(
    a="activations", b="conv", c="pools", d="norms", e="residual", f="embedding", g="embedded grid", h="cnn",
    i="set mean", j="set sum", k="set max", m="own layer", n="own model",
)  # fmt: skip
EVERY_ACTION = spaces.Dict(
    a=spaces.Tuple([THREE, THREE]), b=spaces.MultiBinary(2), c=MULTI, d=BOUNDED, e=BOUNDED, f=BOUNDED, g=BOUNDED,
    h=spaces.Box(-2, 2, (2,), np.int16), i=spaces.Discrete(2, start=-1),
)  # fmt: skip
PER_LEAF = {
    "a": "chained",
    "d": "squashed_gaussian",
    "e": "beta",
    "f": "deterministic",
    "g": "full_gaussian",
}
MODELS = {
    "layers": ({"encoder": LAYERS, "head": None}, LAYERS_SPACE, THREE),
    "distributions": (
        {
            **ENTRIES["scale_features"][0],
            "memory": {"type": "lstm", "size": 4, "layers": 2, "prev_actions": 2, "prev_rewards": 2},
            "head": {"distribution": PER_LEAF},
            "value_tower": "separate",
        },
        VECTOR,
        EVERY_ACTION,
    ),
    "routed": ({**ENTRIES["routed"][0], "preprocessors": ["normalize"]}, catalogue.MIXED, THREE),
    "candidates": (
        {
            "memory": {"type": "gru", "size": 4},
            "head": {
                "type": "routed",
                "tag": {"key": "task"},
                "routes": [{**RAINBOW, "type": "parametric_q", "candidates_key": "items"}] * 2,
            },
        },
        spaces.Dict(items=ITEMS, task=spaces.Discrete(2), frame=IMAGE),
        THREE,
    ),
    "joint": (
        {"encoder": SMALL, "mask_key": 1, "head": "q"},
        spaces.Tuple([VECTOR, spaces.MultiBinary(9)]),
        MULTI,
    ),
    "policy": ({"encoder": SMALL, "head": "policy"}, VECTOR, THREE),
}
# The parts that came after release 1.0.
NEWER_LAYERS, NEWER_SPACE = inputs(a="series", b="set attention", c="shared", d="ported")
GRAPHS, GRAPHS_SPACE = inputs(a="graph of convolutions", b="graph of attention", c="graph of functions")
NEWER_MODELS = {
    "graphs": ({"encoder": GRAPHS, "head": None}, GRAPHS_SPACE, THREE),
    "newer layers": (
        {**ENTRIES["given bounds"][0], "encoder": NEWER_LAYERS, "memory": {"type": "gru", "size": 2}},
        NEWER_SPACE,
        BOUNDED,
    ),
    "pointer": ENTRIES["routed pointer with memory"],
    "autoregressive": ENTRIES["autoregressive"],
    "quantiles and aux": ({**ENTRIES["quantiles"][0], "aux": AUX}, VECTOR, THREE),
}
ESTIMATORS = ("critic", "value")


def test_these_models_cover_every_type():
    entries = [*MODELS.values(), *NEWER_MODELS.values(), *(ENTRIES[name] for name in ESTIMATORS)]
    assert types_in([Plan(*entry).spec.to_dict() for entry in entries]) >= BUILTIN_TYPES


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*MODELS, *NEWER_MODELS} - {"policy"}))
def test_the_file_acts_as_the_policy_does(exported, name):
    model, rng = build(*(MODELS | NEWER_MODELS)[name], dtype="float32"), np.random.default_rng(5)
    done, run = exported(model)
    assert done.error < 1e-5
    plan, state = model.plan, None
    feed = {port: np.zeros((4, *shape), dtype) for port, (dtype, shape) in done.inputs.items()}
    for _ in range(5):
        obs, reward = sample_observations(plan, rng, (4,)), rng.standard_normal(4, np.float32)
        feed |= {
            port: x.astype(done.inputs[port][0])
            for port, x in zip(feed, plan.observations.flatten(obs), strict=False)
        }
        found = run(feed | ({"prev_reward": reward} if plan.prev_rewards else {}))
        if plan.head is None:
            assert_allclose(found["features"], twinrl.predict(model, obs)["features"], atol=1e-4)
            continue
        decision = twinrl.Policy(model).step(obs, state, deterministic=True, reward=reward)
        state = decision.state
        for field, action in zip(plan.actions.fields, plan.actions.flatten(decision.action), strict=True):
            assert_allclose(found[field.name.replace(".", "_")], action, atol=1e-4)
        feed |= {port: found[port.removeprefix("prev_")] for port in feed if port.startswith("prev_action")}
        feed |= {port: found[f"next_{port}"] for port in feed if port.startswith("state_")}


@pytest.mark.slow
def test_the_file_draws_each_part_in_turn_as_the_model_does(exported):
    model, rng = build(*ENTRIES["autoregressive"], dtype="float32"), np.random.default_rng(5)
    done, run = exported(model, sample=True, action_only=True)
    obs, noise = sample_observations(model.plan, rng, (8,)), model.plan.draw_action_noise(rng, (8,))
    obs["legal"]["tool"][0] = 0
    values = [*model.plan.observations.flatten(obs), noise]
    found = run({port: x.astype(done.inputs[port][0]) for port, x in zip(done.inputs, values, strict=True)})
    assert (found["action_job"][0], found["action_tool"][0], np.isnan(found["log_prob"][0])) == (-1, -1, True)

    drawn = twinrl.distribution(model, {"dist_inputs": model(obs)["dist_inputs"]}).sample(noise=noise)
    for part in ("job", "tool", "on"):
        assert_array_equal(found[f"action_{part}"][1:], drawn[part][1:])


@pytest.mark.slow
def test_the_file_holds_the_mask_of_a_users_head(exported):
    _, run = exported(build(*ENTRIES["own mask"], dtype="float32"), action_mask=True)
    obs = np.float32([[1, -1, 1, 0], [-1, 1, -1, 0], [-1, -1, -1, 0]])
    found = run({"obs": obs, "action_mask": np.array([[False, True, True]] * 3)})
    assert found["action"].tolist() == [2, 1, -1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
def test_the_file_of_a_head_that_does_not_act_gives_its_values(exported, name):
    model, obs = build(ENTRIES[name][0], dtype="float32"), np.float32(normal(3, 4))
    further = {"action": np.array([2, 0, 1])} if name == "critic" else {}
    _, run = exported(model)
    found, expected = run({"obs": obs, **further}), twinrl.predict(model, obs, **further)
    assert found.keys() == expected.keys()
    for key, x in expected.items():
        assert_allclose(found[key], x, atol=1e-5)


@pytest.mark.slow
def test_a_mask_input_probabilities_and_rows_that_cannot_act(exported):
    head = {"type": "routed", "tag": {"index": 0}, "routes": [{"type": "q"}] * 2}
    model = build({"encoder": SMALL, "head": head}, action_space=spaces.Discrete(3, start=1), dtype="float32")
    done, run = exported(model, action_mask=True, temperature=0.5)
    assert done.inputs == {"obs": ("float32", (4,)), "action_mask": ("bool", (3,))}
    obs = np.float32(np.c_[[0, 1, 7], normal(3, 3)])
    found = run({"obs": obs, "action_mask": np.array([[1, 0, 1], [0, 0, 0], [1, 1, 1]], bool)})
    q = twinrl.predict(model, obs[:1])["q_values"][0] + [0, -np.inf, 0]
    assert_allclose(found["probabilities"][0], softmax(q / 0.5), atol=1e-5)
    assert_array_equal(found["action"], [q.argmax() + 1, 0, 0])
    assert np.isnan(found["probabilities"][1:]).all()


def test_the_names_of_inputs_never_change():
    keys = ["A", "a", "a_2", "Left Eye", "x.y", "items_length", "速度"]
    space = spaces.Dict({**dict.fromkeys(keys, VECTOR), "items": spaces.Sequence(THREE)})
    memory = {"type": "lstm", "prev_actions": 2, "prev_rewards": 2}
    serving = Serving(Plan({"memory": memory, "value_tower": "separate"}, space, spaces.Tuple([THREE])), True)
    assert {port.key: port.name for port in serving.inputs} == {
        "obs.A": "obs_u0041",
        "obs.a": "obs_a",
        "obs.a_2": "obs_a_2",
        "obs.Left Eye": "obs_left_eye",
        "obs.x%2Ey": "obs_x_y",
        "obs.items_length": "obs_items_length",
        "obs.items.length": "obs_items__length",
        "obs.items.values": "obs_items_values",
        "obs.速度": "obs_u901fu5ea6",
        "action_mask": "action_mask",
        "action.0": "prev_action_0",
        "prev_reward": "prev_reward",
        **{
            f"state.memory.{key}": f"state_memory_{key}"
            for key in ("started", "actions", "rewards", "h", "c")
        },
        **{f"state.value_tower.memory.{key}": f"state_value_tower_memory_{key}" for key in "hc"},
    }
    attention = Serving(Plan({"memory": "gtrxl"}, VECTOR, THREE))
    assert [port.name for port in attention.inputs] == ["obs", "state_memory_steps", "state_memory_filled"]


def test_an_output_may_not_take_an_inputs_name(tmp_path):
    with pytest.raises(twinrl.TwinRLError, match="two tensors named action_mask"):
        twinrl.export(build({}, VECTOR, spaces.Dict(mask=THREE)), tmp_path / "m", "torch", action_mask=True)


def test_softplus_in_litert_goes_past_88(tmp_path):
    spec = {"encoder": {"type": "stack", "layers": ["softplus"]}, "head": None}
    assert (
        twinrl.export(build(spec, spaces.Box(100, 200, (2,))), tmp_path / "m.tflite", "tflite").error < 1e-6
    )


class Gamma(twinrl.Layer):
    def build(self, scope, shape):
        return lambda call, x: call.ops.digamma(1 + x * x), shape


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "litert", "c"])
def test_what_a_format_cannot_express_is_refused_by_name(tmp_path, format):
    with pytest.raises(twinrl.TwinRLError, match=f"(?i){format} cannot express this model: .*digamma"):
        twinrl.export(build({"encoder": {"type": "stack", "layers": [Gamma]}}), tmp_path / "m", format)
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_the_command_prints_the_error_and_a_failed_check_leaves_the_old_file(cli, tmp_path, monkeypatch):
    from twinrl.torch_backend.ops import TorchOps

    twinrl.save(build(*MODELS["policy"], "tf"), tmp_path / "m")
    arguments = (
        "export",
        tmp_path / "m",
        "--format",
        "ONNX",
        "--out",
        tmp_path / "m.onnx",
        "--backend",
        "numpy",
    )
    status, out, err = cli(*arguments, "--json")
    assert (status, err) == (0, "")
    assert json.loads(out)["error"] < 1e-5
    good = (tmp_path / "m.onnx").read_bytes()
    monkeypatch.setattr(TorchOps, "tanh", lambda self, x: 1.001 * x.tanh())
    status, out, _ = cli(*arguments)
    assert status == 1
    assert "differs from the model in dist_inputs" in out
    assert (tmp_path / "m.onnx").read_bytes() == good
    assert sorted(os.listdir(tmp_path)) == ["m", "m.onnx"]


@pytest.mark.parametrize("format", ["onnx", "savedmodel", "c"])
@pytest.mark.parametrize(
    "files", [["notes.txt"], ["main.c"], ["variables/x.csv"], ["saved_model.pb", "assets/logo.png"]]
)
def test_a_folder_of_other_files_is_never_replaced(tmp_path, format, files):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError):
        twinrl.export(build({}), tmp_path, format)


def test_a_pipe_and_a_path_that_tensorflow_cannot_load_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileExistsError, match="is not a file"):
        twinrl.export(build({}), tmp_path / "pipe", "onnx")
    with pytest.raises(ValueError, match="cannot load a SavedModel"):
        twinrl.export(build({}), tmp_path / "try [1]" / "1", "savedmodel")


@pytest.mark.slow
@WITH_NATIVE_PIECES
def test_a_native_piece_exports_in_its_own_frameworks_formats(framework, tmp_path):
    from tests.core.graph.test_own_pieces import Pretrained

    model = twinrl.build({"encoder": Pretrained(framework=framework)}, VECTOR, THREE, framework)
    for format, writer in FORMATS.items():
        if writer == framework:
            assert twinrl.export(model, tmp_path / format, format).error < 1e-5
        else:
            with pytest.raises(twinrl.TwinRLError, match=f"encoder.net is native to {framework}"):
                twinrl.export(model, tmp_path / format, format)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["torch", "savedmodel"])
def test_a_full_disk_is_one_error_and_leaves_nothing(tmp_path, format):
    code = f"""
import resource, twinrl
from gymnasium.spaces import Discrete
model = twinrl.build({{}}, Discrete(99), Discrete(2), "numpy")
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try:
    twinrl.export(model, "out", {format!r})
except twinrl.TwinRLError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-B", "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, os.listdir(tmp_path)) == ("out: cannot be written: File too large.\n", [])


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "litert", "torch", "savedmodel"])
def test_only_an_earlier_unedited_export_is_replaced(tmp_path, format):
    model, path = build({"encoder": RAW, "head": "policy"}), tmp_path / "policy"
    twinrl.export(model, path, format)
    check_request(path, format, None, force=False)
    file = path / "saved_model.pb" if path.is_dir() else path
    edited = bytearray(file.read_bytes())
    edited[100] ^= 1
    file.write_bytes(edited)
    with pytest.raises(FileExistsError, match="--force"):
        twinrl.export(model, path, format)
    assert file.read_bytes() == edited


@pytest.mark.slow
def test_a_users_file_needs_force_and_a_models_own_files_are_never_written_over(cli, tmp_path):
    run = tmp_path / "run"
    twinrl.train(
        {"env": "CartPole-v1", "model": {"encoder": SMALL}, "algorithm": PPO, "steps": 1}, "torch", run
    )
    (notes := tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(run / "model" / "weights.safetensors")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    assert "--force" in cli("export", run, "--format", "onnx", "--out", notes)[2]
    own_files = [
        "model/weights.safetensors",
        "best/model.json",
        "checkpoint/state.json",
        "config.json",
        "../link",
    ]
    for format, name in [
        *(("onnx", name) for name in own_files),
        ("c", "model"),
        ("savedmodel", "checkpoint"),
    ]:
        assert (
            "belongs to a saved model"
            in cli("export", run, "--format", format, "--out", run / name, "--force")[2]
        )
    assert {file: file.read_bytes() for file in before} == before
    assert cli("export", run, "--format", "torch", "--out", notes, "--force")[0] == 0
    assert zipfile.ZipFile(notes).testzip() is None


@pytest.mark.slow
def test_litert_stores_its_tensors_in_the_listed_order_and_by_name(tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    model = build({"encoder": SMALL, "memory": {"type": "lstm", "size": 4}})
    done = twinrl.export(model, tmp_path / "p.tflite", "litert")
    interpreter = Interpreter(model_path=str(done.path))
    assert [each["name"] for each in interpreter.get_input_details()] == list(done.inputs)
    assert [each["name"] for each in interpreter.get_output_details()] == list(done.outputs)

    inputs = {
        name: np.float32(index + normal(1, *shape))
        for index, (name, (_, shape)) in enumerate(done.inputs.items())
    }
    interpreter.allocate_tensors()
    for details, x in zip(interpreter.get_input_details(), inputs.values(), strict=True):
        interpreter.set_tensor(details["index"], x)
    interpreter.invoke()
    by_name = open_export(done)(inputs)
    for details, name in zip(interpreter.get_output_details(), done.outputs, strict=True):
        assert_allclose(interpreter.get_tensor(details["index"]), by_name[name], atol=1e-6)


@pytest.mark.slow
def test_onnx_asks_for_no_newer_runtime_than_its_opset_does_and_is_in_the_listed_order(tmp_path):
    import onnx

    done = twinrl.export(build({"encoder": SMALL}), tmp_path / "p.onnx", "onnx")
    file = onnx.load(done.path)
    onnx.checker.check_model(file)
    assert file.ir_version == onnx.helper.find_min_ir_version_for(file.opset_import) == 9
    assert [each.name for each in file.graph.output] == list(done.outputs)
