"""With `steps` left out, a run on a small bandit log stops before it fits the noise."""

import numpy as np
import pytest

import twinrl.offline
from tests.offline import noisy_offers
from twinrl.training.runs import RunFolder


@pytest.mark.slow
def test_noisy_rewards_shorten_the_run_and_the_policy_gains(tmp_path, capsys):
    log = noisy_offers.sampled_log(3000, np.random.default_rng(0))[0]
    model = twinrl.offline.train(log, {"evaluate_every": None}, "tf", tmp_path)
    steps = RunFolder.read_config(tmp_path)["steps"]
    assert 50 <= steps <= 2000
    assert f"Training for {steps:,} updates" in capsys.readouterr().err
    assert noisy_offers.value_of(model) > 7.3  # The logging policy earns 6.4, and 10,000 steps about 6.8.
    resumed = twinrl.offline.train(log, resume=tmp_path)
    np.testing.assert_equal(twinrl.get_weights(resumed), twinrl.get_weights(model))


@pytest.mark.slow
def test_exact_rewards_keep_the_default_and_given_steps_are_kept(tmp_path):
    rng = np.random.default_rng(0)
    x, action = rng.random(400), rng.integers(2, size=400)
    log = {"x": x, "action": action, "reward": np.where(action, x, 1 - x)}
    quick = {"model": {"encoder": {"type": "mlp", "hidden": [4]}}, "evaluate_every": None}
    twinrl.offline.train(log, quick, "tf", tmp_path / "a")
    assert RunFolder.read_config(tmp_path / "a")["steps"] == 10_000
    twinrl.offline.train(log | {"reward": rng.random(400)}, quick | {"steps": 3000}, "tf", tmp_path / "b")
    assert RunFolder.read_config(tmp_path / "b")["steps"] == 3000
