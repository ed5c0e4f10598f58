"""Columns that count or label the rows are no features, and codes are categories."""

import numpy as np
import pytest

from twinrl.offline import read_log

ROWS = 1200
RNG = np.random.default_rng(0)


def features_of(name, values, **options):
    log = {name: values, "action": np.arange(ROWS) % 2, "reward": np.ones(ROWS)}
    return read_log(log, **options).schema.features


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("request_id", np.arange(ROWS) + 10**12),
        ("requestId", RNG.integers(10**15, size=ROWS)),
        ("row", RNG.permutation(ROWS)),
        ("ticket", RNG.integers(1, 9, ROWS).cumsum()),
        ("created", 1_700_000_000 + RNG.integers(9, size=ROWS).cumsum()),
        ("newest_first", np.arange(ROWS)[::-1] * 10),
    ],
)
def test_a_counter_is_no_feature_unless_it_is_asked_for(name, values):
    assert not features_of(name, values)
    assert features_of(name, values, features=[name])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("income", RNG.choice(10**6, ROWS, replace=False)),
        ("age", np.sort(RNG.integers(18, 90, ROWS))),
        ("paid", RNG.integers(200, size=ROWS)),
        ("fluid_id", RNG.normal(size=ROWS)),
    ],
)
def test_a_measurement_stays_a_number(name, values):
    (feature,) = features_of(name, values)
    assert feature.categories is None


@pytest.mark.parametrize("name", ["shop_id", "shopId", "ZIP", "postal code"])
def test_whole_numbers_that_are_named_like_codes_are_categories(name):
    (feature,) = features_of(name, 10**9 + np.arange(ROWS) % 150)
    assert len(feature.categories) == 150
