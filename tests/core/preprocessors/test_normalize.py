import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl
from tests.models import RAW, THREE, VECTOR, normal


def test_the_normaliser_changes_only_when_told_and_is_saved(backend, tmp_path):
    space = spaces.Dict(x=VECTOR, image=spaces.Box(0, 255, (1, 1, 1), np.uint8))
    model = twinrl.build(
        {"preprocessors": ["normalize"], "encoder": RAW, "head": None}, space, THREE, backend
    )
    x = 5 + 3 * normal(40, 4)
    obs = {"x": x, "image": np.full((40, 1, 1, 1), 255)}
    model(obs, training=True)
    assert twinrl.get_weights(model)["preprocessors.0.x.count"] == 0
    for rows in (slice(0, 1), slice(1, 25), slice(25, 40)):
        twinrl.update_statistics(model, {key: value[rows] for key, value in obs.items()})
    twinrl.save(model, tmp_path / "m")
    found = twinrl.predict(twinrl.load(tmp_path / "m", "numpy"), obs)["features"]
    assert_allclose(found, np.c_[np.ones(40), (x - x.mean(0)) / x.std(0)], atol=1e-5)


def test_a_frozen_normaliser_stays_and_a_nan_changes_nothing():
    frozen = twinrl.build(
        {"preprocessors": ["normalize"], "freeze": ["preprocessors"]}, VECTOR, THREE, "numpy"
    )
    twinrl.update_statistics(frozen, normal(3, 4))
    model = twinrl.build({"preprocessors": ["normalize"]}, VECTOR, THREE, "numpy")
    with pytest.raises(twinrl.TwinRLError, match="holds nan"):
        twinrl.update_statistics(model, np.full((1, 4), np.nan))
    assert [twinrl.get_weights(each)["preprocessors.0.count"] for each in (frozen, model)] == [0, 0]


def normalizer(backend="numpy", **options):
    spec = {"preprocessors": [{"type": "normalize", **options}], "encoder": RAW, "head": None}
    return twinrl.build(spec, VECTOR, THREE, backend)


def test_nothing_is_clipped_until_there_are_statistics(backend):
    model, far = normalizer(backend), np.full((1, 4), 1000.0)
    assert_allclose(twinrl.predict(model, far)["features"], far)
    twinrl.update_statistics(model, normal(40, 4))
    assert_allclose(twinrl.predict(model, far)["features"], 10)


def test_with_no_epsilon_tiny_values_are_standardised_and_a_constant_gives_zero(backend):
    model = normalizer(backend, epsilon=0)
    x = np.c_[1e-9 * normal(50, 3), np.full(50, 0.1)]
    twinrl.update_statistics(model, x)
    found = twinrl.predict(model, x + np.array([0, 0, 0, 5]))["features"]
    assert_allclose(found, np.c_[(x[:, :3] - x[:, :3].mean(0)) / x[:, :3].std(0), np.zeros(50)], atol=1e-5)


@pytest.mark.parametrize("row", [0, 700])
@pytest.mark.parametrize("batch", [256, 1024])
def test_one_wild_reading_does_not_ruin_the_statistics(row, batch):
    model, x = normalizer(), normal(1024, 4)
    x[row, :2] = -9999
    for start in range(0, len(x), batch):
        twinrl.update_statistics(model, x[start : start + batch])
    weights = twinrl.get_weights(model)
    assert_allclose(weights["preprocessors.0.mean"], 0, atol=0.1)
    assert_allclose(np.sqrt(weights["preprocessors.0.variance"]), 1, atol=0.25)


def test_a_lasting_change_is_no_outlier():
    model, x = normalizer(), np.r_[normal(256, 4), 1e4 + normal(256, 4)]
    twinrl.update_statistics(model, x[:256])
    twinrl.update_statistics(model, x[256:])
    assert_allclose(twinrl.get_weights(model)["preprocessors.0.variance"], x.var(0), rtol=1e-5)
