"""What the command line says about a mistake, and which of several it says first."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

import twinrl
from tests.models import THREE, VECTOR
from twinrl import backends
from twinrl.cli import console
from twinrl.cli.main import run
from twinrl.interop.export import exporting
from twinrl.training.algorithm import ALGORITHMS


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train trpo", "trpo: neither a file nor an algorithm. Choose from: dqn, ppo, sac, td3."),
        ("train", "name an algorithm"),
        ("train ppo", "--env is needed"),
        ("train ppo --backend mxnet", "there is no backend 'mxnet'"),
        ("train broken.yaml", "broken.yaml: line 1: not valid YAML"),
        ("train --resume missing --backend torch", "not a run folder"),
        ("summary broken.yaml", "broken.yaml: line 1: not valid YAML"),
        ("parity broken.yaml", "broken.yaml: line 1: not valid YAML"),
        ("evaluate missing --backend torch", "missing: no such model or run"),
        ("export missing --out policy", "missing: no such model or run"),
    ],
)
def test_a_mistake_is_reported_before_a_missing_flag_and_before_a_framework_loads(
    cli, monkeypatch, arguments, message
):
    Path("broken.yaml").write_text("a: [")
    monkeypatch.setattr(backends, "load", lambda *_: pytest.fail("a framework was loaded"))
    status, _, error = cli(*arguments.split())
    assert status == 2
    assert message in error


@pytest.mark.parametrize(
    ("installed", "remedy"),
    [
        (["torch", "tf", "numpy"], "Choose the backend torch or tf.\n"),
        (["tf", "numpy"], "Choose the backend tf.\n"),
        (["numpy"], "none is installed. In a clone of twinrl, run: pip install '.[torch]'\n"),
    ],
)
def test_training_on_numpy_gets_the_remedy_that_fits_what_is_installed(cli, monkeypatch, installed, remedy):
    monkeypatch.setattr(backends, "installed", lambda: installed)
    _, _, error = cli("train", "ppo", "--env", "CartPole-v1", "--backend", "numpy", "--out", "run")
    assert "has no gradients" in error
    assert error.endswith(remedy)


def test_numpy_chosen_by_the_environment_variable_is_named_as_such(cli, monkeypatch):
    monkeypatch.setenv("TWINRL_BACKEND", "numpy")
    assert "TWINRL_BACKEND is numpy" in cli("train", "ppo", "--env", "CartPole-v1", "--out", "run")[2]


@pytest.fixture
def saved_model():
    twinrl.save(twinrl.build({}, VECTOR, THREE, "numpy"), "model")
    return "model"


@pytest.mark.parametrize(
    ("arguments", "format"),
    [
        ("--out p.onnx", "onnx"),
        ("--out P.ONNX", "onnx"),
        ("--out p.tflite", "litert"),
        ("--out p.pt2", "torch"),
        ("--out earlier --force", "savedmodel"),
        ("--out p.onnx --format torch", "torch"),
    ],
)
def test_export_takes_its_format_from_the_path(cli, monkeypatch, saved_model, arguments, format):
    Path("earlier").mkdir()
    Path("earlier/saved_model.pb").touch()
    monkeypatch.setattr(console, "prepare", lambda *_, **__: None)
    monkeypatch.setattr(
        exporting, "export", lambda model, path, format, **_: exporting.Export(path, format, 0.0, {}, {})
    )
    status, out, _ = cli("export", saved_model, *arguments.split(), "--backend", "numpy", "--json")
    assert (status, json.loads(out)["format"]) == (0, format)


@pytest.mark.parametrize("out", ["policy", "policy.pt"])
def test_export_asks_for_the_format_if_the_path_leaves_doubt(cli, saved_model, out):
    status, _, error = cli("export", saved_model, "--out", out)
    assert status == 2
    assert f"--format is needed, since {out} does not end in one of .onnx, .tflite, .pt2" in error


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def no_algorithms_of_other_tests(monkeypatch):
    monkeypatch.setattr(ALGORITHMS, "_user_classes", {})


@pytest.fixture
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "30")
    return Terminal()


def test_an_error_in_a_terminal_wraps_between_words(narrow_terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", narrow_terminal)
    assert run(["train", "trpo", "--out", "run"]) == 2
    assert narrow_terminal.getvalue().splitlines() == [
        "twinrl: trpo: neither a file",
        "nor an algorithm. Choose from:",
        "dqn, ppo, sac, td3.",
    ]


def test_a_report_in_a_terminal_keeps_its_indents_flags_and_paths(narrow_terminal, monkeypatch):
    monkeypatch.setattr(sys, "stdout", narrow_terminal)
    path = "runs/" + "a" * 40
    console.say(f"name  size\n\n- To try it again, pass --held-out with {path}")
    assert narrow_terminal.getvalue().splitlines() == [
        "name  size",
        "",
        "- To try it again, pass",
        "  --held-out with",
        f"  {path}",
    ]


def test_lines_stay_whole_in_a_pipe(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    console.say("word " * 20)
    assert capsys.readouterr().out == "word " * 20 + "\n"


def test_a_library_that_is_loaded_quietly_can_log_later():
    program = (
        "import logging\nfrom twinrl.cli import console\n"
        "with console.quiet():\n    logging.warning('hidden')\n"
        "logging.warning('shown')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stderr == "WARNING:root:shown\n"
