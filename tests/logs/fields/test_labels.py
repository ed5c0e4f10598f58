"""Actions and categories stay as they were written."""

import json

import numpy as np
import pytest

import twinrl
from twinrl.core.errors import FormatError
from twinrl.logs.options import LogOptions
from twinrl.logs.reading import as_log
from twinrl.offline import read_log, train
from twinrl.records.log_schema import LogSchema


@pytest.fixture
def csv(tmp_path):
    def write(*lines):
        (tmp_path / "log.csv").write_text("\n".join(lines) + "\n")
        return tmp_path / "log.csv"

    return write


def logged_actions(log):
    return [log.actions[index] for index in log.choices.taken[log.decisions.state]]


@pytest.mark.parametrize("labels", [["042", "42", "7"], ["0042", "0107"], ["+1", "1"], ["007", "X1"]])
def test_actions_stay_as_written(csv, labels):
    assert logged_actions(read_log(csv("action,reward", *(f"{label},1" for label in labels)))) == labels


def test_padded_actions_stay_apart_across_files(tmp_path):
    (tmp_path / "a.csv").write_text("action,reward\n42,1\n")
    (tmp_path / "b.csv").write_text("action,reward\n042,1\n")
    assert logged_actions(read_log(tmp_path)) == ["42", "042"]


@pytest.mark.parametrize(("known", "read"), [((7, 42), [42, 7]), (("007", "42"), ["042", "007"])])
def test_a_padded_action_is_a_number_only_to_a_model_of_integers(csv, known, read):
    log = as_log(csv("action,reward", "042,1", "007,1"), LogOptions(), LogSchema(actions=known))
    assert logged_actions(log) == read


def test_padded_possible_actions_stay_as_written(csv):
    log = read_log(csv("action,possible_actions,reward", "042,042|7,1", "42,42|7,1"))
    allowed = [np.array(log.actions)[mask].tolist() for mask in log.choices.masks[np.arange(2)]]
    assert allowed == [["7", "042"], ["7", "42"]]


def test_the_actions_flag_takes_padded_names(csv, cli):
    path = csv("action,reward", "0107,1", "0042,0")
    status, out, err = cli("offline", "inspect", path, "--actions", "0042,0107", "--json")
    assert status == 0, err
    assert [name in json.dumps(json.loads(out)["actions"]) for name in ("0042", "0107")] == [True, True]


def test_a_model_answers_with_the_written_label(csv):
    path = csv("x,action,reward", "1,042,1", "1,42,0", "1,7,0")
    policy = twinrl.Policy(train(path, {"steps": 40, "learning_rate": 0.01}, "torch"))
    assert policy.act({"x": 1}) == "042"
    assert policy.act({"x": 1, "possible_actions": ["42"]}) == "42"


@pytest.mark.parametrize("form", ["%.18e", "%.2f", "%.1E"])
def test_whole_numbers_printed_as_floats_are_integers(tmp_path, form):
    table = [[0.5, 1, 2], [1.5, 0, 3]]
    np.savetxt(tmp_path / "log.csv", table, form, ",", header="x,action,reward", comments="")
    log = read_log(tmp_path / "log.csv")
    assert log.actions == (0, 1)
    assert logged_actions(log) == [1, 0]


def test_postcodes_are_categories_though_most_are_digits(csv):
    codes = ["01234", "01234", "05555", "SW1A"]
    log = read_log(csv("postcode,action,reward", *(f"{code},a,1" for code in codes)))
    assert log.schema.features[0].categories == ("01234", "05555", "SW1A")


@pytest.mark.parametrize("names", [("a.csv", "b.csv"), ("b.csv", "a.csv")])
def test_a_column_has_one_meaning_in_all_files(tmp_path, names):
    (tmp_path / names[0]).write_text("postcode,action,reward\n1234,a,1\n")
    (tmp_path / names[1]).write_text("postcode,action,reward\nN1,a,1\nN1,a,1\nE2,a,1\n")
    assert read_log(tmp_path).schema.features[0].categories == ("N1", "1234", "E2")


@pytest.mark.parametrize("names", [("a.csv", "b.csv"), ("b.csv", "a.csv")])
def test_a_leading_zero_in_any_file_makes_whole_numbers_categories(tmp_path, names):
    (tmp_path / names[0]).write_text("area,action,reward\n12345,a,1\n23456,a,1\n")
    (tmp_path / names[1]).write_text("area,action,reward\n01234,a,1\n")
    assert read_log(tmp_path).schema.features[0].categories == ("01234", "12345", "23456")


def test_padded_numbers_among_fractions_are_numbers(csv):
    assert read_log(csv("size,action,reward", "07,a,1", "8.5,a,1")).features.tolist() == [[7], [8.5]]


def test_a_stray_word_among_numbers_is_refused(csv):
    with pytest.raises(FormatError, match="line 4: size: expected a number"):
        read_log(csv("size,action,reward", "1,a,1", "2,a,1", "big,a,1"))


@pytest.mark.parametrize("other", ["SAN JOSE", "San Jose.", "San\u00a0Jose", "\uff33an Jose"])
def test_categories_that_look_alike_stay_apart_with_a_note(other):
    log = read_log({"city": ["San Jose", other], "action": [0, 1], "reward": [0, 1]})
    assert len(log.schema.features[0].categories) == 2
    assert any("city has categories that differ only" in note for note in log.notes)
