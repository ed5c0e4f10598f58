import numpy as np
import pytest
from numpy.testing import assert_allclose

from twinrl.core.graph.initializers import Initializer


@pytest.mark.parametrize("shape", [(6, 3), (3, 6), (2, 2, 3, 4)])
def test_orthogonal_with_a_gain(shape):
    matrix = Initializer(gain=2).draw(np.random.default_rng(0), shape).reshape(-1, shape[-1])
    assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2)


@pytest.mark.parametrize(
    ("name", "variance"),
    [
        ("xavier_uniform", 2 / 900),
        ("glorot_normal", 2 / 900),
        ("he_normal", 2 / 300),
        ("lecun_uniform", 1 / 300),
        ("fan_in_uniform", 1 / 900),
        ("normc", 1 / 300),
    ],
)
def test_initialisers_have_their_variance(name, variance):
    assert_allclose(
        Initializer(type=name).draw(np.random.default_rng(0), (300, 600)).var(), variance, rtol=0.02
    )
