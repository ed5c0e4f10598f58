"""What is installed, and what gets imported."""

import configparser
import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FRAMEWORKS = ("torch", "tensorflow", "keras", "jax", "flax")


def python(code, hidden=(), cwd=ROOT):
    prelude = f"""
import sys
class Absent:
    def find_spec(self, name, *_):
        if name in {list(hidden)}:
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, Absent())
"""
    return subprocess.run([sys.executable, "-c", prelude + code], capture_output=True, text=True, cwd=cwd)


def test_every_package_is_listed_in_setup_cfg():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    folders = dict(line.split(" = ") for line in config["options"]["package_dir"].strip().splitlines())
    found = {
        ".".join([package, *file.parent.relative_to(ROOT / folder).parts])
        for package, folder in folders.items()
        for file in (ROOT / folder).rglob("*.py")
    }
    assert found == set(config["options"]["packages"].split())


@pytest.mark.slow
def test_importing_summarising_and_serving_load_no_framework(tmp_path):
    (tmp_path / "core.py").write_text("raise SystemExit('a core.py of the user must not be imported')")
    code = f"""
import twinrl
assert "numpy" not in sys.modules
from twinrl.cli.main import run
assert run(["summary", {str(ROOT / "examples/specs/mlp.yaml")!r}, "--env", "CartPole-v1"]) == 0
from gymnasium.spaces import Discrete
twinrl.save(twinrl.build({{}}, Discrete(2), Discrete(2), "numpy"), "m")
twinrl.Policy(twinrl.load("m", "numpy")).act(1)
for name in twinrl.__all__:
    getattr(twinrl, name)
assert not set({FRAMEWORKS}) & set(sys.modules)
"""
    done = python(code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("hidden", "missing"), [(("torch",), "torch"), (("tensorflow", "keras"), "tf")])
def test_one_framework_needs_no_trace_of_the_other_and_is_quiet(hidden, missing):
    arguments = ["twinrl", "parity", "examples/specs/mlp.yaml", "--env", "CartPole-v1"]
    code = f"""
from twinrl.cli.main import main, run
sys.argv = {arguments}
try:
    main()
except SystemExit as stop:
    assert stop.code == 0
run([*sys.argv[1:], "--backend", {missing!r}])
"""
    done = python(code, (*hidden, "jax", "flax"))
    assert "finite differences" in done.stdout
    assert done.stderr.count("\n") == 1
    assert f"pip install '.[{missing}]'" in done.stderr


def test_the_version_is_that_of_the_package(cli):
    assert cli("--version")[:2] == (0, f"twinrl {importlib.metadata.version('twinrl')}\n")


def test_a_report_that_cannot_be_written_is_one_message():
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "twinrl", "--version"], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (done.returncode, done.stderr) == (2, "twinrl: [Errno 28] No space left on device\n")


@pytest.mark.slow
def test_what_native_code_prints_stays_out_of_the_json(tmp_path):
    (tmp_path / "loud.py").write_text("import os; os.write(1, b'starting up')")
    arguments = [
        "summary",
        ROOT / "examples/specs/mlp.yaml",
        "--env",
        "CartPole-v1",
        "--import",
        "loud",
        "--json",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "twinrl", *arguments], capture_output=True, text=True, cwd=tmp_path
    )
    assert (json.loads(done.stdout)["parameters"], done.stderr) == (9155, "starting up")
