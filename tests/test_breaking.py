"""Kill a save, and feed every reader damaged and random input: the answer is a result or one clear error."""

import contextlib
import copy
import gzip
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

import twinrl
from tests.parity.catalogue import ENTRIES
from twinrl.core.model.plan import Plan
from twinrl.training.config.online import read_config

ROOT = Path(__file__).parents[1]
GOLDEN = ROOT / "tests" / "golden" / "1"
ODD = [None, True, -1, 0, 2, 1.5, 1e30, "", "x", "relu", [], [0], [[]], {}, {"type": 3}, {"x": 1}]


def damaged(data, rng):
    """Cut short, or with a few bytes changed, removed or repeated."""
    at, kind = rng.integers(len(data)), rng.integers(4)
    changed = bytes(rng.choice(list(b'019-.e"[]{},:;\n \x00\xff'), rng.integers(1, 3)).tolist())
    return data[:at] + [b"", changed + data[at + 1 :], data[at + 3 :], data[at // 2 :]][kind]


def with_an_odd_value(document, rng):
    """A copy in which one value, at any depth, is replaced by one of another kind."""
    node = document = copy.deepcopy(document)
    while True:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        key = keys[rng.integers(len(keys))]
        if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.15:
            node[key] = copy.deepcopy(ODD[rng.integers(len(ODD))])
            return document
        node = node[key]


def refusals(attempts, use):
    """How many attempts were refused. Any error but a `TwinRLError` fails the test."""
    passed = 0
    for _ in range(attempts):
        with contextlib.suppress(twinrl.TwinRLError):
            use()
            passed += 1
    return attempts - passed


@pytest.mark.slow
def test_a_save_that_is_killed_leaves_a_whole_model(tmp_path):
    code = """
import itertools, twinrl
from gymnasium.spaces import Discrete
models = [twinrl.build({"encoder": {"type": "mlp", "hidden": [n]}}, Discrete(2), Discrete(2), "numpy") for n in (3, 4)]
for model in itertools.cycle(models):
    twinrl.save(model, "m")
    print(flush=True)
"""
    for pause in (0.0, 0.003, 0.007, 0.013):
        with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdout=subprocess.PIPE) as saver:
            saver.stdout.readline()
            time.sleep(pause)
            saver.kill()
        assert twinrl.load(tmp_path / "m", "numpy").spec.encoder.hidden in ((3,), (4,))


@pytest.mark.slow
def test_specs_with_odd_values():
    rng, entries = np.random.default_rng(0), [ENTRIES[name] for name in ENTRIES if "dueling=" not in name]
    resolved = [(Plan(*entry).spec.to_dict(), *entry[1:]) for entry in entries]

    def use():
        spec, *spaces = resolved[rng.integers(len(resolved))]
        twinrl.build(with_an_odd_value(spec, rng), *spaces, "numpy")

    assert refusals(1500, use) > 1000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sample", "read"),
    [("specs/impala.yaml", twinrl.ModelSpec.read), ("training/rainbow-cartpole.yaml", read_config)],
)
def test_damaged_yaml(tmp_path, sample, read):
    rng, whole, file = (
        np.random.default_rng(0),
        (ROOT / "examples" / sample).read_bytes(),
        tmp_path / "x.yaml",
    )
    assert refusals(150, lambda: (file.write_bytes(damaged(whole, rng)), read(file))) > 50


@pytest.mark.slow
@pytest.mark.parametrize("name", ["routed", "offline/model", "ppo/model"])
def test_a_models_description_with_odd_values(tmp_path, name):
    rng, folder = np.random.default_rng(0), shutil.copytree(GOLDEN / name, tmp_path / "m")
    whole = json.loads((folder / "model.json").read_text())

    def use():
        (folder / "model.json").write_text(json.dumps(with_an_odd_value(whole, rng)))
        twinrl.Policy(twinrl.load(folder, "numpy"))

    assert refusals(200, use) > 100


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["config.json", "run.json", "metrics.csv", "checkpoint/state.json", "checkpoint/arrays.safetensors"],
)
@pytest.mark.parametrize("run", ["dqn", "offline"])
def test_resuming_a_damaged_run_never_loses_its_checkpoint(cli, tmp_path, monkeypatch, run, name):
    rng, statuses = np.random.default_rng(0), set()
    monkeypatch.chdir(tmp_path)
    shutil.copy(GOLDEN / "log.csv", tmp_path)
    for attempt in range(12):
        folder = shutil.copytree(GOLDEN / run, tmp_path / str(attempt))
        whole = (folder / name).read_bytes()
        odd = attempt % 2 and name.endswith(".json")
        (folder / name).write_bytes(
            json.dumps(with_an_odd_value(json.loads(whole), rng)).encode() if odd else damaged(whole, rng)
        )
        before = {file.name: file.read_bytes() for file in (folder / "checkpoint").iterdir()}
        status, _, err = cli("train", "--resume", folder, "--steps", 40, "--backend", "torch")
        statuses.add(status)
        if status:
            assert err.splitlines()[-1].startswith("twinrl: ")
            assert {file.name: file.read_bytes() for file in (folder / "checkpoint").iterdir()} == before
    assert statuses <= {0, 2}
    assert name == "metrics.csv" or 2 in statuses


@pytest.mark.slow
@pytest.mark.parametrize("name", ["log.csv", "log.csv.gz", "log.jsonl", "log.json", "log.parquet"])
def test_damaged_logs(tmp_path, name):
    rng, file, text = np.random.default_rng(0), tmp_path / name, (GOLDEN / "log.csv").read_bytes()
    table = pyarrow.csv.read_csv(GOLDEN / "log.csv")
    pyarrow.parquet.write_table(table, file)
    rows = [
        {
            "mdp_id": i // 4,
            "state_features": {"city": row.pop("city"), "age": row.pop("age")},
            "possible_actions": ["coat", "hat"],
            **row,
        }
        for i, row in enumerate(table.to_pylist())
    ]
    whole = {
        "log.csv": text,
        "log.csv.gz": gzip.compress(text, mtime=0),
        "log.jsonl": "\n".join(map(json.dumps, rows)).encode(),
        "log.parquet": file.read_bytes(),
    }.get(name)

    def use():
        file.write_bytes(damaged(whole, rng) if whole else json.dumps(with_an_odd_value(rows, rng)).encode())
        str(twinrl.offline.inspect(file))

    assert refusals(200, use) > 50
