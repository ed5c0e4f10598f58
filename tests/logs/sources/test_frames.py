"""A frame's named index counts as columns, and columns of any usual name or type are understood."""

import uuid

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from twinrl.backends import runtime
from twinrl.offline import read_log, train
from twinrl.records.translating import translator

FRAME = pd.DataFrame(
    {"episode": [5, 5, 6, 6], "step": [1, 0, 0, 1], "x": [0.5] * 4, "action": 0, "reward": [2, 1, 3, 4]}
)


def check_episodes(log):
    assert log.episodes == 2
    assert_array_equal(log.decisions.reward, [1, 2, 3, 4])


@pytest.mark.parametrize("index", [["episode", "step"], "episode", "step"])
def test_a_named_index_counts_as_columns(index):
    check_episodes(read_log(FRAME.set_index(index)))


def test_an_index_that_repeats_a_column_is_read_once():
    check_episodes(read_log(FRAME.set_index("episode", drop=False)))


def test_a_range_index_that_parquet_keeps_only_in_its_metadata(tmp_path):
    frame = FRAME.drop(columns="step").rename_axis("step")
    frame.to_parquet(tmp_path / "log.parquet")
    for source in (tmp_path / "log.parquet", pa.Table.from_pandas(frame)):
        assert read_log(source).fields["sequence_number"] == "step"


def test_an_unnamed_index_is_noted_unless_it_numbers_the_rows():
    assert any("index is not read" in note for note in read_log(FRAME.set_axis(list("abcd"))).notes)
    assert not any("index" in note for note in read_log(FRAME).notes)


def test_a_served_frame_keeps_its_index():
    frame = pd.DataFrame({"city": ["Oslo", "Rome"], "x": [3, 4], "action": 0, "reward": 1}).set_index("city")
    reader = translator(runtime(train(frame, {"steps": 1}, "torch")))
    assert_array_equal(reader.batch(frame, None)[0], [[0, 3], [1, 4]])


def test_rllibs_column_names():
    log = read_log(
        {
            "eps_id": [1, 1, 2],
            "obs": [[0.0], [1.0], [5.0]],
            "new_obs": [[1.0], [2.0], [6.0]],
            "actions": [0, 1, 0],
            "rewards": [1, 1, 1],
            "terminateds": [False, True, False],
            "truncateds": [False, False, True],
        }
    )
    assert log.fields["mdp_id"] == "eps_id"
    assert_array_equal(log.decisions.terminal, [False, True, False])
    assert_array_equal(log.features[log.decisions.next_state], [[1], [2], [6]])
    assert not any("not used" in note for note in log.notes)


def test_new_obs_in_flat_columns():
    log = read_log({"obs_0": [0.0], "new_obs_0": [1.0], "action": [0], "reward": [1], "done": [False]})
    assert_array_equal(log.features, [[0], [1]])


@pytest.mark.parametrize("container", ["objects", "bytes", "parquet"])
def test_episode_ids_of_uuid_type(tmp_path, container):
    ids = [uuid.UUID(int=2**127 + episode) for episode in FRAME["episode"]]
    source = FRAME.assign(episode=ids if container == "objects" else [each.bytes for each in ids])
    if container == "parquet":
        columns = dict(FRAME.items()) | {"episode": pa.array([each.bytes for each in ids], pa.uuid())}
        pq.write_table(pa.table(columns), source := tmp_path / "log.parquet")
    check_episodes(read_log(source))


@pytest.mark.parametrize("container", ["frame", "rows", "parquet", "csv"])
def test_durations_are_seconds(tmp_path, container):
    durations = pd.to_timedelta([1.5, 90, 86_400, 0], unit="s")
    source = frame = FRAME.assign(x=durations, time_diff=durations, step=range(4))
    if container == "rows":
        source = frame.to_dict("records")
    elif container == "parquet":
        frame.to_parquet(source := tmp_path / "log.parquet")
    elif container == "csv":
        frame.to_csv(source := tmp_path / "log.csv", index=False)
    log = read_log(source)
    assert_array_equal(log.features[:, 0], [1.5, 90, 86_400, 0])
    assert_array_equal(log.decisions.time_diff, [1.5, 90, 86_400, 0])


def test_a_served_duration_is_seconds():
    frame = FRAME.assign(x=pd.to_timedelta([1, 2, 3, 4], unit="s"))
    reader = translator(runtime(train(frame, {"steps": 1}, "torch")))
    for value in (pd.Timedelta(seconds=90), "0 days 00:01:30", 90):
        assert reader.one({"x": value}, None)[0] == [90]


@pytest.mark.parametrize("chunks", [1, 2])
def test_categories_as_polars_gives_them(chunks):
    labels = pa.array(["Oslo", "Rome"], pa.string_view())
    column = pa.DictionaryArray.from_arrays(pa.array([1, 0, 1], pa.uint32()), labels)
    table = pa.table({"city": column, "action": column, "reward": [1, 2, 3]})
    log = read_log(pa.concat_tables([table] * chunks))
    assert log.schema.features[0].categories == ("Rome", "Oslo")
    assert_array_equal(log.choices.taken, [1, 0, 1] * chunks)
