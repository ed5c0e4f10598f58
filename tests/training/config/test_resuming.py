"""A run's folder, and the files that it imports, after people have moved and tidied them."""

import errno
import json
import shutil
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_equal

import twinrl
from tests.training.cases import PPO, SMALL
from twinrl.core.errors import FormatError, InputError, MissingFileError
from twinrl.training.config.online import read_config
from twinrl.training.runs import RunFolder
from twinrl.training.session import session

CONFIG = {"env": "cartpole", "model": {"encoder": SMALL}, "algorithm": PPO, "steps": 32, "evaluation": False}


@pytest.fixture
def run(tmp_path):
    twinrl.train(CONFIG, "torch", tmp_path / "run")
    return tmp_path / "run"


def test_the_exact_id_is_saved_and_the_typed_one_still_resumes(run):
    assert RunFolder.read_config(run)["env"]["id"] == "CartPole-v1"
    twinrl.train(CONFIG, resume=run, steps=64)
    assert RunFolder.read_checkpoint(run).step == 64


def test_what_a_config_leaves_out_stays_as_the_run_began(tmp_path):
    first = CONFIG | {"seed": 3, "algorithm": PPO | {"gamma": 0.5}, "log_every": 16}
    twinrl.train(first, "torch", tmp_path)
    saved = RunFolder.read_config(tmp_path)
    twinrl.train({"env": "CartPole-v1", "algorithm": "ppo", "steps": 64}, resume=tmp_path)
    assert RunFolder.read_config(tmp_path) == saved | {"steps": 64}


@pytest.mark.parametrize(
    "change",
    [
        {"env": "Pendulum-v1"},
        {"algorithm": "dqn"},
        {"algorithm": PPO | {"gamma": 0.5}},
        {"model": {"encoder": {"type": "mlp", "hidden": [3]}}},
        {"dtype": "float64"},
        {"init": "elsewhere"},
    ],
)
def test_another_course_is_refused(run, change):
    with pytest.raises(InputError, match=f"was started with another {next(iter(change))}"):
        twinrl.train(CONFIG | change, resume=run)


def test_a_run_from_a_log_resumes_by_the_same_rules(cli, tmp_path):
    log, run = tmp_path / "log.csv", tmp_path / "run"
    log.write_text("x,action,reward\n1,a,1\n2,b,0\n")
    config = {"Gamma": 0.5, "steps": 1, "model": {"encoder": SMALL}}
    twinrl.offline.train(log, config, "torch", run)
    twinrl.offline.train(log, config, resume=run, steps=2)
    assert cli("train", "--resume", run, "--set", "steps=3", "--set", "log_every=7")[0] == 0
    assert RunFolder.read_checkpoint(run).step == 3
    assert "another algorithm" in cli("offline", "train", "--resume", run, "--gamma", 0.9)[2]
    assert "another log" in cli("offline", "train", "--resume", run, "--ignore", "x")[2]
    with pytest.raises(InputError, match=r"Use twinrl\.offline\.train"):
        twinrl.train(resume=run)

    log.write_text("x,action,reward\n1,a,1\n2,b,5\n")
    assert "--force" in cli("train", "--resume", run, "--steps", 4)[2]
    assert cli("train", "--resume", run, "--steps", 4, "--force")[0] == 0


def test_a_run_whose_checkpoint_is_gone_keeps_its_model_and_metrics(run):
    shutil.rmtree(run / "checkpoint")
    before = {file: file.read_bytes() for file in run.rglob("*.*") if file.name != ".lock"}
    with pytest.raises(MissingFileError, match="checkpoint is gone"):
        twinrl.train(resume=run, steps=64)
    assert {file: file.read_bytes() for file in before} == before


def test_resuming_writes_a_lost_model_again(run):
    weights = twinrl.get_weights(twinrl.load(run, "numpy"))
    shutil.rmtree(run / "model")
    twinrl.train(resume=run)
    assert_equal(twinrl.get_weights(twinrl.load(run, "numpy")), weights)


def test_a_checkpoint_that_does_not_fit_is_refused(run):
    with RunFolder.open(run, "torch") as folder:
        saved = folder.read_config(run)
        folder.write_config(saved | {"algorithm": saved["algorithm"] | {"num_envs": 1}})
    with pytest.raises(FormatError, match="does not fit"):
        twinrl.train(resume=run)
    with RunFolder.open(run, "torch") as folder:
        folder.save_checkpoint(32, {"best": None, "trainer": {}})
    with pytest.raises(FormatError, match="another kind of run"):
        twinrl.train(resume=run)


def test_a_checkpoint_is_let_go_once_it_is_taken_up(run):
    with session(read_config(CONFIG), "torch", None, run) as started:
        assert started.checkpoint.state
        started.loop.run(started.checkpoint)
        assert not started.checkpoint.state


def test_files_are_found_from_another_folder_and_after_a_move(cli, tmp_path, monkeypatch):
    def start_afresh(folder):
        monkeypatch.chdir(folder)
        monkeypatch.setattr(sys, "path", [entry for entry in sys.path if str(tmp_path) not in entry])
        sys.modules.pop("wandering", None)

    (project := tmp_path / "project").mkdir()
    (project / "wandering.py").write_text("from tests.training.toy_envs import Toy")
    (project / "run.json").write_text(json.dumps(CONFIG | {"env": {"factory": "wandering.py:Toy"}}))
    start_afresh(tmp_path)
    assert cli("train", "project/run.json", "--backend", "torch", "--out", "run")[0] == 0
    start_afresh(project)
    assert cli("train", "--resume", "../run", "--steps", 64)[0] == 0

    shutil.copytree(project, tmp_path / "copy")
    start_afresh(tmp_path)
    assert cli("train", "--resume", "run", "--steps", 96, "--import", "copy/wandering.py")[0] == 0
    (tmp_path / "copy").rename(tmp_path / "moved")
    start_afresh(tmp_path)
    status, _, error = cli("train", "--resume", "run", "--steps", 128)
    assert status == 2 and "no longer there" in error
    assert cli("train", "--resume", "run", "--steps", 128, "--import", "moved/wandering.py")[0] == 0
    assert RunFolder.read_checkpoint("run").step == 128
    assert RunFolder.read_config("run")["imports"] == [str(tmp_path / "moved" / "wandering.py")]


def test_a_model_that_a_callback_keeps_stays_as_it_was():
    kept = []
    last = twinrl.train(
        CONFIG | {"steps": 64, "log_every": 32}, "torch", callback=lambda r: kept.append((r, r.model()))
    )
    assert_equal(twinrl.get_weights(kept[0][1]), twinrl.get_weights(twinrl.train(CONFIG, "torch")))
    assert_equal(twinrl.get_weights(kept[1][1]), twinrl.get_weights(last))
    with pytest.raises(InputError, match="step 32 is gone"):
        kept[0][0].model()


@pytest.mark.parametrize("again", [{"resume": "run"}, {"config": CONFIG, "out": "run"}])
def test_a_disk_that_fills_as_a_run_begins_leaves_a_folder_to_resume_or_reuse(tmp_path, monkeypatch, again):
    def full_at_run_json(path, *arguments, write=Path.write_text, **keywords):
        if path.name.startswith(".run."):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, *arguments, **keywords)

    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(twinrl.TwinRLError, match="No space left"):
        patch.setattr(Path, "write_text", full_at_run_json)
        twinrl.train(CONFIG, "torch", "run")
    twinrl.train(backend="torch", **again)
    assert RunFolder.read_checkpoint("run").step == 32
