import numpy as np
from numpy.testing import assert_allclose
from scipy import linalg, special

from tests.models import normal
from twinrl.core.model import elementary
from twinrl.numpy_backend.ops import NumpyOps


def test_lgamma_in_float32_is_scipys():
    x = np.float32([1e-6, 0.5, 1, 1.5, 2, 2.999, 3, 7, 400, 1e9])
    assert_allclose(elementary.lgamma(NumpyOps("float32"), x), special.gammaln(np.float64(x)), 1e-6, 1e-6)


def test_forward_substitution_is_scipys():
    lower, b = np.tril(normal(2, 4, 4)) + 3 * np.eye(4), normal(2, 4, seed=1)
    expected = [
        linalg.solve_triangular(matrix, row, lower=True) for matrix, row in zip(lower, b, strict=True)
    ]
    assert_allclose(elementary.solve_triangular(NumpyOps("float64"), lower, b), expected)
