"""A run's last lines: how it compares with random play, and why it has not learned."""

import json

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import twinrl
from tests.training.cases import CASES, SMALL, case
from tests.training.toy_envs import Aim, Corridor, Endless, Masked, Toy
from twinrl.training.session import run_config, session, verdict_of
from twinrl.training.verdict.causes import causes_in_model
from twinrl.training.verdict.judging import is_better

PPO = {
    "type": "ppo",
    "num_envs": 2,
    "rollout_steps": 32,
    "batch_size": 32,
    "epochs": 4,
    "learning_rate": 0.02,
}
DQN = {"type": "dqn", "learning_starts": 32, "batch_size": 16}
STILL = {"learning_rate": 1e-9}


def judged(config, backend="torch", out=None, resume=None, **flags):
    with session(run_config(config, resume, **flags), backend, out, resume) as started:
        started.run(show_progress=False)
        return verdict_of(started)


def short(env, algorithm, steps=128, **more):
    return {"env": env, "algorithm": algorithm, "steps": steps, "model": {"encoder": SMALL}, **more}


def spoilt(config, folder, change):
    """Return `config` as a run from a model whose weights `change(name, value)` has set."""
    model = twinrl.train(config, "torch", progress=False)
    twinrl.set_weights(model, {name: change(name, x) for name, x in twinrl.get_weights(model).items()})
    twinrl.save(model, folder / "spoilt")
    return config | {"init": {"from": str(folder / "spoilt"), "critic_updates": 0}}


class Lottery(Toy):
    def reward(self, action):
        return self.np_random.normal()


class Drip(Endless):
    def reward(self, action):
        return 1 + 0.1 * self.np_random.random()


def test_a_run_that_learns_says_so_on_standard_error(capsys):
    twinrl.train(short(Toy, PPO, 384), "torch")
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith("Its return is 1, and that of random play is 0.")
    assert err.endswith("it has learned.\n")


def test_without_progress_nothing_is_said_or_played(capsys, monkeypatch):
    monkeypatch.setattr("twinrl.training.session.judge", lambda trainer: pytest.fail("judged"))
    twinrl.train(short(Toy, PPO, 64), "torch", progress=False)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("returns", "others", "expected"),
    [
        ([500, 90, 500, 130, 200], [10, 20, 35, 60] * 10, True),
        ([1, 0, 1, 1, 0], [0] * 99 + [1], True),
        ([-13] * 5, [-9000, -200, -70_000, -400, -5000], True),
        ([30, 12, 41, 15, 33], [10, 20, 35, 30] * 10, False),
        ([20] * 5, [-300, 10, 250, -40, 30], False),
        ([0.1] * 5, [0.1] * 7, False),
    ],
)
def test_a_lead_counts_only_beyond_the_noise_of_both_returns(returns, others, expected):
    assert is_better(returns, others) is expected


def test_with_no_cause_it_points_to_more_steps_and_the_check():
    verdict = judged(short(Lottery, PPO | STILL))
    assert (verdict.learned, verdict.cause) == (False, None)
    assert verdict.text.endswith("Train for more steps, or look for faults with: twinrl check ENV")


@pytest.mark.parametrize("algorithm", [PPO, DQN, DQN | {"curiosity": True}])
def test_no_reward_seen(algorithm):
    assert judged(short(Corridor, algorithm)).cause == "no reward seen"


@pytest.mark.parametrize("backend", ["torch", pytest.param("tf", marks=pytest.mark.slow)])
def test_collapsed_entropy(backend):
    verdict = judged(short(Lottery, PPO | {"learning_rate": 3, "entropy_weight": 0}, 256), backend)
    assert verdict.cause == "collapsed entropy"


def test_a_choice_that_the_mask_forces_is_no_collapse():
    class Forced(Lottery):
        def info(self):
            return {"action_mask": np.array([1, self.np_random.random() < 0.02], np.int8)}

    assert judged(short(Forced, PPO | STILL | {"rollout_steps": 256}, 512)).cause is None


def test_a_narrow_gaussian_is_a_collapse(tmp_path):
    config = short(Aim, PPO | STILL)
    narrow = spoilt(config, tmp_path, lambda name, x: x - 6 * ("log_std" in name))
    verdict = judged(narrow | {"env": type("Blind", (Aim,), {"reward": Lottery.reward})})
    assert verdict.cause == "collapsed entropy"


def test_saturated_actions():
    td3 = {
        "type": "td3",
        "learning_starts": 32,
        "batch_size": 16,
        "learning_rate": 1,
        "critic": {"hidden": [8]},
    }
    assert judged(short(Aim, td3, 64)).cause == "saturated actions"


@pytest.mark.parametrize("memory", [None, {"type": "gru", "size": 4}])
def test_targets_beyond_the_atoms(memory):
    head = {"type": "q", "num_atoms": 11, "v_min": -1, "v_max": 1}
    verdict = judged(short(Drip, DQN, model={"encoder": SMALL, "head": head, "memory": memory}))
    assert verdict.cause == "targets beyond the atoms"
    assert "(-1 to 1)" in verdict.text


def test_atoms_in_the_runs_own_units_hold_large_rewards():
    class Large(Lottery):
        def reward(self, action):
            return 1e4 + super().reward(action)

    verdict = judged(short(Large, DQN, model={"encoder": SMALL, "head": {"type": "q", "num_atoms": 11}}))
    assert (verdict.learned, verdict.cause) == (False, None)


@pytest.mark.parametrize(
    "encoder",
    [
        {"type": "mlp", "hidden": [8, 8], "activation": "relu"},
        {"type": "stack", "layers": [{"type": "dense", "units": 8}, "relu"]},
    ],
)
def test_dead_units(encoder, tmp_path):
    config = short(Lottery, DQN | STILL, model={"encoder": encoder})
    assert judged(config).cause is None
    verdict = judged(
        spoilt(config, tmp_path, lambda name, x: x - 50 * (name.startswith("enc") and "bias" in name))
    )
    assert verdict.cause == "dead units"
    assert "100% of the relu units of encoder." in verdict.text


def state_of(trainer):
    def plain(value):
        return value.tolist()

    return json.dumps(trainer.snapshot(), default=plain)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_run_can_be_measured_and_is_left_unchanged(name):
    config = case(name, steps=64, evaluation={"episodes": 1, "max_steps": 20})
    with session(run_config(config, None), "torch", None, None) as started:
        started.run(show_progress=False)
        before = state_of(started.trainer)
        assert verdict_of(started).random_return is not None
        sample = started.trainer.sample(np.random.default_rng(0), 64)
        assert list(causes_in_model(started.trainer.state, sample.inputs, sample.replayed)) == []
        assert state_of(started.trainer) == before


def test_random_play_obeys_the_runs_masks():
    assert judged(short(Masked, PPO, 256)).random_return == pytest.approx(0.5, abs=0.2)


def test_with_evaluation_off_it_makes_no_environment_and_compares_with_its_start(tmp_path):
    made = []

    def make():
        made.append(Toy())
        return made[-1]

    config = short(make, PPO, 64, evaluation=False)
    start = judged(config, out=tmp_path)
    assert len(made) == 2
    verdict = judged(config, resume=tmp_path, steps=512)
    assert (verdict.learned, verdict.random_return, verdict.first_return) == (True, None, start.first_return)
    assert "since evaluation is off" in verdict.text and "its own first 20" in verdict.text


def test_a_lent_environment_that_cannot_be_made_again_is_left_alone():
    verdict = judged(short(VectorWrapper(SyncVectorEnv([Toy] * 2)), PPO, 512))
    assert "cannot be made again" in verdict.text and verdict.learned


def test_an_environment_that_fails_under_random_play_does_not_fail_the_run():
    licences = [Toy(), Toy(), Toy()]  # Two to train in, and one to evaluate in.

    verdict = judged(short(lambda: licences.pop(), PPO, 384))
    assert "Random play was not measured, since it failed" in verdict.text and verdict.learned


def test_doing_nothing_is_not_taken_for_learning():
    class Effort(Aim):
        def reward(self, action):
            return -((action[0] - 2.5) ** 2) + 0.01 * self.np_random.normal()

    verdict = judged(short(Effort, PPO | STILL))
    assert not verdict.learned and "holding each action at its middle gets" in verdict.text
    assert judged(short(Aim, PPO, 768)).learned


def test_a_native_piece_is_measured(own_registries):
    import torch

    class NativeNorm(twinrl.Layer):
        def build(self, scope, shape):
            return scope.native("norm", shape, torch=lambda: torch.nn.LayerNorm(8)), shape

    twinrl.register_layer("native_norm", NativeNorm)
    encoder = {"type": "stack", "layers": [{"type": "dense", "units": 8}, "native_norm", "relu"]}
    assert "No cause was found" in judged(short(Lottery, PPO | STILL, model={"encoder": encoder})).text


def test_a_finished_run_is_judged_again_on_resuming_and_a_warm_start_too(tmp_path):
    first = judged(short(Toy, PPO, 384), out=tmp_path / "a")
    assert judged(None, resume=tmp_path / "a") == first
    assert judged(short(Toy, PPO | STILL, 64, init=str(tmp_path / "a"))).learned


def test_a_run_that_is_stopped_early_is_not_judged(capsys):
    twinrl.train(short(Toy, PPO, 640, log_every=64), "torch", callback=lambda report: False)
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_the_command_ends_with_the_verdict_and_has_it_in_json(cli, tmp_path):
    command = ("train", "dqn", "--env", "MountainCar-v0", "--steps", 64, "--backend", "torch")
    lines = cli(*command, "--set", "algorithm.learning_starts=60", "--out", tmp_path)[1].splitlines()
    assert lines[-2] == "Its return is -200, and that of random play is -200: it is not clearly better."
    assert lines[-1].startswith("Likeliest cause: no reward seen. Every recent step paid -1,")
    report = json.loads(cli("train", "--resume", tmp_path, "--json")[1])
    assert (report["learned"], report["random_return"], report["cause"]) == (False, -200, "no reward seen")
