"""Where the frameworks disagree, `Ops` gives one meaning."""

import numpy as np
import pytest
import scipy.special
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl
from tests.models import THREE, gradients
from twinrl.core.graph.activations import ACTIVATIONS

X = np.array([1e-3, 0.5, 1.0, 7.0, 30.0, 200.0])


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("lgamma", scipy.special.gammaln),
        ("digamma", scipy.special.digamma),
        ("erf", scipy.special.erf),
        ("sigmoid", scipy.special.expit),
        ("softplus", lambda x: np.logaddexp(0, x)),
        ("softmax", scipy.special.softmax),
        ("logsumexp", scipy.special.logsumexp),
        ("sin", np.sin),
        ("cos", np.cos),
    ],
)
def test_special_functions_match_scipy(ops, name, oracle):
    assert_allclose(ops.to_numpy(getattr(ops, name)(ops.asarray(X))), oracle(X), rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("name", sorted(set(ACTIVATIONS) - {"linear"}))
def test_activations_match_torch(ops, name):
    import torch

    x = np.array([-800.0, -3.0, -0.5, 0.0, 1.0, 4.0, 800.0])
    options = {"approximate": "tanh"} if name == "gelu_tanh" else {}
    expected = getattr(torch.nn.functional, name.removesuffix("_tanh"))(torch.tensor(x), **options).numpy()
    assert_allclose(ops.to_numpy(ACTIVATIONS[name](ops, ops.asarray(x))), expected, rtol=1e-12, atol=1e-15)


def test_same_padding_puts_the_odd_row_last(ops):
    y = ops.conv2d(ops.asarray(np.ones((1, 4, 4, 1))), ops.asarray(np.ones((3, 3, 1, 1))), None, (2, 2), True)
    assert_allclose(ops.to_numpy(y)[0, ..., 0], [[9, 6], [6, 4]])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda ops, x: ops.minimum(x[:, 0], x[:, 1]), [0.5, 0.5]),
        (lambda ops, x: ops.maximum(x[:, 0], x[:, 1]), [0.5, 0.5]),
        (lambda ops, x: ops.max(x, 1), [0.5, 0.5]),
        (lambda ops, x: ops.clip(x, -1.0, 0.0), [1, 1]),
        (lambda ops, x: ops.relu(x), [0, 0]),
    ],
)
def test_gradients_at_ties(framework, function, expected):
    spec = {"encoder": {"type": "stack", "layers": [{"type": "dense", "units": 2}]}, "head": None}
    model = twinrl.build(spec, spaces.Box(-1, 1, (1,)), THREE, framework)
    ops = model.twinrl_runtime.ops
    found = gradients(model, lambda model: function(ops, model(np.zeros((1, 1)))["features"]))
    assert_allclose(found["encoder.layers.0.bias"], expected)
