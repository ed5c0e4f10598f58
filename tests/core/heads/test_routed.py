import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl
from tests.models import RAW, THREE, VECTOR, build, call, gradients, normal


def test_dueling_centres_the_advantages(backend):
    model = twinrl.build({"encoder": RAW, "head": {"type": "q", "dueling": True}}, VECTOR, THREE, backend)
    biases = {"head.q.output.bias": [1, 2, 6], "head.value.output.bias": [10]}
    twinrl.set_weights(model, biases, only=list(biases))
    outputs = call(model, np.zeros((1, 4)))
    assert_allclose(outputs["q_values"], [[8, 9, 13]])
    assert_allclose(outputs["value"], [10])


ROUTES = {0: {"hidden": [3]}, 1: {}, 5: {"hidden": [2, 2]}}


ROUTED = {"head": {"type": "routed", "tag": {"index": -1}, "routes": ROUTES}}


def tagged(*tags):
    return np.c_[normal(len(tags), 3), tags]


def test_each_row_equals_its_own_route_run_alone(backend):
    model, x = build(ROUTED, action_space=VECTOR, backend=backend), tagged(0, 1, 0, 5)
    outputs, weights = call(model, x), twinrl.get_weights(model)
    for row, tag in enumerate([0, 1, 0, 5]):
        alone = build({"head": ROUTES[tag]}, action_space=VECTOR)
        twinrl.set_weights(
            alone, {n: weights[n.replace("head.", f"head.routes.{tag}.")] for n in twinrl.get_weights(alone)}
        )
        for key, value in call(alone, x[row : row + 1]).items():
            assert_allclose(outputs[key][row], value[0])


def test_a_route_with_no_rows_gets_a_zero_gradient(framework):
    model = build(ROUTED, backend=framework)
    found = gradients(model, lambda model: model(tagged(0, 5))["value"])
    assert all(np.all(gradient == 0) for name, gradient in found.items() if ".routes.1." in name)
    assert all(found[name].any() for name in ("encoder.layers.0.kernel", "head.routes.5.value.output.kernel"))


@pytest.mark.parametrize("tag", [2.0, 0.5])
def test_an_unknown_tag_is_named_with_its_row(backend, tag):
    model = build(ROUTED, backend=backend)
    for run in (model, lambda x: twinrl.predict(model, x)):
        with pytest.raises(
            twinrl.TwinRLError, match=f"row 1 holds {tag}; expected the tag of a route: 0, 1, 5"
        ):
            run(tagged(0, tag))


def test_the_tag_is_read_before_preprocessing_and_even_if_the_encoder_ignores_it():
    shifted = build({**ROUTED, "preprocessors": [{"type": "shift", "by": 0.25}]})
    assert call(shifted, tagged(0, 1))["value"].shape == (2,)
    head = {"type": "routed", "tag": {"key": "task"}, "routes": [{}, {}]}
    encoder = {"type": "multi_input", "inputs": {"task": "ignore"}}
    model = build({"encoder": encoder, "head": head}, spaces.Dict(task=spaces.Discrete(2), x=VECTOR))
    assert twinrl.get_weights(model)["head.routes.0.value.output.kernel"].shape == (4, 1)
    assert np.ptp(call(model, {"task": [0, 1], "x": np.ones((2, 4))})["value"]) > 0


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        ([{"type": "q"}, {}], "one type of head"),
        ([{"type": "q"}, {"type": "q", "num_atoms": 3}], "num_atoms differs"),
        ({0: {}, "0": {}}, "given twice"),
    ],
)
def test_routes_must_share_their_outputs(routes, message):
    with pytest.raises(twinrl.SpecError, match=message):
        build({"head": {"type": "routed", "tag": {"index": 0}, "routes": routes}})


def test_tags_that_the_float_type_cannot_tell_apart_are_refused():
    spec = {"head": {"type": "routed", "tag": {"index": 0}, "routes": {2**24: "q", 2**24 + 1: "q"}}}
    with pytest.raises(twinrl.TwinRLError, match="cannot tell tags"):
        twinrl.predict(build(spec, spaces.Box(0, 2**30, (1,), np.int64), dtype="float32"), [[2**24]])
