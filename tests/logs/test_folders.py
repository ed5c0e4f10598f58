"""Partitioned folders and Delta tables."""

import json

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from twinrl.core.errors import FormatError
from twinrl.offline import read_log

TABLE = pa.table(
    {
        "city": ["Oslo", "São Paulo", "Oslo", None],
        "floor": [1, 2, 3, 4],
        "action": ["a", "b", "b", "a"],
        "reward": [1, 2, 4, 8],
    }
)


@pytest.mark.parametrize("columns", [["city"], ["city", "floor"], ["action"]])
def test_partitions_are_read_as_arrow_reads_them(tmp_path, columns):
    pq.write_to_dataset(TABLE, tmp_path, columns)
    expected = read_log(pyarrow.dataset.dataset(tmp_path, partitioning="hive").to_table())
    log = read_log(tmp_path)
    assert log.schema == expected.schema
    assert_array_equal(log.features, expected.features)
    assert_array_equal(log.choices.taken, expected.choices.taken)


def test_a_padded_partition_stays_as_written(tmp_path):
    pq.write_to_dataset(pa.table({"action": ["007", "7"], "reward": [1, 0]}), tmp_path, ["action"])
    assert set(read_log(tmp_path).actions) == {"007", "7"}


def test_a_partition_that_is_not_read_is_noted(tmp_path):
    pq.write_to_dataset(TABLE, tmp_path, ["city"])
    assert any(note.endswith("columns: city.") for note in read_log(tmp_path / "city=Oslo").notes)
    pq.write_table(TABLE.drop_columns("city"), tmp_path / "loose.parquet")
    assert any(note.endswith("not read: city.") for note in read_log(tmp_path).notes)


def add(name, **more):
    return {"add": {"path": name, "partitionValues": {}, **more}}


def delta_table(folder, *commits):
    """Write three files with the rewards 1, 10 and 100, and a history of `commits`."""
    for name, reward in (("a", 1), ("b", 10), ("c", 100)):
        pq.write_table(pa.table({"action": [0], "reward": [reward]}), folder / f"{name}.parquet")
    (folder / "_delta_log").mkdir()
    for version, actions in enumerate(commits):
        (folder / "_delta_log" / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))
    return folder


def test_a_delta_table_leaves_out_removed_and_uncommitted_files(tmp_path):
    delta_table(tmp_path, [add("a.parquet")], [{"remove": {"path": "a.parquet"}}, add("b.parquet")])
    log = read_log(tmp_path)
    assert log.reward_sum == 10
    assert any("does not list them: 2 files" in note for note in log.notes)


def test_a_delta_table_starts_from_its_checkpoint(tmp_path):
    history = delta_table(tmp_path, [], [add("c.parquet")]) / "_delta_log"
    (history / f"{0:020}.json").unlink()
    pq.write_table(pa.table({"add": [{"path": "b.parquet"}]}), history / f"{0:020}.checkpoint.parquet")
    assert read_log(tmp_path).reward_sum == 110


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (add("a.parquet", deletionVector={"cardinality": 1}), "deletion vectors"),
        ({"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}, "column mapping"),
        (add("gone.parquet"), "gone.parquet, which is missing"),
        ({"add": {"size": 1}}, "history is damaged"),
    ],
)
def test_a_delta_table_that_cannot_be_read_exactly_is_refused(tmp_path, action, message):
    with pytest.raises(FormatError, match=message):
        read_log(delta_table(tmp_path, [action]))


@pytest.mark.parametrize(
    ("marker", "name"), [(".hoodie/x", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_other_tables_that_keep_replaced_rows_are_refused(tmp_path, marker, name):
    pq.write_table(TABLE, tmp_path / "a.parquet")
    (tmp_path / marker).parent.mkdir()
    (tmp_path / marker).write_text("{}")
    with pytest.raises(FormatError, match=f"{name} table"):
        read_log(tmp_path)
