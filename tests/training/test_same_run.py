"""One seed gives one run: on either backend, and however often it is stopped."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from tests.training.cases import CASES, assert_same_run, case
from tests.training.toy_envs import Unrepeatable
from twinrl.training.runs import RunFolder


def stop_at(step):
    return lambda report: report.step < step


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_torch_resumes_bit_for_bit_and_tensorflow_takes_the_same_path(name, tmp_path):
    config = case(name, dtype="float64")
    model = twinrl.train(config, "torch", tmp_path / "unbroken")
    start = model.plan.initial_weights(0, "float64")
    assert all(
        (weight != start[key]).any() for key, weight in twinrl.get_weights(model).items() if "kernel" in key
    )

    twinrl.train(config, "torch", tmp_path / "resumed", callback=stop_at(64))
    assert RunFolder.read_checkpoint(tmp_path / "resumed").step == 64
    twinrl.train(config, resume=tmp_path / "resumed")
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")

    twinrl.train(config, "tf", tmp_path / "moved", callback=stop_at(64))
    twinrl.train(config, "torch", resume=tmp_path / "moved")
    assert_same_run(tmp_path / "unbroken", tmp_path / "moved", tolerance=1e-6)
    assert RunFolder.read_backends(tmp_path / "moved") == ["tf", "torch"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm", [{"type": "ppo", "rollout_steps": 8}, {"type": "dqn", "learning_starts": 32}]
)
def test_a_finished_tensorflow_run_extends_bit_for_bit_and_agrees_with_torch_in_float32(algorithm, tmp_path):
    config = {"env": "CartPole-v1", "algorithm": algorithm, "steps": 128, "log_every": 64, "evaluation": None}
    unbroken = twinrl.train(config, "tf", tmp_path / "unbroken")
    twinrl.train(config, "tf", tmp_path / "extended", steps=64)
    extended = twinrl.train(resume=tmp_path / "extended", steps=128)
    assert type(extended) is type(unbroken)
    assert_same_run(tmp_path / "unbroken", tmp_path / "extended")
    ours = twinrl.get_weights(twinrl.train(config, "torch"))
    for name, weight in twinrl.get_weights(unbroken).items():
        assert_allclose(ours[name], weight, atol=1e-5)


def weights(config, **arguments):
    return np.concatenate(
        list(twinrl.get_weights(twinrl.train(config, "torch", **arguments)).values()), axis=None
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo_memory", "rainbow", "sac"])
def test_evaluation_and_checkpoints_leave_a_run_alone_and_another_seed_does_not(name, tmp_path):
    plain = weights(case(name))
    watched = case(name, evaluation={"every": 32, "episodes": 2}, checkpoint_every=32)
    assert_array_equal(weights(watched, out=tmp_path), plain)
    assert np.abs(weights(case(name, seed=1)) - plain).max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo_memory", "rainbow", "sac"])
def test_acting_in_numpy_equals_acting_on_the_backend(name):
    numpy, backend = (weights(case(name, dtype="float64", act_on=where)) for where in ("numpy", "backend"))
    assert_allclose(numpy, backend, atol=1e-7)


def test_an_environment_that_does_not_replay_starts_afresh_and_says_so(tmp_path, capsys):
    config = case("dqn", env=Unrepeatable)
    twinrl.train(config, "torch", tmp_path, steps=64)
    twinrl.train(config, resume=tmp_path)
    assert "2 of 2 episodes did not replay" in capsys.readouterr().err
    assert RunFolder.read_checkpoint(tmp_path).step == 128
