import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from scipy.special import softmax

import twinrl
from tests.models import RAW, THREE, VECTOR, build, call, normal

LOWEST = np.finfo(np.float64).min


def linear(weights, name, x):
    return x @ weights[f"{name}.kernel"] + weights[f"{name}.bias"]


def test_with_atoms_dueling_combines_the_logits_before_the_softmax(backend):
    head = {
        "type": "q",
        "dueling": True,
        "num_atoms": 4,
        "v_min": -1,
        "v_max": 2,
        "hidden": [5],
        "layer_norm": True,
    }
    model, x = build({"encoder": RAW, "head": head}, backend=backend), normal(2, 4)
    w = twinrl.get_weights(model)

    def stream(name):
        h = linear(w, f"{name}.hidden.0", x)
        h = (h - h.mean(1, keepdims=True)) / np.sqrt(h.var(1, keepdims=True) + 1e-5)
        h = h * w[f"{name}.hidden.0.norm.scale"] + w[f"{name}.hidden.0.norm.offset"]
        return linear(w, f"{name}.output", np.maximum(h, 0))

    advantages = stream("head.q").reshape(2, 3, 4)
    logits = stream("head.value")[:, None] + advantages - advantages.mean(1, keepdims=True)
    outputs = call(model, x)
    assert_allclose(outputs["atom_logits"], logits)
    assert_allclose(outputs["q_values"], softmax(logits, -1) @ [-1, 0, 1, 2])


def test_noisy_layers_are_the_papers(backend):
    spec = {"encoder": RAW, "head": {"type": "q", "noisy": True, "sigma0": 0.4}}
    assert_allclose(
        twinrl.get_weights(twinrl.build(spec, VECTOR, THREE, backend))["head.q.output.kernel_sigma"], 0.2
    )
    model, x, z = build(spec, backend=backend), normal(2, 4), normal(7, seed=1)
    w = {name.removeprefix("head.q.output."): value for name, value in twinrl.get_weights(model).items()}
    before, after = np.split(np.sign(z) * np.sqrt(np.abs(z)), [4])
    expected = (
        x @ (w["kernel"] + w["kernel_sigma"] * np.outer(before, after)) + w["bias"] + w["bias_sigma"] * after
    )
    assert_allclose(call(model, x, training=True, noise={"head.q.output.factors": z})["q_values"], expected)
    assert_allclose(call(model, x)["q_values"], x @ w["kernel"] + w["bias"])
    assert not np.allclose(*(call(model, x, training=True)["q_values"] for _ in range(2)))


def test_parametric_q_scores_each_candidate_and_masks_the_padding(backend):
    space = spaces.Dict(items=spaces.Sequence(spaces.Box(-9, 9, (2,))), state=VECTOR)
    head = {"type": "parametric_q", "candidates_key": "items", "hidden": [3], "dueling": True}
    model = build({"encoder": RAW, "head": head}, space, spaces.Discrete(4), backend)
    w, state, items = twinrl.get_weights(model), normal(1, 4), normal(2, 2, seed=1)

    def stream(name, x):
        return linear(w, f"{name}.output", np.maximum(linear(w, f"{name}.hidden.0", x), 0))[:, 0]

    advantages = stream("head.q", np.c_[state.repeat(2, 0), items])
    outputs = twinrl.predict(model, {"items": [items], "state": state})
    assert_allclose(
        outputs["q_values"][0],
        [*(stream("head.value", state) + advantages - advantages.mean()), LOWEST, LOWEST],
    )
    assert twinrl.Policy(model).act({"items": items, "state": state[0]}) == advantages.argmax()
    assert np.isfinite(twinrl.predict(model, {"items": [()], "state": state})["value"]).all()


def test_dueling_combines_each_quantile_and_the_q_value_is_their_mean(backend):
    model = build({"encoder": RAW, "head": {"type": "q", "dueling": True, "quantiles": 4}}, backend=backend)
    w, x = twinrl.get_weights(model), normal(1, 4)
    value = linear(w, "head.value.output", x)
    advantages = linear(w, "head.q.output", x).reshape(3, 4)
    quantiles = value + advantages - advantages.mean(0)
    outputs = call(model, x, action_mask=[[1, 0, 1]])
    assert_allclose(outputs["quantiles"][0], quantiles)
    assert_allclose(outputs["q_values"][0], np.where([1, 0, 1], quantiles.mean(1), LOWEST))
    assert_allclose(outputs["value"], value.mean())


def test_quantiles_go_neither_with_atoms_nor_with_a_route_that_has_another_number():
    with pytest.raises(twinrl.SpecError, match=r"head: give quantiles \(QR-DQN\) or num_atoms"):
        build({"head": {"type": "q", "quantiles": 4, "num_atoms": 4}})
    routes = [{"type": "q", "quantiles": 4}, {"type": "q"}]
    with pytest.raises(twinrl.SpecError, match="quantiles differs from that of route 0"):
        build({"head": {"type": "routed", "tag": {"index": 0}, "routes": routes}})
