"""Memory grows with the log, not with its rows times its actions."""

import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import twinrl
from twinrl.offline import evaluate, read_log, train

ROWS, ACTIONS = 20_000, 2_500
TABLE_BYTES = 8 * ROWS * ACTIONS
"""Of one table with a probability for each row and action."""


def bandit_log(actions):
    taken = np.arange(ROWS) % actions
    return {"x": taken % 2, "action": taken, "reward": taken % 2, "propensity": np.full(ROWS, 1 / actions)}


def with_peak_bytes(function, *arguments, **keywords):
    tracemalloc.start()
    try:
        return function(*arguments, **keywords), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def policy_with_equal_logits():
    spec = {"encoder": {"type": "mlp", "hidden": [2]}, "head": "policy"}
    model = twinrl.build(spec, spaces.Box(0, 1, (1,)), spaces.Discrete(ACTIONS), "numpy")
    twinrl.set_weights(model, {name: 0 * weight for name, weight in twinrl.get_weights(model).items()})
    return model


TARGETS = {
    "uniform": lambda: "uniform",
    "one row": lambda: np.full(ACTIONS, 1 / ACTIONS),
    "policy": policy_with_equal_logits,
}


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_evaluating_a_uniform_target(target):
    found, peak = with_peak_bytes(evaluate, bandit_log(ACTIONS), TARGETS[target](), resamples=20)
    assert found["is"].value == pytest.approx(0.5, abs=1e-5)
    assert peak < TABLE_BYTES / 2


@pytest.mark.slow
def test_evaluating_a_trained_model():
    log = read_log(bandit_log(ACTIONS))
    model = train(
        log, {"steps": 1, "holdout": 0, "model": {"encoder": {"type": "mlp", "hidden": [2]}}}, "torch"
    )
    found, peak = with_peak_bytes(evaluate, log, model, temperature=1e6, resamples=20)
    assert found["is"].value == pytest.approx(0.5, abs=1e-4)
    assert peak < TABLE_BYTES / 2


def test_reading_short_lists_of_possible_actions():
    columns = bandit_log(10_000)
    columns["possible_actions"] = np.stack([columns["action"], columns["action"] ^ 1], axis=1)
    log, peak = with_peak_bytes(read_log, columns)
    assert np.flatnonzero(log.choices.masks[np.array([7])]).tolist() == [6, 7]
    assert peak < ROWS * 10_000 / 10
