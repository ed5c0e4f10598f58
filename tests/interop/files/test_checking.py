"""`twinrl parity MODEL --against FILE`."""

import json

import numpy as np
import onnx
import pytest
import tensorflow as tf
from gymnasium import spaces
from onnx import helper, numpy_helper

import twinrl

CARTPOLE = spaces.Box(-np.inf, np.inf, (4,)), spaces.Discrete(2)
LINEAR = {"encoder": {"type": "stack", "layers": []}, "head": {"output_init": "normal"}}


@pytest.fixture
def against(cli, tmp_path):
    def check(model, file, *flags):
        twinrl.save(model, tmp_path / "model")
        status, out, err = cli("parity", tmp_path / "model", "--against", file, *flags)
        return status, out + err

    return check


def linear(observations=CARTPOLE[0], actions=CARTPOLE[1]):
    model = twinrl.build(LINEAR, observations, actions, "numpy")
    return model, twinrl.get_weights(model)["head.policy.output.kernel"]


def write_onnx(path, kernel, shape, last="Identity", further_inputs=(), dtype=onnx.TensorProto.FLOAT):
    """Someone's own file: `last(flatten(x) @ kernel)`."""
    nodes = [
        helper.make_node("Cast", ["x"], ["floats"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Reshape", ["floats", "rows"], ["flat"]),
        helper.make_node("MatMul", ["flat", "kernel"], ["scores"]),
        helper.make_node(last, ["scores"], ["y"], **({"axis": 1} if last == "ArgMax" else {})),
    ]
    inputs = [helper.make_tensor_value_info(name, dtype, shape) for name in ("x", *further_inputs)]
    weights = {"kernel": kernel.astype(np.float32), "rows": np.array([-1, len(kernel)])}
    initializers = [numpy_helper.from_array(x, name) for name, x in weights.items()]
    graph = helper.make_graph(nodes, "own", inputs, [onnx.ValueInfoProto(name="y")], initializers)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


@pytest.mark.parametrize(
    ("shape", "last", "quantity"),
    [
        (["batch", 4], "Identity", "dist_inputs"),
        ([1, 4], "Softmax", "probabilities"),
        ([5, 1, 4], "LogSoftmax", "log-probabilities"),
        ([4], "ArgMax", "action"),
    ],
)
def test_someones_onnx_file_is_matched_by_shape(against, tmp_path, shape, last, quantity):
    model, kernel = linear()
    status, text = against(
        model, write_onnx(tmp_path / "p.onnx", kernel, shape, last), "--env", "CartPole-v1"
    )
    assert status == 0, text
    assert f"{quantity} (its y)" in text and "The file's input x is given obs." in text
    status, text = against(model, write_onnx(tmp_path / "p.onnx", -kernel, shape, last), "--json")
    assert (status, json.loads(text)["first_difference"]) == (1, "the output y")


def test_the_actions_that_a_files_scores_lead_to_are_compared(against, tmp_path):
    model, kernel = linear()
    _, text = against(model, write_onnx(tmp_path / "p.onnx", -kernel, ["batch", 4]), "--json")
    rows = [(row["quantity"], row["ok"]) for row in json.loads(text)["comparisons"]]
    assert rows == [("dist_inputs (its y)", False), ("action (from its y)", False)]


def test_an_output_that_has_no_counterpart_is_refused_by_name(against, tmp_path):
    model, kernel = linear()
    file = onnx.load(write_onnx(tmp_path / "p.onnx", kernel, ["batch", 4]))
    file.graph.output.append(onnx.ValueInfoProto(name="flat"))
    onnx.save(file, tmp_path / "p.onnx")
    status, text = against(model, tmp_path / "p.onnx")
    assert (status, "output flat cannot be paired" in text, "The rest agrees: y" in text) == (2, True, True)


def test_a_q_heads_probabilities_must_fit_one_temperature(against, tmp_path):
    model = twinrl.build(LINEAR | {"head": "q"}, *CARTPOLE, "numpy")
    kernel = twinrl.get_weights(model)["head.q.output.kernel"]
    for factor, wanted in (([2, 2], 0), ([2, 2.01], 1), ([-2, -2], 1)):
        file = onnx.load(write_onnx(tmp_path / "p.onnx", kernel * factor, ["batch", 4], "Softmax"))
        file.graph.node[-1].output[0] = file.graph.output[0].name = "probabilities"
        onnx.save(file, tmp_path / "p.onnx")
        status, text = against(model, tmp_path / "p.onnx")
        assert status == wanted, text
        assert wanted or "at the temperature 0.5." in text


def test_means_that_are_not_clipped_to_the_bounds_pass(against, tmp_path):
    model, kernel = linear(actions=spaces.Box(-0.1, 0.1, (2,)))
    assert against(model, write_onnx(tmp_path / "p.onnx", kernel, ["batch", 4]))[0] == 0


def test_an_image_may_have_its_channels_elsewhere_and_a_missing_scale_is_named(against, tmp_path):
    model, kernel = linear(spaces.Box(0, 255, (4, 5, 3), np.uint8))
    kernel = kernel.reshape(4, 5, 3, 2).transpose(2, 0, 1, 3).reshape(60, 2)
    status, text = against(model, write_onnx(tmp_path / "p.onnx", kernel / 255, ["batch", 3, 4, 5]))
    assert (status, "with its channels first" in text) == (0, True)
    status, text = against(model, write_onnx(tmp_path / "p.onnx", kernel, ["batch", 3, 4, 5]))
    assert (status, "divided by 255" in text) == (1, True)


def test_someones_litert_file_with_no_signature(against, tmp_path):
    model, kernel = linear()
    for factor, wanted in ((1, 0), (1.001, 1)):
        function = tf.function(lambda x, factor=factor: x @ (factor * kernel), autograph=False)
        graph = function.get_concrete_function(tf.TensorSpec((1, 4)))
        (tmp_path / "p.bin").write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([graph]).convert())
        assert against(model, tmp_path / "p.bin")[0] == wanted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "spec", "options"),
    [
        ("onnx", {"memory": {"type": "lstm", "size": 4, "prev_actions": 1}}, {"action_mask": True}),
        (
            "litert",
            {"memory": {"type": "gru", "size": 4}, "value_tower": "separate"},
            {"action_only": True, "sample": True},
        ),
        ("litert", {"head": {"type": "q", "dueling": True}}, {"temperature": 0.5}),
    ],
)
def test_twinrls_own_files_pass_and_another_models_do_not(against, tmp_path, format, spec, options):
    model, other = (twinrl.build(spec, *CARTPOLE, "numpy", seed=seed) for seed in (0, 1))
    twinrl.export(model, tmp_path / "policy", format, **options)
    status, text = against(model, tmp_path / "policy")
    assert (status, "(its " in text) == (0, False), text
    assert against(other, tmp_path / "policy")[0] == 1


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: write_onnx(path, np.ones((5, 2)), ["n", 5]), "x [?, 5] matches no input of the model"),
        (
            lambda path: write_onnx(path, np.ones((4, 2)), ["n", 4], further_inputs=["h"]),
            "only names can tell",
        ),
        (
            lambda path: write_onnx(path, np.ones((4, 7)), ["n", 4]),
            "The file gives y [?, 7]. The model gives action",
        ),
        (lambda path: write_onnx(path, np.ones((4, 1)), ["n", 4]), "none of its outputs"),
        (
            lambda path: write_onnx(path, np.ones((4, 2)), ["n", 4], dtype=onnx.TensorProto.INT8),
            "cannot hold",
        ),
        (lambda path: write_onnx(path, np.ones((4, 2)), [10**6, 4]), "over the limit"),
        (lambda path: write_onnx(path, np.ones((7, 2)), ["n", 4]), "cannot run a batch"),
        (
            lambda path: path.write_bytes(write_onnx(path, np.ones((4, 2)), [4]).read_bytes()[:99]),
            "cannot load it",
        ),
        (lambda path: path.write_bytes(b"\0\0\0\0TFL3 and no more"), "LiteRT cannot load it"),
        (lambda path: path.write_bytes(b""), "neither an ONNX file nor a LiteRT file"),
        (lambda path: None, "no such file"),
    ],
)
def test_a_file_that_cannot_be_matched_is_refused(against, tmp_path, write, message):
    write(tmp_path / "p.onnx")
    status, text = against(linear()[0], tmp_path / "p.onnx")
    assert (status, message in text, "p.onnx: " in text) == (2, True, True), text


def test_what_does_not_go_with_the_flag_is_refused(against, cli, tmp_path):
    (tmp_path / "spec.yaml").write_text("{}")
    assert "needs a saved model" in cli("parity", tmp_path / "spec.yaml", "--against", "p.onnx")[2]
    assert "--dtype does not go with" in against(linear()[0], "p.onnx", "--dtype", "float64")[1]
