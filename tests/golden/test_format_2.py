"""A released file is rewritten whole as it is opened, and a released run can be killed while it is resumed."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_equal

import twinrl
from tests.golden.make import resume
from twinrl.envs import EnvConfig
from twinrl.migrations.models import upgrade_description
from twinrl.offline.config import OfflineConfig
from twinrl.training.config.online import RunConfig
from twinrl.training.config.resuming import LOG_SOURCE
from twinrl.training.runs import RunFolder, checkpoints

HERE = Path(__file__).parent


def each(name):
    folders = sorted(file.parent for file in HERE.glob(f"1*/**/{name}") if "own_names" not in file.parts)
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: str(folder.relative_to(HERE)))


@each("model.json")
def test_a_model_relies_on_no_default(folder):
    upgraded = upgrade_description(json.loads((folder / "model.json").read_text()))
    assert upgraded["spec"] == twinrl.load(folder, "numpy").spec.to_dict()
    if "environment" in upgraded["metadata"]:
        assert upgraded["metadata"]["environment"].keys() == EnvConfig.model_fields.keys()


@each("config.json")
def test_a_run_relies_on_no_default(folder):
    upgraded = RunFolder.read_config(folder)
    with RunFolder.saved_names(folder):
        if upgraded.pop(LOG_SOURCE, None):
            config = OfflineConfig.read(upgraded)
            assert upgraded == config.to_save(config.algorithm)
        else:
            config = RunConfig.read(upgraded)
            assert upgraded == config.to_dict() | {"model": twinrl.ModelSpec(**config.model).to_dict()}


@pytest.mark.parametrize("name", ["1/native/joint.numpy.pickle", "1.1/native/critic.numpy.pickle"])
def test_a_pickle_is_written_again_in_the_present_format(name):
    model = pickle.loads((HERE / name).read_bytes())
    assert model.twinrl_runtime.__getstate__()["format_version"] == 2


class Killed(BaseException):
    pass


@pytest.mark.parametrize("writes", range(4))
@pytest.mark.parametrize("run", ["1/sac", "1/offline", "1.1/td3", "1.1/offline"])
def test_a_run_that_is_killed_after_any_write_goes_on_as_if_it_had_not_been(
    run, writes, tmp_path, monkeypatch
):
    release, name = run.split("/")
    for copy in ("unbroken", "killed"):
        shutil.copytree(HERE / run, tmp_path / copy / name)
        shutil.copy(HERE / release / "log.csv", tmp_path / copy)
    monkeypatch.chdir(tmp_path / "unbroken")
    expected = resume(name, "torch")

    done = []

    def killing(write):
        def write_or_die(*arguments):
            if len(done) == writes:
                raise Killed
            done.append(write(*arguments))

        return write_or_die

    monkeypatch.chdir(tmp_path / "killed")
    with monkeypatch.context() as patched, pytest.raises(Killed):
        for owner, method in (
            (RunFolder, "_write_json"),
            (RunFolder, "save_model"),
            (checkpoints, "write_checkpoint"),
        ):
            patched.setattr(owner, method, killing(getattr(owner, method)))
        resume(name, "torch")
    twinrl.load(name, "numpy")
    assert_equal(resume(name, "torch"), expected)
    for file in ("run.json", "model/model.json", "checkpoint/state.json"):
        assert json.loads(Path(name, file).read_text())["format_version"] == 2
