"""What a model learns from counters, codes and many categories, with no option set."""

import numpy as np
import pandas as pd
import pytest

import twinrl
from twinrl.core.errors import SpecError
from twinrl.offline import train

pytestmark = pytest.mark.slow
QUICK = {"steps": 400, "learning_rate": 0.01, "holdout": 0}


def test_a_counter_does_not_decide_once_it_passes_the_logs():
    rng = np.random.default_rng(0)
    city, action = rng.choice(["Oslo", "Rome"], 1000), rng.choice(["coat", "hat"], 1000)
    reward = rng.random(1000) < np.where((city == "Rome") == (action == "hat"), 0.4, 0.1)
    model = train(
        {"request_id": np.arange(1000), "city": city, "action": action, "reward": reward}, QUICK, "torch"
    )
    for request in (0, 5000, 10**6):
        rows = {"request_id": [request] * 2, "city": ["Oslo", "Rome"]}
        assert twinrl.Policy(model).step(rows).action.tolist() == ["coat", "hat"]


@pytest.mark.parametrize(
    ("labels", "rows"),
    [([f"{code * 61:05}" for code in range(150)], 6000), ([f"shop {code}" for code in range(2000)], 12_000)],
    ids=["postcodes", "shops"],
)
def test_each_place_gets_its_own_best_action(tmp_path, labels, rows):
    best = np.random.default_rng(0).integers(2, size=len(labels))
    place, action = np.arange(rows) // 2 % len(labels), np.arange(rows) % 2
    log = pd.DataFrame({"place": np.array(labels)[place], "action": action, "reward": action == best[place]})
    log.to_csv(tmp_path / "log.csv", index=False)
    policy = twinrl.Policy(train(tmp_path / "log.csv", QUICK, "torch"))
    assert (policy.step({"place": labels}).action == best).all()
    if labels[0].isdigit():  # As a data frame has them.
        assert (policy.step({"place": list(map(int, labels))}).action == best).all()


def test_more_common_categories_than_a_model_tells_apart_are_refused():
    log = {"user_id": np.arange(50_005) // 5, "action": np.arange(50_005) % 2, "reward": np.ones(50_005)}
    with pytest.raises(SpecError, match=r"10,001 common categories.*--ignore user_id"):
        train(log, QUICK, "torch")
