"""Gradients through a maximum, where XLA works its input out a second time."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from jax import numpy as jnp
from numpy.testing import assert_allclose

import twinrl
from twinrl.jax_backend import extremes


@pytest.mark.slow
def test_a_compiled_max_pool_of_a_set_loses_no_gradient():
    element = {
        "type": "stack",
        "layers": [{"type": "dense", "units": 16, "activation": "tanh"}, "batch_norm"],
    }
    spec = {"encoder": {"type": "set", "max_length": 3, "pool": "max", "element": element}, "head": None}
    model = twinrl.build(
        spec, spaces.Sequence(spaces.Box(-2, 2, (4,)), stack=True), spaces.Discrete(2), "torch"
    )
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=x.shape) for name, x in twinrl.get_weights(model).items()}
    twinrl.set_weights(model, {name: 1 + x**2 if "variance" in name else x for name, x in weights.items()})
    report = twinrl.check_parity(model, twinrl.convert(model, "jax"))
    assert report.ok, report


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [None, (), 0, -1, (0, 2)])
def test_values_and_gradients_are_jaxs_own_with_ties_and_any_axes(axis, keepdims):
    x = jnp.asarray(np.random.default_rng(0).integers(3, size=(2, 3, 4)), jnp.float32)
    found, backward = jax.vjp(lambda x: extremes.largest(x, axis, keepdims), x)
    expected, own_backward = jax.vjp(lambda x: jnp.max(x, axis, keepdims=keepdims), x)
    assert found.shape == expected.shape
    assert_allclose(found, expected)
    assert_allclose(backward(1 + expected), own_backward(1 + expected), rtol=1e-6)


def test_a_number_beside_a_tensor_keeps_its_type():
    x = jnp.array([-1, 0, 2], jnp.float16)
    assert extremes.maximum(x, 0.0).dtype == jnp.float16
    assert extremes.minimum(x.astype(jnp.int32), 1).tolist() == [-1, 0, 1]
    assert jax.grad(lambda x: extremes.maximum(x, 0).sum())(x).tolist() == [0, 0.5, 1]
    assert jax.grad(lambda x: extremes.minimum(0, x).sum())(x).tolist() == [1, 0.5, 0]
