"""A trained model reads every later log with its own schema."""

import itertools

import pytest
from numpy.testing import assert_equal

import twinrl
from twinrl.backends import runtime
from twinrl.core.errors import FormatError
from twinrl.offline import evaluate, read_log, train
from twinrl.records.log_schema import METADATA_KEY

QUICK = {"steps": 100, "learning_rate": 0.01, "holdout": 0}
BEST = {"SW1A": "coat", "N1": "hat", "01234": "coat", "05555": "hat"}


def write_log(path, postcodes, repeats=20):
    """Each of two actions is logged equally often, and only the postcode's best one pays."""
    rows = [
        f"{code},{action},{int(action == BEST.get(code))},0.5\n"
        for code, action in itertools.product(postcodes, ("coat", "hat"))
    ]
    text = "postcode,action,reward,propensity\n" + "".join(rows * repeats)
    path.write_text(text)
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("postcodes")
    train(write_log(folder / "log.csv", ["SW1A", "N1", *BEST]), QUICK, "torch", folder / "run")
    return folder / "run"


@pytest.fixture
def later(tmp_path):
    return write_log(tmp_path / "later.csv", ["01234", "05555"])


def test_a_later_log_with_only_the_postcodes_that_look_like_numbers(run, later):
    for source in (later, read_log(later)):
        found = evaluate(source, run, resamples=20)
        assert found["is"].value == pytest.approx(1)
        assert not any("postcode" in warning for warning in found.warnings)


def test_a_served_row_with_such_a_postcode(run):
    policy = twinrl.Policy(twinrl.load(run, "numpy"))
    assert {code: policy.act({"postcode": code}) for code in BEST} == BEST


def test_a_run_that_starts_from_the_model_reads_as_it_does(run, later):
    model = train(later, {"steps": 1, "init": {"from": str(run)}}, "torch")
    assert evaluate(later, model, resamples=20)["is"].value == pytest.approx(1)


def test_a_run_that_takes_only_the_encoder_keeps_the_other_spellings_of_its_categories(run, tmp_path):
    source = twinrl.load(run, "numpy")
    runtime(source).metadata[METADATA_KEY]["aliases"] = {"Islington": "N1"}
    twinrl.save(source, tmp_path / "source")
    config = {"steps": 1, "init": {"from": str(tmp_path / "source"), "only": ["encoder"]}}
    log = write_log(tmp_path / "log.csv", ["SW1A", "N1"])
    expected = twinrl.get_weights(train(log, config, "torch"))
    log.write_text(log.read_text().replace("N1", "Islington"))
    assert_equal(twinrl.get_weights(train(log, config, "torch")), expected)


def test_unknown_categories_are_warned_of(run, tmp_path):
    found = evaluate(write_log(tmp_path / "later.csv", ["1234", "05555"]), run, resamples=20)
    assert any("50% of the decisions, postcode has a category" in warning for warning in found.warnings)


def test_text_where_the_model_takes_a_number_is_refused():
    model = train({"size": [1, 2], "action": [0, 1], "reward": [0, 1]}, {"steps": 1}, "torch")
    with pytest.raises(FormatError, match=r"row 1: size: .*the model takes a number"):
        evaluate({"size": ["S", "M"], "action": [0, 1], "reward": [0, 1]}, model)


def test_continuous_actions_that_happen_to_be_whole():
    log = {"x": [1, 1], "action": [0.5, 2.0], "reward": [0, 1]}
    model = train(log, QUICK | {"steps": 30}, "torch")
    assert evaluate(log | {"action": [2, 2], "reward": [1, 1]}, model)["fqe"].value == pytest.approx(1)


def test_a_number_that_only_the_models_decimal_mark_settles(tmp_path):
    rows = "price;action;reward;propensity\n{0};a;1;1\n{0};a;3;1\n"
    (tmp_path / "log.csv").write_text(rows.format("0,5"))
    model = train(tmp_path / "log.csv", {"steps": 1}, "torch")
    (tmp_path / "later.csv").write_text(rows.format("1").replace(";3;", ";1,200;"))
    assert evaluate(tmp_path / "later.csv", model)["logged"].value == pytest.approx(1.1)
