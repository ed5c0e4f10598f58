"""Metrics from `info` and from a callback, and callbacks that call the environments' methods."""

import csv

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import twinrl
from twinrl.training.runs import read_metrics

PPO = {"type": "ppo", "num_envs": 2, "rollout_steps": 8, "batch_size": 16, "epochs": 1}
DQN = {"type": "dqn", "num_envs": 2, "learning_starts": 16, "batch_size": 8}


def corridor():
    class Corridor(gym.Env):
        """An episode has five steps, and succeeds if its seed is even. The level scales the rewards."""

        observation_space = gym.spaces.Box(0, 100, (2,))
        action_space = gym.spaces.Discrete(2)
        level = 1

        def harder(self, by):
            self.level += by
            return self.level

        def reset(self, *, seed=None, options=None):
            self.time, self.is_even = 0, (seed or 0) % 2 == 0
            return np.float32([0, self.level]), {}

        def step(self, action):
            self.time += 1
            info = {"is_success": np.bool_(self.is_even), "=time": self.time, "label": "far"}
            return (
                np.float32([self.time, self.level]),
                float(self.level * action),
                self.time == 5,
                False,
                info,
            )

    return Corridor()


def config(algorithm=PPO, factory=corridor, **env):
    evaluation = {"every": 32, "episodes": 4}
    return {"env": {"factory": factory, **env}, "algorithm": algorithm, "steps": 64, "log_every": 16} | {
        "evaluation": evaluation
    }


def train(settings, **arguments):
    return twinrl.train(settings, "torch", progress=False, **arguments)


def vector(mode):
    return lambda: gym.vector.SyncVectorEnv([corridor] * 2, autoreset_mode=mode)


@pytest.mark.parametrize(
    "settings",
    [
        config(PPO, info_keys="=time"),
        config(DQN, info_keys=["=time"], processes=1),
        *(config(PPO, vector(mode), info_keys="=time") for mode in AutoresetMode),
    ],
)
def test_success_and_chosen_keys_reach_the_metrics(settings, tmp_path):
    train(settings, out=tmp_path)
    last = {name: values[-1] for name, (_, values) in read_metrics(tmp_path).items()}
    assert (last["info/=time"], last["eval_info/=time"], last["eval_success_rate"]) == (5, 5, 0.5)
    assert 0 < last["success_rate"] <= 1


def test_evaluate_reports_the_runs_keys_and_further_ones():
    model = train(config(info_keys="=time"))
    result = twinrl.evaluate(model, corridor, episodes=3, info_keys="is_success")
    assert result.metrics == pytest.approx({"success_rate": 2 / 3, "info/=time": 5, "info/is_success": 2 / 3})
    assert result.to_dict()["metrics"] == result.metrics
    with pytest.warns(UserWarning, match=r"no info\['absent'\]"):
        assert "info/absent" not in twinrl.evaluate(model, corridor, info_keys="absent").metrics


def test_a_chosen_key_that_is_no_number_is_refused():
    with pytest.raises(twinrl.TwinRLError, match=r"step 10: .* \(copy 0\) gave 'far' as info\['label'\]"):
        train(config(info_keys="label"))


def test_what_a_callback_adds_joins_the_row_as_text(tmp_path):
    def add(report):
        assert read_metrics(tmp_path)["updates"][0][-1] == report.step
        report.metrics.update({"=cmd()": report.step, "twice": np.float32(2 * report.step), "mean": np.nan})

    with pytest.raises(twinrl.TwinRLError, match=r"metric 'note' needs .* one number"):
        train(config(), callback=lambda report: report.metrics.update(note="text"))
    train(config(), out=tmp_path, callback=add)
    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert [(row["step"], row["'=cmd()"], row["twice"]) for row in rows] == [
        (str(step), f"{step}.0", f"{2 * step}.0") for step in (16, 32, 48, 64)
    ]
    assert all(row["loss"] for row in rows)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [each.value for each in events.Scalars("twice")] == [32, 64, 96, 128]
    assert len(events.Scalars("loss")) == 4


@pytest.mark.slow
@pytest.mark.parametrize("settings", [config(PPO), config(DQN, processes=2)])
def test_a_curriculum_reaches_every_environment_and_resumes_exactly(settings, tmp_path, capsys):
    levels = []

    def curriculum(report):
        levels.append(report.call("harder", by=np.int64(2)))

    unbroken = twinrl.get_weights(train(settings, callback=curriculum))
    assert levels == [[3, 3], [5, 5], [7, 7], [9, 9]]
    train(settings, callback=curriculum, out=tmp_path, steps=48)
    resumed = twinrl.get_weights(train(settings, callback=curriculum, resume=tmp_path))
    assert levels[-1] == [9, 9]
    np.testing.assert_equal(resumed, unbroken)
    assert "afresh" not in capsys.readouterr().err


def test_a_vector_environment_gets_the_calls_again_on_resuming(tmp_path):
    settings = config(PPO, vector(AutoresetMode.SAME_STEP))
    levels = []
    for folder in ({"out": tmp_path, "steps": 32}, {"resume": tmp_path}):
        train(settings, callback=lambda report: levels.append(report.call("harder", 1)), **folder)
    assert levels == [[2, 2], [3, 3], [4, 4], [5, 5]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("easier",), "failed in the call of easier: there is no method 'easier'"),
        (("harder", "much"), "failed in the call of harder: raised TypeError"),
        (("harder", object()), "must be finite numbers, text, lists or dicts"),
    ],
)
def test_a_call_that_fails_names_its_cause_and_leaves_a_checkpoint(arguments, message, tmp_path):
    with pytest.raises(twinrl.TwinRLError, match=message):
        train(config(processes=1), out=tmp_path, callback=lambda report: report.call(*arguments))
    assert (tmp_path / "checkpoint").exists()
