"""A run of release 1.0 goes on with its own schema, and its model keeps the labels that it learned."""

import json
import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import twinrl
from tests.golden.make_log_readings import LOGS, RESUMED_STEPS, answers, estimates, resumed_weights

GOLDEN = Path(__file__).parent / "1" / "log_readings"
READ_ALIKE = ["date_labels", "other_encoding"]


@pytest.fixture
def source(name, tmp_path, monkeypatch):
    """The case's log, in a working folder that also holds a copy of its golden files."""
    monkeypatch.chdir(shutil.copytree(GOLDEN / name, tmp_path / "copy"))
    return LOGS[name]()


@pytest.fixture
def expected(name):
    return json.loads((GOLDEN / name / "expected.json").read_text())


@pytest.mark.parametrize("name", READ_ALIKE)
def test_a_run_whose_log_reads_alike_resumes_twice(source):
    twinrl.offline.train(source, resume="run", steps=RESUMED_STEPS - 4, backend="torch", progress=False)
    weights = resumed_weights(source, "run")
    for key, weight in load_file("resumed.safetensors").items():
        assert_allclose(weights[key], weight, atol=1e-7, err_msg=key)


@pytest.mark.parametrize("name", LOGS)
def test_a_model_answers_rows(source, expected):
    found = answers("run")
    assert found["actions"] == expected["answers"]["actions"]
    assert_allclose(found["log_probs"], expected["answers"]["log_probs"], atol=1e-9)


@pytest.mark.parametrize("name", READ_ALIKE)
def test_a_model_finds_its_held_out_episodes(source, expected):
    assert estimates(source, "run", held_out=True) == pytest.approx(expected["held_out"])


@pytest.mark.parametrize("name", ["padded_labels", "date_labels", "other_encoding"])
def test_a_model_reads_a_log_with_its_own_labels_and_features(source, expected):
    assert estimates(source, "run", held_out=False) == pytest.approx(expected["whole"])


@pytest.mark.parametrize("name", ["padded_labels", "indexed_frame"])
def test_a_run_whose_log_now_reads_differently_needs_force(source):
    with pytest.raises(twinrl.TwinRLError, match="--force"):
        resumed_weights(source, "run")
    before = twinrl.load("run", "numpy")
    after = twinrl.offline.train(source, resume="run", steps=RESUMED_STEPS, backend="torch", force=True)
    assert after.spec == before.spec
