"""A user's own memory."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from scipy.special import expit

import twinrl
from examples.min_gru import MinGru
from tests.models import RAW, THREE, VECTOR, build, call, normal
from tests.parity.catalogue_towers import ENTRIES
from tests.training.cases import DQN, SMALL
from twinrl.core.specs.documents import read_document

EXAMPLE = Path(__file__).parents[3] / "examples/training/ppo-min-gru.yaml"
NUMBER = spaces.Box(-99, 99, (1,))


class RunningSum(twinrl.Memory):
    layers: tuple[str, ...] = ()

    def build(self, scope, inputs):
        prepare, _ = scope.stack("prepare", self.layers, (inputs,))

        def step(call, x, state):
            total = state["total"] + prepare(call, x)
            return total, {"total": total}

        return step, {"total": (inputs,)}


def summing(backend, *layers, **options):
    spec = {"encoder": RAW, "memory": {"type": RunningSum, "size": 1, "layers": layers}, "head": None}
    return twinrl.build(spec | options, NUMBER, THREE, backend)


@pytest.mark.parametrize("run", [call, twinrl.predict])
def test_a_step_gets_starts_and_padding(backend, run):
    outputs = run(
        summing(backend),
        np.float32([[1, 2, 3, 4], [5, 6, np.nan, np.nan]])[..., None],
        state={"memory.total": np.float32([[10], [20]])},
        episode_start=np.array([[0, 0, 1, 0], [0, 0, 1, 0]], bool),
        lengths=np.array([4, 2]),
    )
    assert_allclose(outputs["features"][..., 0], [[11, 13, 3, 7], [25, 31, 0, 0]])
    assert_allclose(outputs["state"]["memory.total"], [[7], [31]])


def test_each_step_gets_its_own_dropout(backend):
    keep = np.float32([0.9, 0.1, 0.9, 0.1, 0.9, 0.9]).reshape(6, 1, 1)
    model = summing(backend, "dropout")
    outputs = call(model, np.ones((2, 3, 1)), training=True, noise={"memory.prepare.0.keep": keep})
    assert_allclose(outputs["features"][..., 0], [[2, 2, 4], [0, 2, 4]])


@pytest.mark.slow
def test_a_step_draws_its_dropout_inside_a_graph():
    import tensorflow as tf

    model = summing("tf", "dropout")
    signature = [tf.TensorSpec([None, None, 1])]
    graph = tf.function(lambda obs: model(obs, training=True)["features"], input_signature=signature)
    added = np.diff(graph(tf.ones((1, 64, 1))).numpy().ravel())
    assert set(added) == {0, 2}


def test_min_gru_follows_the_paper(backend):
    model = build({"encoder": RAW, "memory": {"type": MinGru, "size": 3}, "head": None}, backend=backend)
    weights = twinrl.get_weights(model)
    obs = normal(2, 5, 4)
    z = expit(obs @ weights["memory.gate_0.kernel"] + weights["memory.gate_0.bias"])
    candidate = obs @ weights["memory.candidate_0.kernel"] + weights["memory.candidate_0.bias"]
    # The paper's parallel form: h is a sum of the candidates, each decayed by the gates since.
    decay = np.cumprod(1 - z, axis=1)
    assert_allclose(call(model, obs)["features"], decay * np.cumsum(z * candidate / decay, axis=1))


@pytest.mark.slow
def test_the_example_trains(framework, cli, tmp_path):
    status, _, err = cli("train", EXAMPLE, "--backend", framework, "--steps", 1024, "--out", tmp_path / "run")
    assert status == 0, err
    model = twinrl.load(tmp_path / "run", backend="numpy")
    assert model.spec.memory.type == read_document(EXAMPLE)["model"]["memory"]["type"]
    assert twinrl.get_weights(model)["memory.gate_0.bias"].any()


@pytest.mark.slow
def test_dqn_trains_a_step_with_dropout_alike_on_both_frameworks():
    model = {"encoder": SMALL, "memory": ENTRIES["own memory"][0]["memory"]}
    config = {
        "env": "CartPole-v1",
        "model": model,
        "algorithm": DQN | {"sequence_length": 4},
        "steps": 40,
        "evaluation": False,
    }
    on_torch, on_tf = (
        twinrl.get_weights(twinrl.train(config | {"dtype": "float64"}, backend, progress=False))
        for backend in ("torch", "tf")
    )
    assert on_torch["memory.cell.0.bias"].any()
    for name, weight in on_torch.items():
        assert_allclose(on_tf[name], weight, atol=1e-7, err_msg=name)


def test_batch_norm_in_a_step_must_be_frozen(backend):
    with pytest.raises(twinrl.SpecError, match=r"memory: memory\.prepare\.0 keeps running statistics"):
        summing(backend, "batch_norm")
    frozen = summing(backend, "batch_norm", freeze=["memory"])
    features = call(frozen, np.ones((1, 2, 1)), training=True)["features"]
    assert_allclose(features.ravel(), [1, 2], rtol=1e-4)


def keep(call, x, state):
    return x, state


@pytest.mark.parametrize(
    ("build_step", "message"),
    [
        (lambda scope: keep, "must return a function"),
        (lambda scope: (keep, {}), "at least one entry"),
        (lambda scope: (keep, {"started": ()}), "Rename yours"),
        (lambda scope: (keep, {"H": (2,)}), "lower-case"),
        (lambda scope: (keep, {"h": (0,)}), "holds nothing"),
        (lambda scope: (scope.native("net", (4,), torch=list), {"h": (2,)}), "native piece"),
        (lambda scope: (lambda call, x, state: x, {"h": (2,)}), r"the keys \['h'\]"),
        (lambda scope: (lambda call, x, state: (x[:, :1], state), {"h": (2,)}), r"\(4,\), but .* \(1,\)"),
        (lambda scope: (lambda call, x, state: (x, {"h": x}), {"h": (2,)}), r"state\['h'\]"),
    ],
)
def test_a_wrong_memory_is_refused(build_step, message):
    class Wrong(twinrl.Memory):
        def build(self, scope, inputs):
            return build_step(scope)

    with pytest.raises(twinrl.SpecError, match=f"^memory.*{message}"):
        twinrl.build({"encoder": RAW, "memory": {"type": Wrong, "size": 4}}, VECTOR, THREE, "numpy")
