"""Partitioned folders and Delta tables."""

import json

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from twinrl.core.errors import FormatError, MissingFileError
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


def write_delta(folder, reward, mode="append"):
    deltalake.write_deltalake(folder, pa.table({"action": [0], "reward": [reward]}), mode=mode)


def commit(folder, *actions):
    """Add a version to the history by hand."""
    history = folder / "_delta_log"
    version = len(list(history.glob("*.json")))
    (history / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def add(path, **more):
    entry = {"path": path, "partitionValues": {}, "size": 1, "modificationTime": 0, "dataChange": True}
    return {"add": entry | more}


def vector(kind, place):
    return {"storageType": kind, "pathOrInlineDv": place, "sizeInBytes": 1, "cardinality": 1}


@pytest.mark.parametrize("name", ["table", "a table %41 #1"])
def test_a_delta_table_leaves_out_removed_and_uncommitted_files(tmp_path, name):
    write_delta(tmp_path / "new", 1)
    write_delta(tmp_path / "new", 10, "overwrite")
    folder = (tmp_path / "new").rename(tmp_path / name)
    pq.write_table(pa.table({"action": [0], "reward": [100]}), folder / "uncommitted.parquet")
    log = read_log(folder)
    assert log.reward_sum == 10
    assert any("does not list them: 2 files" in note for note in log.notes)


def test_a_delta_table_starts_from_its_checkpoint(tmp_path):
    write_delta(tmp_path, 1)
    write_delta(tmp_path, 10, "overwrite")
    deltalake.DeltaTable(tmp_path).create_checkpoint()
    write_delta(tmp_path, 100)
    for version in (0, 1):
        (tmp_path / "_delta_log" / f"{version:020}.json").unlink()
    assert read_log(tmp_path).reward_sum == 110


def test_a_delta_table_gives_its_partitions(tmp_path):
    deltalake.write_deltalake(tmp_path, TABLE, partition_by=["city", "floor"])
    log = read_log(tmp_path)
    assert [feature.categories for feature in log.schema.features] == [("Oslo", "São Paulo"), None]
    in_order = log.decisions.state[log.decisions.reward.argsort()]
    assert_array_equal(log.features[in_order], [[0, 1], [1, 2], [0, 3], [float("nan"), 4]])


def test_a_delta_table_that_lacks_a_version_is_refused(tmp_path):
    for reward in (1, 10, 100):
        write_delta(tmp_path, reward)
    (tmp_path / "_delta_log" / f"{1:020}.json").unlink()
    with pytest.raises(FormatError, match="history cannot be read"):
        read_log(tmp_path)


FEATURES = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
DELETIONS = {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **FEATURES}}


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ([DELETIONS, add("a.parquet", deletionVector=vector("u", "ab" + "0:" * 10))], "deletion vectors"),
        ([DELETIONS, add("a.parquet", deletionVector=vector("i", "inline:bytes"))], "deletion vectors"),
        ([add("gone.parquet")], "gone.parquet, which is missing"),
        ([{"add": {"size": 1}}], "history cannot be read"),
        ([["add"]], "history cannot be read"),
    ],
)
def test_a_delta_table_that_cannot_be_read_exactly_is_refused(tmp_path, actions, message):
    write_delta(tmp_path, 1)
    pq.write_table(TABLE, tmp_path / "a.parquet")
    commit(tmp_path, *actions)
    with pytest.raises(FormatError, match=message):
        read_log(tmp_path)


def test_a_delta_table_that_only_allows_deletion_vectors_is_read(tmp_path):
    write_delta(tmp_path, 1)
    commit(tmp_path, DELETIONS)
    assert read_log(tmp_path).reward_sum == 1


def test_a_delta_table_with_column_mapping_is_refused(tmp_path):
    deltalake.write_deltalake(tmp_path, TABLE, configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(FormatError, match="column mapping"):
        read_log(tmp_path)


@pytest.fixture
def unopened_table(tmp_path, monkeypatch):
    """A table of one version. The test fails if `deltalake` is asked to open anything."""
    write_delta(tmp_path, 1)
    monkeypatch.setattr(deltalake, "DeltaTable", lambda place: pytest.fail(f"opened {place}"))
    return tmp_path


@pytest.mark.parametrize("place", ["store://b/a", " STORE:a", "store%3A//b/a", "//b/a", "../a", "/a"])
@pytest.mark.parametrize("kind", ["add", "remove", "sidecar", "absolute vector", "relative vector"])
@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_a_file_elsewhere_is_refused_before_the_library_sees_it(unopened_table, place, kind, in_checkpoint):
    vectors = {"absolute vector": vector("p", place), "relative vector": vector("u", place + "0" * 20)}
    action = {kind: {"path": place}}
    if kind in vectors:
        action = {"add": {"path": "a.parquet", "deletionVector": vectors[kind]}}
    if in_checkpoint:
        checkpoint = unopened_table / "_delta_log" / f"{0:020}.checkpoint.parquet"
        pq.write_table(pa.Table.from_pylist([action]), checkpoint)
    else:
        commit(unopened_table, action)
    with pytest.raises(FormatError, match="not a local file in its folder"):
        read_log(unopened_table)


def test_a_url_is_no_table(unopened_table):
    with pytest.raises(MissingFileError):
        read_log(unopened_table.as_uri())


@pytest.mark.parametrize(
    ("marker", "name"), [(".hoodie/x", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_other_tables_that_keep_replaced_rows_are_refused(tmp_path, marker, name):
    pq.write_table(TABLE, tmp_path / "a.parquet")
    (tmp_path / marker).parent.mkdir()
    (tmp_path / marker).write_text("{}")
    with pytest.raises(FormatError, match=f"{name} table"):
        read_log(tmp_path)


STEPS = np.arange(120)
EPISODES = pa.table({"action": STEPS % 2, "reward": STEPS, "terminal": STEPS % 15 == 14})
"""Eight episodes of 15 decisions, which only the order of the rows tells apart."""


def assert_in_order(log):
    assert log.lengths.tolist() == [15] * 8
    assert_array_equal(log.decisions.reward, STEPS)


@pytest.mark.parametrize("name", ["part-{}.parquet", "day={}/a.parquet"])
def test_numbered_files_are_read_in_the_order_of_their_numbers(tmp_path, name):
    for part in range(12):
        (tmp_path / name.format(part)).parent.mkdir(exist_ok=True)
        pq.write_table(EPISODES.slice(10 * part, 10), tmp_path / name.format(part))
    assert_in_order(read_log(tmp_path))


def append_episodes(folder):
    for start in range(0, 120, 20):
        deltalake.write_deltalake(folder, EPISODES.slice(start, 20), mode="append")


def test_delta_appends_are_read_in_the_order_of_their_commits(tmp_path):
    append_episodes(tmp_path)
    assert_in_order(read_log(tmp_path))


def test_a_delta_table_that_has_moved_some_rows_has_no_order(tmp_path):
    append_episodes(tmp_path)
    deltalake.DeltaTable(tmp_path).delete("reward = 31")
    with pytest.raises(FormatError, match="nothing tells the files' order"):
        read_log(tmp_path)


def test_two_deletes_on_one_file_do_not_drop_it(tmp_path):
    write_delta(tmp_path, 1)
    pq.write_table(
        TABLE.select(["floor", "reward"]).rename_columns(["action", "reward"]), tmp_path / "a.parquet"
    )
    first, second = (vector("u", place * 10) for place in ("0:", "1:"))
    commit(tmp_path, DELETIONS, add("a.parquet", deletionVector=first))
    removal = {"remove": {"path": "a.parquet", "dataChange": True, "deletionVector": first}}
    commit(tmp_path, add("a.parquet", deletionVector=second), removal)
    with pytest.raises(FormatError, match="deletion vectors"):
        read_log(tmp_path)


@pytest.mark.parametrize("by_action", [False, True])
def test_files_in_no_known_order_are_refused_where_it_matters(tmp_path, by_action):
    def write(table, folder):
        for start in (0, 20):
            pq.write_to_dataset(table.slice(start, 20), folder, ["action"] if by_action else None)
        return folder

    with_ids = EPISODES.append_column("episode", pa.array(STEPS // 15))
    with pytest.raises(FormatError, match="nothing tells the files' order"):
        read_log(write(with_ids, tmp_path / "no steps"))
    log = read_log(write(with_ids.append_column("step", pa.array(STEPS)), tmp_path / "steps"))
    assert_array_equal(log.decisions.reward, STEPS[:40])


def test_a_partition_may_start_with_an_underscore(tmp_path):
    pq.write_to_dataset(TABLE.append_column("_src", pa.array(list("aabb"))), tmp_path, ["_src"])
    assert read_log(tmp_path).schema.features[-1].categories == ("a", "b")
