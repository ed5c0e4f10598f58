"""Saving and training on mounts that refuse some system calls, as SMB and FUSE mounts do."""

import ctypes
import errno
import fcntl
import os
import stat
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal

import twinrl
from tests.models import THREE, VECTOR
from twinrl.core.errors import StorageError
from twinrl.core.files import replacing
from twinrl.training.runs import RunFolder, read_metrics


def always(*_):
    return True


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def moves_a_folder(source, target):
    return os.path.isdir(source)


def overwrites(source, target):
    return os.path.exists(target)


CALLS = {
    "fsync": [(os, "fsync")],
    "chmod": [(os, "chmod"), (os, "fchmod")],
    "flock": [(fcntl, "flock")],
    "rename": [(os, "rename"), (os, "replace")],
}


@pytest.fixture
def refuse(monkeypatch):
    """`refuse(call, code, when)` makes a system call fail with `code` if `when(*arguments)` holds."""
    monkeypatch.setattr(ctypes, "CDLL", lambda name: object())  # No such mount swaps two folders in one call.

    def refusing(real, code, when):
        def call(*arguments, **options):
            if when(*arguments):
                raise OSError(code, os.strerror(code))
            return real(*arguments, **options)

        return call

    def install(call, code, when=always):
        for module, name in CALLS[call]:
            monkeypatch.setattr(module, name, refusing(getattr(module, name), code, when))

    return install


def model(seed):
    return twinrl.build({}, VECTOR, THREE, "numpy", seed=seed)


def entries(folder):
    return sorted(entry.name for entry in folder.iterdir())


@pytest.mark.filterwarnings("ignore:.*has no locks")
@pytest.mark.parametrize(
    ("call", "code", "when"),
    [
        ("fsync", "EINVAL", is_folder),
        ("fsync", "EACCES", is_folder),
        ("fsync", "ENOSYS", always),
        ("fsync", "ENOTSUP", always),
        ("chmod", "EPERM", always),
        ("chmod", "ENOTSUP", always),
        ("flock", "ENOLCK", always),
        ("flock", "ENOTSUP", always),
        ("rename", "EEXIST", overwrites),
        ("rename", "EPERM", overwrites),
        ("rename", "EXDEV", moves_a_folder),
        ("rename", "ENOTSUP", moves_a_folder),
    ],
)
def test_a_run_is_saved_and_resumed_where_a_call_is_refused(tmp_path, refuse, call, code, when):
    refuse(call, getattr(errno, code), when)
    with RunFolder.create(tmp_path, {"steps": 1}, "torch") as run:
        run.log(1, {"loss": 0.5})
        run.save_checkpoint(1, {"weights": np.zeros(2)}, model(1))
    with RunFolder.open(tmp_path, "tf") as run:
        assert_equal(run.resume(), (1, {"weights": np.zeros(2)}))
        run.write_config({"steps": 2})
        run.log(2, {"loss": 0.25})
        run.save_checkpoint(2, {"weights": np.ones(2)}, model(2))

    assert_equal(RunFolder.read_checkpoint(tmp_path), (2, {"weights": np.ones(2)}))
    assert RunFolder.read_config(tmp_path) == {"steps": 2}
    assert_equal(read_metrics(tmp_path), {"loss": ([1, 2], [0.5, 0.25])})
    assert_equal(twinrl.get_weights(twinrl.load(tmp_path, "numpy")), twinrl.get_weights(model(2)))
    assert not list(tmp_path.glob(".*draft*"))


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_run_without_a_lock_says_so(tmp_path, refuse, code):
    refuse("flock", code)
    with pytest.warns(UserWarning, match="no locks, so make sure that only one process"):
        RunFolder.create(tmp_path, {}, "torch").close()


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
@pytest.mark.parametrize("call", ["fsync", "chmod", "rename"])
def test_a_real_error_is_raised_and_keeps_the_earlier_model(tmp_path, refuse, call, code):
    twinrl.save(model(1), tmp_path / "model")
    refuse(call, code)
    with pytest.raises(StorageError, match=os.strerror(code)):
        twinrl.save(model(2), tmp_path / "model")
    assert_equal(twinrl.get_weights(twinrl.load(tmp_path, "numpy")), twinrl.get_weights(model(1)))
    assert entries(tmp_path) == ["model"]


def test_a_real_error_in_locking_is_raised(tmp_path, refuse):
    refuse("flock", errno.EIO)
    with pytest.raises(StorageError, match="Input/output error"):
        RunFolder.create(tmp_path, {}, "torch")


@pytest.mark.parametrize("earlier", [True, False])
def test_a_folder_that_moves_in_part_is_taken_back(tmp_path, refuse, earlier):
    target = tmp_path / "folder"
    if earlier:
        target.mkdir()
        for name in "ab":
            (target / name).write_text("old")
    refuse("rename", errno.EXDEV, moves_a_folder)
    refuse(
        "rename", errno.EIO, lambda source, _: Path(source).name == "b" and Path(source).read_text() == "new"
    )

    with pytest.raises(StorageError, match="Input/output error"), replacing(target) as draft:
        draft.mkdir()
        for name in "ab":
            (draft / name).write_text("new")
    assert entries(tmp_path) == (["folder"] if earlier else [])
    assert [file.read_text() for file in tmp_path.glob("folder/*")] == (["old", "old"] if earlier else [])


def test_a_kill_while_a_checkpoint_moves_file_by_file_loses_nothing(tmp_path):
    with RunFolder.create(tmp_path, {}, "torch") as run:
        run.save_checkpoint(1, {"weights": np.zeros(2)})
    (tmp_path / "checkpoint").rename(tmp_path / ".checkpoint.draft-0a1b2c3d.old")
    for folder, name in (("checkpoint", "arrays.safetensors"), (".checkpoint.draft-0a1b2c3d", "state.json")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_text("of the next checkpoint")

    with RunFolder.open(tmp_path, "torch") as run:
        assert_equal(run.resume(), (1, {"weights": np.zeros(2)}))
    assert not list(tmp_path.glob(".*draft*"))


def test_a_kill_while_the_config_is_set_aside_is_explained(tmp_path):
    RunFolder.create(tmp_path, {"steps": 1}, "torch").close()
    (tmp_path / "config.json").rename(tmp_path / ".config.draft-0a1b2c3d.json.old")
    (tmp_path / ".config.draft-0a1b2c3d.json").write_text('{"steps": 2}')

    with pytest.raises(
        twinrl.TwinRLError, match=r"Rename \.config\.draft-0a1b2c3d\.json\.old to config\.json"
    ):
        RunFolder.open(tmp_path, "torch")
