"""A clone made without Git LFS holds a pointer in place of each tracked file. Every reader says so."""

import shutil
from pathlib import Path

import pytest

import twinrl
from twinrl.core.errors import FormatError
from twinrl.interop.sb3.normalizer import read_vecnormalize
from twinrl.training.runs import RunFolder

GOLDEN_RUN = Path(__file__).parent / "golden" / "1" / "ppo"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
MESSAGE = "this is a Git LFS pointer.*git lfs pull"


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("agent.zip", "import sb3 agent.zip --out model"),
        ("spec.yaml", "summary spec.yaml --env CartPole-v1"),
        ("config.json", "train config.json --out run"),
    ],
)
def test_a_command_names_the_pointer(cli, tmp_path, monkeypatch, name, arguments):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text(POINTER)
    status, _, error = cli(*arguments.split())
    assert status == 2
    assert error.startswith(f"twinrl: {name}: this is a Git LFS pointer")


def test_statistics_that_are_a_pointer(tmp_path):
    (tmp_path / "vecnormalize.pkl").write_text(POINTER)
    with pytest.raises(FormatError, match=MESSAGE):
        read_vecnormalize(tmp_path / "vecnormalize.pkl", spaces=None)


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors"])
def test_a_saved_model_with_a_pointer(tmp_path, name):
    shutil.copytree(GOLDEN_RUN / "model", tmp_path / "model")
    (tmp_path / "model" / name).write_text(POINTER)
    with pytest.raises(FormatError, match=f"{name}: {MESSAGE}"):
        twinrl.load(tmp_path / "model", "numpy")


@pytest.mark.parametrize(
    "name",
    ["config.json", "run.json", "metrics.csv", "checkpoint/state.json", "checkpoint/arrays.safetensors"],
)
def test_a_run_with_a_pointer(tmp_path, name):
    shutil.copytree(GOLDEN_RUN, tmp_path / "run")
    (tmp_path / "run" / name).write_text(POINTER)
    with (
        pytest.raises(FormatError, match=f"{name}: {MESSAGE}"),
        RunFolder.open(tmp_path / "run", "torch") as run,
    ):
        run.resume()
