"""Each fault is reported with its file, row and field."""

import contextlib
import gzip
import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.logs.test_formats import CSV, LINES
from twinrl.core.errors import TwinRLError
from twinrl.offline import inspect, read_log


def rows(**third):
    shared = {"mdp_id": "a", "state_features": [0.5, 1], "action": "x", "reward": 1, "propensity": 0.5}
    made = [shared | {"sequence_number": step, "possible_actions": ["x", "y"]} for step in range(4)]
    made[2] |= third
    return made


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sequence_number": 0}, r"sequence_number: duplicate: episode 'a' .* 0, at .*line 2"),
        ({"sequence_number": "soon"}, "sequence_number: expected a number"),
        ({"mdp_id": None}, "mdp_id: every row needs its episode"),
        ({"propensity": 0}, r"propensity: .* \(0, 1\], got 0"),
        ({"propensity": 1.5}, r"propensity: .* \(0, 1\], got 1.5"),
        ({"propensity": None}, "propensity: other rows have one"),
        ({"action": "z"}, "action: 'z' is not among the possible actions"),
        ({"action": "X", "possible_actions": ["X"]}, "action: 'x' and 'X' look alike"),
        ({"action": None}, "action: expected an action"),
        ({"possible_actions": []}, "action: 'x' is not among the possible actions"),
        ({"reward": "lots"}, "reward: expected a number, got 'lots'"),
        ({"reward": float("nan")}, "reward: expected a number"),
        ({"reward": float("inf")}, "reward: expected a number"),
        ({"reward": 1e300}, r"reward: 1e\+300 is over the limit"),
        ({"reward": [1]}, "reward: expected a single value"),
        ({"state_features": [1]}, "state_features: expected a list of 2"),
        ({"state_features": None}, "state_features: expected a state"),
        ({"state_features": [1, "tall"]}, "state_features.1: expected a number"),
        ({"state_features": [1, 1e300]}, "state_features.1: expected a finite number"),
        ({"terminal": True}, "terminal: the episode stops here, but has later rows"),
        ({"terminal": "maybe"}, "terminal: expected true or false"),
    ],
)
def test_a_bad_cell(tmp_path, change, message):
    path = tmp_path / "log.jsonl"
    path.write_text("\n" + "\n".join(map(json.dumps, rows(**change))))
    with pytest.raises(TwinRLError, match=f"^{re.escape(str(path))}: line 4: {message}"):
        read_log(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES.replace('"Oslo"', "Oslo"), "line 2: not valid JSON"),
        ("a.jsonl", LINES[:-9], "line 4: not valid JSON"),
        ("a.jsonl", LINES + "3\n", "line 5: expected an object"),
        ("a.jsonl", LINES.replace('"speed": 2', '"reward": 2'), "line 4: .*'reward' is given twice"),
        ("a.jsonl", LINES + '{"a":' + "[" * 100_000 + "]" * 100_000 + "}", "line 5: nested more than"),
        ("a.json", "[" + LINES.replace("\n", ",\n"), "never closed"),
        ("a.csv", "Title\n\n" + CSV.replace("\n10,0", "\n,,,\n10,0").replace(",3,", ",x,"), "line 8: reward"),
        ("a.csv", CSV.replace("Oslo", "Oslo,Norway"), "line 3: 9 cells, but the header has 8"),
        ("a.csv", CSV.replace("Oslo", '"Oslo'), "line 3"),
        ("a.csv", CSV.replace("Rome", '"Rome', 2), "line 2: a quote is left open"),
        ("a.csv", "action,reward\n0,$1\n0,$2\n0,£3\n", "line 4: reward: '£3' is in another currency"),
        ("a.csv", "episode,t,action,reward\n0,1/2/24,0,1\n0,2/1/24,0,1\n", "line 2: t: .* reads two ways"),
        ("a.csv", "episode,t,action,reward\n0,1.2.2024,0,1\n0,soon,0,1\n", "line 3: t: expected a date"),
        ("a.csv", CSV + "Total,,,,,1202,,\n", "line 6"),
        ("a.csv", CSV.replace("reward", "revenue"), "no column is called reward.*--field reward=COLUMN"),
        ("a.csv", CSV.replace("city", "speed"), "two columns are called 'speed'"),
        ("a.csv", "action;reward\n0;1,200\n", "line 2: reward: '1,200' reads two ways"),
        ("a.csv", CSV.splitlines()[0], "no rows"),
        ("a.csv", "", "no rows"),
        ("a.gz", gzip.compress(LINES.encode(), mtime=0)[:-20], "truncated or damaged"),
        ("a.parquet", b"PAR1 and no more", "truncated or damaged"),
        ("a.bin", b"\x00\x01\x02", "not a log"),
    ],
    ids=lambda value: f"{value!s:.24}",
)
def test_a_bad_file(tmp_path, cli, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    status, out, err = cli("offline", "inspect", tmp_path / name)
    assert (status, out) == (2, "")
    assert re.search(f"{name}: .*{message}", err)


def test_the_decimal_mark_can_be_given(tmp_path):
    (tmp_path / "a.csv").write_text("action;reward\n0;1,200\n")
    assert [read_log(tmp_path / "a.csv", decimal=mark).reward_sum for mark in ",."] == [1.2, 1200]


def test_a_fault_in_a_later_file_names_that_file(tmp_path):
    made = rows(propensity=2.0)
    pq.write_table(pa.Table.from_pylist(made[:1]), tmp_path / "a.parquet")
    pq.write_table(pa.Table.from_pylist(made[1:]), tmp_path / "b.parquet")
    with pytest.raises(TwinRLError, match=r"b\.parquet: row 2: propensity"):
        read_log(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_random_damage_never_gives_a_traceback(tmp_path, suffix):
    rng, path = np.random.default_rng(0), tmp_path / f"log.{suffix}"
    clean = CSV if suffix == "csv" else "\n".join(map(json.dumps, rows()))
    pieces, read = [*'",;\n[]{}-.0e \x00é', "null", "1e999", '""', "[]", "{}", "true"], 0
    for _ in range(150):
        text = clean
        for start in rng.integers(len(clean), size=rng.integers(1, 3)):
            text = text[:start] + rng.choice(pieces) + text[start + rng.integers(4) :]
        path.write_text(text)
        with contextlib.suppress(TwinRLError):
            read += bool(str(inspect(path)))
    assert 0 < read < 150


def test_files_that_mark_ends_in_opposite_ways(tmp_path):
    (tmp_path / "a.csv").write_text("action,reward,terminal\n0,1,1\n")
    (tmp_path / "b.csv").write_text("action,reward,not_terminal\n0,1,0\n")
    with pytest.raises(TwinRLError, match=r"b\.csv: has not_terminal"):
        read_log(tmp_path)


@pytest.mark.parametrize(
    "source",
    [
        pd.Series([1, 2]),
        pd.DataFrame([[0, 1, 2]], columns=["action", "reward", "reward"]),
        {"action": [0], "reward": np.array([1j])},
        {"action": [[]], "reward": [0], "terminal": [1], "possible_actions": [[{"k": 1}]]},
    ],
)
def test_python_values_that_are_no_log(source):
    with pytest.raises(TwinRLError):
        read_log(source)
