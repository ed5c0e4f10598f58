from gymnasium import spaces
from numpy.testing import assert_array_equal

from tests.models import RAW, VECTOR, build, call, gradients, normal


def test_a_separate_tower_keeps_the_values_gradient_out_of_the_policy(framework):
    model = build({"value_tower": "separate", "memory": {"type": "gru", "size": 3}}, backend=framework)
    found = gradients(model, lambda model: model(normal(2, 3, 4))["value"])
    reached = {name for name, gradient in found.items() if gradient.any()}
    assert reached == {name for name in found if name.startswith(("value_tower.", "head.value."))}


def test_with_no_output_layer_the_encoder_gives_the_scores(backend):
    model = build(
        {"encoder": RAW, "head": {"type": "q", "output_layer": False}}, VECTOR, spaces.Discrete(4), backend
    )
    assert_array_equal(call(model, [[1.0, 2, 0, 1]])["q_values"], [[1, 2, 0, 1]])
