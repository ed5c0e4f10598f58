"""A run's normaliser loses no precision between updates, though the model holds it in float32."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_equal

import twinrl
from tests.training.cases import DQN, SMALL, assert_same_run, noisy
from twinrl.training.config.online import read_config
from twinrl.training.runs import RunFolder
from twinrl.training.session import session

CONFIG = {
    "env": noisy(spaces.Box(1e6, 1e6 + 100, (1,)), spaces.Discrete(2)),
    "algorithm": DQN,
    "model": {"preprocessors": ["normalize"], "encoder": SMALL},
    "evaluation": False,
}


def test_many_small_updates_give_the_moments_of_all_the_values():
    values = np.linspace(1e6, 1e6 + 100, 5000, dtype=np.float32)
    with session(read_config(CONFIG), "torch", None, None) as (trainer, _, _):
        for value in values:
            trainer.observe({"obs": np.full((1, 1), value)})
        weights = twinrl.get_weights(trainer.state.model())
    seen = values[: int(weights["preprocessors.0.count"])].astype(np.float64)
    assert len(seen) > 4900  # The last few wait for more.
    assert weights["preprocessors.0.mean"] == pytest.approx(seen.mean(), abs=0.1)
    assert weights["preprocessors.0.variance"] == pytest.approx(seen.var(), abs=0.5)


def test_a_resumed_run_keeps_the_digits_that_the_model_cannot_hold(tmp_path):
    whole, halves = tmp_path / "whole", tmp_path / "halves"
    twinrl.train(CONFIG, "torch", whole, steps=128)
    twinrl.train(CONFIG, "torch", halves, steps=64)
    twinrl.train(CONFIG, resume=halves, steps=128)
    assert_same_run(whole, halves, metrics=False)
    assert_equal(*(RunFolder.read_checkpoint(run).state["trainer"]["statistics"] for run in (whole, halves)))
