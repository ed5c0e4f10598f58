"""A squashed Gaussian over a `Box` of which only some components have a range."""

import numpy as np
from gymnasium import spaces
from numpy.testing import assert_allclose
from scipy import stats

import twinrl

BOX = spaces.Box(np.float32([16, 7, -np.inf]), np.float32([30, 7, np.inf]))
MEAN, LOG_STD, NOISE = np.array([0.3, 5.0, -2.0]), np.array([-0.5, 1.0, 0.2]), np.array([[0.4, 1.0, -1.5]])


def test_an_unbounded_component_is_plain_and_a_fixed_one_counts_for_nothing(backend):
    model = twinrl.build({"head": {"distribution": "squashed_gaussian"}}, spaces.Discrete(2), BOX, backend)
    dist = twinrl.distribution(model, {"dist_inputs": np.float32([[*MEAN, *LOG_STD]])})
    x = MEAN + np.exp(LOG_STD) * NOISE[0]
    density = stats.norm.logpdf(x, MEAN, np.exp(LOG_STD))
    expected = density[0] - np.log(7 * (1 - np.tanh(x[0]) ** 2)) + density[2]

    action, log_prob = dist.sample_and_log_prob(noise=NOISE)
    assert_allclose(action, [[23 + 7 * np.tanh(x[0]), 7, x[2]]], rtol=1e-5)
    assert_allclose(log_prob, [expected], rtol=1e-5)
    assert_allclose(dist.log_prob(action), [expected], rtol=1e-4)

    moved = twinrl.distribution(model, {"dist_inputs": np.float32([[*MEAN + np.array([0, 3, 0]), *LOG_STD]])})
    assert_allclose(dist.kl(moved), [0], atol=1e-6)
