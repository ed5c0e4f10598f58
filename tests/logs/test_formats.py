"""One small log, written every way that users bring it, gives one result."""

import bz2
import gzip
import json
import lzma
import zipfile

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from twinrl.core.errors import FormatError
from twinrl.offline import inspect, read_log

CSV = """mdp_id,sequence_number,speed,city,action,reward,propensity,terminal
7,0,0.5,Rome,send,1200.5,0.25,false
7,1,-1.25,Oslo,wait,-2,0.75,true
10,0,,Rome,wait,0.5,0.75,false
10,1,2,Rome,send,3,0.25,true
"""
NAMES = CSV.splitlines()[0].split(",")
ROWS = [
    dict(zip(NAMES, values, strict=True))
    for values in [
        (7, 0, 0.5, "Rome", "send", 1200.5, 0.25, False),
        (7, 1, -1.25, "Oslo", "wait", -2, 0.75, True),
        (10, 0, None, "Rome", "wait", 0.5, 0.75, False),
        (10, 1, 2, "Rome", "send", 3, 0.25, True),
    ]
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
GERMAN = CSV.replace(",", ";").replace(".", ",")


def check(log):
    decisions = log.decisions
    assert (log.rows, log.episodes, log.actions) == (4, 2, ("send", "wait"))
    assert [feature.categories for feature in log.schema.features] == [None, ("Rome", "Oslo")]
    assert_array_equal(log.features[decisions.state], [[0.5, 0], [-1.25, 1], [np.nan, 0], [2, 0]])
    assert_array_equal(log.choices.taken[decisions.state], [0, 1, 1, 0])
    assert_array_equal(decisions.reward, [1200.5, -2, 0.5, 3])
    assert_array_equal(decisions.propensity, [0.25, 0.75, 0.75, 0.25])
    assert_array_equal(decisions.terminal, [False, True, False, True])
    assert_array_equal(decisions.next_state[[0, 2]], decisions.state[[1, 3]])


FILES = {
    "plain.csv": CSV.encode(),
    "tabs.tsv": CSV.replace(",", "\t").encode(),
    "utf16.csv": CSV.replace(",", "\t").encode("utf-16"),
    "spreadsheet.csv": ("Decisions, März;;\n\n" + GERMAN.replace("\n10;0", "\n;;;;;;;\n10;0") + "\n")
    .replace("\n", "\r\n")
    .replace("1200,5", "1.200,5")
    .encode("utf-8-sig"),
    "sep-line.csv": ("sep=;\n" + GERMAN).encode(),
    "shown.csv": CSV.replace("1200.5", '"1,200.50"').replace("-2,", "(2),").replace("true", "TRUE").encode(),
    "typed.csv": CSV.replace("mdp_id", "Episode ID").replace("reward", "REWARD").replace(",", ", ").encode(),
    "trailing.csv": CSV.replace("e\n", "e,\n").replace(",,", ",N/A,").encode(),
    "index.csv": pd.DataFrame(ROWS).to_csv().encode(),
    "lines.jsonl": LINES.encode(),
    "shuffled.json": "\r\n\r\n".join(LINES.splitlines()[::-1]).encode("utf-8-sig"),
    "mixed.jsonl": LINES.replace("1200.5", '"1200.5"').replace(": 7,", ': "7",', 1).encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "log.json.gz": gzip.compress(LINES.encode(), mtime=0),
    "log.csv.bz2": bz2.compress(CSV.encode()),
    "misnamed": lzma.compress(LINES.encode()),
    "log.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", FILES)
def test_files(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    check(read_log(tmp_path / name))


def test_a_folder_of_several_formats(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS[:1]), tmp_path / "a.parquet")
    (tmp_path / "day=2").mkdir()
    (tmp_path / "day=2" / "b.jsonl").write_text("\n".join(LINES.splitlines()[1:3]))
    with zipfile.ZipFile(tmp_path / "c.csv.zip", "w") as archive:
        archive.writestr("c.csv", "\n".join(CSV.splitlines()[::4]))
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "README.md").write_text("Notes")
    check(log := read_log(tmp_path))
    assert "README.md" in log.notes[0]


@pytest.mark.parametrize(
    "source",
    [ROWS, pd.DataFrame(ROWS), pa.Table.from_pylist(ROWS), {n: [row[n] for row in ROWS] for n in NAMES}],
    ids=["rows", "pandas", "arrow", "columns"],
)
def test_python_values(source):
    check(read_log(source))


def test_other_names_by_option_flag_and_config(tmp_path, cli):
    path = tmp_path / "log.csv"
    path.write_text(CSV.replace("reward", "revenue").replace("mdp_id", "user"))
    check(read_log(path, fields={"mdp_id": "User", "reward": "revenue"}))
    (tmp_path / "config.yaml").write_text("log: {fields: {mdp_id: user}}")
    flags = ("--field", "reward=revenue", "--config", tmp_path / "config.yaml", "--ignore", "city")
    status, out, _ = cli("offline", "inspect", path, *flags, "--json")
    report = json.loads(out)
    assert (status, report["rows"], report["episodes"], report["reward_sum"]) == (0, 4, 2, 1202)
    assert [feature["name"] for feature in report["features"]] == ["speed"]


STATES = {
    "lists": [[1, 2], [3, None], [None, 6]],
    "sparse maps": [{"1": 2, "0": 1}, {"0": 3}, {"1": 6}],
}


@pytest.mark.parametrize("form", STATES)
@pytest.mark.parametrize("container", ["jsonl", "csv", "parquet", "frame"])
def test_nested_states(tmp_path, form, container):
    rows = [{"state_features": state, "action": 0, "reward": 1} for state in STATES[form]]
    source = tmp_path / f"log.{container}"
    if container == "jsonl":
        source.write_text("\n".join(map(json.dumps, rows)))
    elif container == "csv":
        pd.DataFrame(rows).to_csv(source, index=False)
    elif container == "parquet":
        kind = pa.list_(pa.float32()) if form == "lists" else pa.map_(pa.string(), pa.float32())
        fields = [("state_features", kind), ("action", pa.int8()), ("reward", pa.int8())]
        pq.write_table(pa.Table.from_pylist(rows, pa.schema(fields)), source)
    else:
        source = pd.DataFrame(rows)
    assert_array_equal(read_log(source).features, [[1, 2], [3, np.nan], [np.nan, 6]])


def test_images_stay_bytes_beside_other_features(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(3, 8, 9, 3), dtype=np.uint8)
    rows = [{"obs": {"camera": image.tolist(), "fuel": 1}, "action": 0, "reward": 0} for image in pixels]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arrays = {
        "obs": {"camera": pixels, "fuel": np.ones(3)},
        "action": np.zeros(3, int),
        "reward": np.zeros(3),
    }
    for log in map(read_log, (tmp_path / "log.jsonl", arrays)):
        assert_array_equal(log.images["camera"], pixels, strict=True)
        assert log.features.shape == (3, 1)


def test_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    states = np.arange(12, dtype=np.float32).reshape(3, 4)
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations=states, actions=[0, 1], rewards=[1.0, 2.0], terminations=[False, end],
            truncations=[False, not end],
        )
        for end in (True, False)
    ]  # fmt: skip
    with pytest.warns(UserWarning):
        dataset = minari.create_dataset_from_buffers("toy/two-v0", episodes, gym.make("CartPole-v1"))
    for source in (dataset, tmp_path / "toy" / "two-v0", "toy/two-v0"):
        log = read_log(source)
        assert_array_equal(log.decisions.terminal, [False, True, False, False])
        assert_array_equal(log.features[log.decisions.next_state], states[[1, 2, 1, 2]])
        assert log.reward_sum == 6


def test_inspect_names_each_kind_and_what_it_leaves_out():
    rng = np.random.default_rng(0)
    columns = {
        "height": rng.normal(size=500),
        "income": rng.lognormal(9, 2, 500),
        "member": rng.random(500) < 0.1,
        "slot": rng.integers(3, size=500),
        "zip": rng.choice([10115, 75001], 500),
        "request": [f"r{index}" for index in range(500)],
        "seen": ["2024-03-01"] * 500,
        "action": ["\x1b[31mred"] * 500,
        "reward": np.ones(500),
    }
    report = inspect(columns, categorical=["zip"])
    kinds = [feature["kind"] for feature in report.to_dict()["features"]]
    assert kinds == ["number", "skewed", "binary", "integer of 3 levels", "category of 2"]
    assert all(word in str(report) for word in ("request", "seen", "bandit", "\\x1b[31mred"))


def written(tmp_path, text, **options):
    (tmp_path / "log.csv").write_text(text, encoding="utf-8")
    return read_log(tmp_path / "log.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        CSV.replace("0.25", "25%")
        .replace("0.75", "75.0%")
        .replace("1200.5", '"$1,200.50"')
        .replace("-2,", "-$2,"),
        GERMAN.replace("0,25", "25 %")
        .replace("1200,5", "1.200,50\u00a0€")
        .replace("true", "WAHR")
        .replace("false", "FALSCH"),
    ],
)
def test_percentages_money_and_a_spreadsheets_truth_values(tmp_path, text):
    check(written(tmp_path, text))


def test_a_percentage_names_an_action_or_a_category(tmp_path):
    log = written(tmp_path, "tier,rate,action,reward\n5%,5%,10%,1\n7%,7%,20%,0\n", categorical="tier")
    assert (log.actions, log.schema.features[0].categories) == (("10%", "20%"), ("5%", "7%"))
    assert_array_equal(log.features[:, 1], np.float32([0.05, 0.07]))


@pytest.mark.parametrize(
    ("later", "earlier"),
    [
        ("01.03.2024", "28.02.2024 12:00"),
        ("01.03.24", "28.02.24 12:00:00"),
        ("1/3/2024", "28/2/2024 12:00"),
        ("3/1/24 12:00 AM", "2/28/24 12:00 PM"),
        ("1-Mar-24", "28-Feb-24 12:00"),
        ("2024/03/01", "2024/02/28 12:00"),
    ],
)
def test_a_spreadsheets_dates_order_an_episode(tmp_path, later, earlier):
    text = f"mdp_id;timestamp;action;reward\n0;{later};a;2\n0;{earlier};a;1\n"
    decisions = written(tmp_path, text, time_diff="sequence").decisions
    assert_array_equal(decisions.reward, [1, 2])
    assert decisions.time_diff[0] == 36 * 3600


def test_values_that_look_like_field_names_do_not_make_a_header(tmp_path):
    assert written(tmp_path, "size,status,action,reward\nT,done,click,1\n").actions == ("click",)


def test_tensors_are_numbers():
    import torch

    values = torch.tensor([0.5, 1.5], requires_grad=True)
    for column in (values, list(values)):
        log = read_log({"x": column, "action": torch.tensor([0, 1]), "reward": [0, 0]})
        assert log.actions == (0, 1)
        assert_array_equal(log.features, [[0.5], [1.5]])


def test_a_misspelt_ignore_is_refused():
    columns = {"sale": [1], "action": [0], "reward": [0]}
    with pytest.raises(FormatError, match=r"no 'sales'. Did you mean 'sale'"):
        read_log(columns, ignore=["sales"])
    assert not read_log(columns, ignore=["Sale", "customer"]).schema.features


def test_one_of_each_is_singular():
    assert str(inspect({"action": [0], "reward": [1]})).startswith("1 row, 1 decision, 1 episode (")
