"""`squashed_deterministic`, and `bounds` in place of the action space's."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl

PARTLY_BOUNDED = spaces.Box(np.float32([16, 7, -np.inf]), np.float32([30, 7, np.inf]))
WIDE = spaces.Box(-100, 100, (3,))
ITS_BOUNDS = [[16, 7, -np.inf], [30, 7, np.inf]]


def build(distribution, actions, backend="numpy"):
    return twinrl.build({"head": {"distribution": distribution}}, spaces.Discrete(2), actions, backend)


@pytest.mark.parametrize(("actions", "bounds"), [(PARTLY_BOUNDED, None), (WIDE, ITS_BOUNDS)])
def test_squashed_deterministic_by_hand(backend, actions, bounds):
    model = build({"type": "squashed_deterministic", "bounds": bounds}, actions, backend)
    dist = twinrl.distribution(model, {"dist_inputs": np.float32([[np.arctanh(0.5), 5, -2]])})
    assert_allclose(dist.mode(), [[26.5, 7, -2]], rtol=1e-6)
    assert_allclose(dist.log_prob(np.float32([[26.5, 7, -2]])), [0])
    assert np.asarray(dist.log_prob(np.float32([[25, 7, -2]]))) < -1e30
    assert model.plan.head.factors.noise_size == 0


@pytest.mark.parametrize(
    ("bounds", "box"), [(ITS_BOUNDS, PARTLY_BOUNDED), ([-2, 4], spaces.Box(-2, 4, (3,)))]
)
def test_bounds_act_as_those_of_the_space_would_and_are_saved(bounds, box, tmp_path):
    twinrl.save(build({"type": "squashed_gaussian", "bounds": bounds}, WIDE), tmp_path / "m")
    outputs, noise = {"dist_inputs": np.float32([[0.3, 5, -2, -0.5, 1, 0.2]])}, np.float32([[0.4, 1, -1.5]])
    found = twinrl.distribution(twinrl.load(tmp_path / "m", "numpy"), outputs).sample_and_log_prob(
        noise=noise
    )
    expected = twinrl.distribution(build("squashed_gaussian", box), outputs).sample_and_log_prob(noise=noise)
    assert_allclose(found[0], expected[0])
    assert_allclose(found[1], expected[1])


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ([1, -1], "no low above its high"),
        ([np.nan, 1], "no low above its high"),
        ([[0, 0], 1], "2 numbers for an action of 3"),
        ([[0, 0], [1, 1, 1]], "low has 2 numbers"),
        ([-np.inf, np.inf], "needs finite bounds"),
    ],
)
def test_wrong_bounds(bounds, message):
    with pytest.raises(twinrl.SpecError, match=message):
        build({"type": "squashed_deterministic", "bounds": bounds}, WIDE)


def test_the_normal_columns_of_the_noise():
    factors = build(None, spaces.Tuple([spaces.Discrete(2), WIDE])).plan.head.factors
    assert factors.noise_kinds().tolist() == ["gumbel"] * 2 + ["normal"] * 3
    assert build("deterministic", WIDE).plan.head.factors.noise_kinds().shape == (0,)
