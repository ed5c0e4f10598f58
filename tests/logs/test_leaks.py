"""A feature that was known only after the decision is refused."""

import numpy as np
import pytest

from twinrl.core.errors import FormatError
from twinrl.offline import read_log


def offers(rows=2000, seed=0):
    """Oslo wants coats and Rome hats. The logger offers the old a hat more often, and says so."""
    rng = np.random.default_rng(seed)
    city, age = rng.choice(["Oslo", "Rome"], rows), rng.integers(18, 90, rows)
    chance_of_hat = np.where(age > 50, 0.8, 0.2)
    hat = rng.random(rows) < chance_of_hat
    bought = rng.random(rows) < np.where(hat == (city == "Rome"), 0.4, 0.02)
    propensity = np.where(hat, chance_of_hat, 1 - chance_of_hat)
    action = np.where(hat, "hat", "coat")
    return {"city": city, "age": age, "action": action, "reward": bought * 1.0, "propensity": propensity}


LOG = offers()
PRICE = np.where(LOG["action"] == "hat", 20, 90)
NOISE = np.random.default_rng(1).uniform(0.8, 1.2, len(PRICE))


@pytest.mark.parametrize(
    "revenue",
    [
        PRICE * LOG["reward"],
        PRICE * NOISE * LOG["reward"],
        np.where(LOG["reward"], PRICE, np.nan),
        50 * NOISE * LOG["reward"],
    ],
    ids=["a price", "a varying price", "blank without a sale", "telling only beside the city"],
)
def test_an_outcome_is_refused_until_it_is_listed(revenue):
    log = LOG | {"revenue": revenue}
    with pytest.raises(FormatError, match=r"the feature revenue.* --ignore revenue"):
        read_log(log)
    assert len(read_log(log, ignore=["revenue"]).schema.features) == 2
    assert len(read_log(log, features=["city", "age", "revenue"]).schema.features) == 3


def test_a_feature_that_the_propensities_account_for_is_read():
    assert all(read_log(offers(seed=seed)).rows == 2000 for seed in range(20))


def test_no_feature_is_blamed_for_propensities_that_are_wrong_everywhere():
    assert read_log(LOG | {"propensity": LOG["propensity"] / 3}).rows == 2000
