import errno
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_equal

from twinrl.core.errors import (
    FormatError,
    InputTypeError,
    MissingFileError,
    OverwriteError,
    RunError,
    StorageError,
)
from twinrl.training.runs import RunFolder, checkpoints, read_metrics


@pytest.fixture
def run(tmp_path):
    with RunFolder.create(tmp_path / "run", {"seed": 1}, "torch") as folder:
        yield folder


def reopen(run, backend="torch"):
    run.close()
    return RunFolder.open(run.path, backend)


def test_a_checkpoint_gives_back_arrays_and_plain_values_exactly(run):
    state = {
        "rng": np.random.default_rng(0).bit_generator.state,
        "best": -np.inf,
        "nested": [{"a/b": np.arange(6, dtype=np.uint8).reshape(2, 3).T}, None, 0.1, np.float32(0.1)],
        "odd": [np.zeros((0, 3)), np.array(True), np.array(2.5, np.float32)],
    }
    assert run.resume() is None
    run.save_checkpoint(7, state)
    with reopen(run, "tf") as again:
        step, found = again.resume()
        assert RunFolder.read_backends(run.path) == ["torch"]
        again.save_checkpoint(8, found)
    assert (step, RunFolder.read_checkpoint(run.path).step) == (7, 8)
    assert_equal(found, state)
    assert [(a.shape, a.dtype) for a in found["odd"]] == [(a.shape, a.dtype) for a in state["odd"]]
    assert RunFolder.read_config(run.path) == {"seed": 1}
    assert RunFolder.read_backends(run.path) == ["torch", "tf"]


@pytest.mark.parametrize("value", [object(), {1: 2}, {"$array": "x"}])
def test_what_json_would_change_is_refused(run, value):
    with pytest.raises(InputTypeError, match="checkpoint/state/odd"):
        run.save_checkpoint(1, {"odd": value})


def test_nothing_is_ever_overwritten(run, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for path in (run.path, tmp_path, tmp_path / "notes"):
        with pytest.raises(OverwriteError):
            RunFolder.create(path, {"seed": 2}, "tf")
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["notes", "run"]
    assert RunFolder.read_config(run.path) == {"seed": 1}
    with pytest.raises(StorageError, match="cannot be written"):
        RunFolder.create(tmp_path / "notes" / "run", {}, "tf")
    with pytest.raises(MissingFileError, match="not a run folder"):
        RunFolder.open(tmp_path, "tf")


def test_only_one_trainer_holds_a_run(run):
    with pytest.raises(RunError, match="another process is training"):
        RunFolder.open(run.path, "tf")
    assert RunFolder.read_backends(run.path) == ["torch"]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("arrays.safetensors", lambda data: data[:-4], "truncated or damaged"),
        ("arrays.safetensors", lambda data: data[:-1] + b"\x01", "checksum"),
        ("state.json", lambda data: data[:-4], "truncated or damaged"),
        ("state.json", lambda data: data.replace(b"0.25", b"0.35"), "checksum"),
        ("state.json", lambda data: data.replace(b'version": 2', b'version": 3'), "has format version 3"),
        ("state.json", lambda data: data.replace(b'version": 2', b'version": 1'), "damaged"),
        ("state.json", lambda data: b"[]", "damaged"),
    ],
)
def test_damage_is_detected(run, name, damage, message):
    run.save_checkpoint(1, {"weights": np.ones(9), "rate": 0.25})
    file = run.path / "checkpoint" / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(FormatError, match=message):
        run.resume()


def test_a_newer_run_is_named_as_such(run):
    assert json.loads((run.path / "run.json").read_text())["format"] == "twinrl-run"
    (run.path / "run.json").write_text('{"format": "twinrl-run", "format_version": 3}')
    with pytest.raises(FormatError, match="Upgrade twinrl"):
        RunFolder.read_config(run.path)


def test_a_resolved_config_may_be_larger_than_one_that_is_typed(run):
    run.write_config(config := {"model": "x" * 2**21})
    assert RunFolder.read_config(run.path) == config


def test_a_kill_between_two_renames_loses_no_checkpoint(run):
    run.save_checkpoint(1, {"weights": np.ones(2)})
    (run.path / "checkpoint").rename(run.path / ".checkpoint.draft-0a1b2c3d.old")
    (run.path / ".checkpoint.draft-0a1b2c3d").mkdir()
    with reopen(run) as again:
        assert_equal(again.resume(), (1, {"weights": np.ones(2)}))
    assert not list(run.path.glob(".*draft*"))


def test_a_full_disk_leaves_the_last_checkpoint(run, monkeypatch):
    def full(path, arrays):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    run.save_checkpoint(1, {"weights": np.ones(2)})
    monkeypatch.setattr(checkpoints, "write_arrays", full)
    with pytest.raises(StorageError, match="No space left"):
        run.save_checkpoint(2, {"weights": np.zeros(2)})
    assert_equal(run.resume(), (1, {"weights": np.ones(2)}))
    assert not list(run.path.glob(".*draft*"))


@pytest.mark.slow
def test_a_killed_run_leaves_a_whole_checkpoint_and_frees_its_lock(tmp_path):
    script = """
import itertools, sys, numpy as np
from twinrl.training.runs import RunFolder
run = RunFolder.create(sys.argv[1], {}, "tf")
for step in itertools.count():
    run.log(step, {"loss": step})
    run.save_checkpoint(step, {"weights": np.full(100_000, step)})
    print(flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        time.sleep(0.1)
        child.send_signal(signal.SIGKILL)
    with RunFolder.open(tmp_path, "tf") as run:
        step, state = run.resume()
    assert (state["weights"] == step).all()
    assert read_metrics(tmp_path)["loss"][1].tolist() == list(range(step + 1))
    assert not list(tmp_path.glob(".*draft*"))


def tensorboard_scalars(folder):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

    reader = pywrap_tensorflow.PyRecordReader_New(str(next(folder.glob("*tfevents*"))))
    found = []
    while True:
        try:
            reader.GetNext()
        except errors.OutOfRangeError:
            return found
        event = Event.FromString(reader.record())
        found += [(event.step, value.tag, value.simple_value) for value in event.summary.value]


def test_metrics_are_cut_back_to_the_checkpoint(run):
    run.log(100, {"return": 1.5, "loss": None})
    run.log(70_000, {"loss": np.float32(0.25)})
    run.save_checkpoint(70_000, {})
    run.log(75_000, {"lost": 9})
    with (run.path / "metrics.csv").open("a") as file:
        file.write("80000,2")
    assert set(read_metrics(run.path)) == {"return", "loss", "lost"}
    assert len(read_metrics(run.path)["return"][0]) == 1
    with reopen(run) as again:
        again.resume()
        again.log(80_000, {"return": -2})
    assert (run.path / "metrics.csv").read_text() == "step,return,loss\n100,1.5,\n70000,,0.25\n80000,-2.0,\n"
    assert tensorboard_scalars(run.path) == [
        (100, "return", 1.5),
        (70_000, "loss", 0.25),
        (80_000, "return", -2),
    ]


def test_sorted_metrics_are_cut_by_their_steps_and_lost_events_come_back(run):
    run.log(1, {"return": 1.5})
    run.save_checkpoint(1, {})
    (run.path / "metrics.csv").write_text("step;return\n2;9\n1;1,5\n")
    next(run.path.glob("*tfevents*")).unlink()
    run.resume()
    assert (run.path / "metrics.csv").read_text() == "step,return\n1,1.5\n"
    assert tensorboard_scalars(run.path) == [(1, "return", 1.5)]


def test_a_metric_too_large_for_tensorboard_is_an_infinity(run):
    run.log(1, {"high": 1e300, "low": -1e300, "zero": 0})
    assert tensorboard_scalars(run.path) == [(1, "high", np.inf), (1, "low", -np.inf), (1, "zero", 0)]


@pytest.mark.slow
def test_writing_events_loads_no_framework_and_hides_none():
    code = (
        "import importlib.util, sys; from twinrl.training.runs import events; events.header();"
        "assert not {'torch', 'tensorflow'} & set(sys.modules); assert importlib.util.find_spec('torch')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_run_with_no_checkpoint_starts_its_metrics_again(run):
    run.log(1, {"loss": 1})
    with reopen(run) as again:
        assert again.resume() is None
    assert (read_metrics(run.path), tensorboard_scalars(run.path)) == ({}, [])


def test_a_metrics_name_is_never_a_formula(run):
    run.log(1, {"=1+1": 2})
    assert (run.path / "metrics.csv").read_text() == "step,'=1+1\n1,2.0\n"


def test_metrics_saved_again_by_a_spreadsheet_read_the_same(tmp_path):
    (tmp_path / "metrics.csv").write_bytes("\ufeffstep;return\r\n10;1,5\r\n;\r\n20;2\r\n".encode())
    assert_equal(read_metrics(tmp_path), {"return": ([10, 20], [1.5, 2])})
    for row in ("10,high", '"1,024",2', "nan,2", ",2"):
        (tmp_path / "metrics.csv").write_text(f"step,return\n{row}\n")
        with pytest.raises(FormatError, match="line 2"):
            read_metrics(tmp_path)
