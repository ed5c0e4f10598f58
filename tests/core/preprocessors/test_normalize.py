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
