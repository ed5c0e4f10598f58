"""A trained model reads every later log with its own schema."""

import itertools

import pytest
from numpy.testing import assert_equal

import twinrl
from twinrl.backends import runtime
from twinrl.core.errors import FormatError, InputError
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
    assert evaluate(later, model, held_out=False, resamples=20)["is"].value == pytest.approx(1)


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


def test_labels_in_another_case_are_the_models_own(run, tmp_path):
    later = write_log(tmp_path / "later.csv", ["SW1A", "N1"])
    later.write_text(later.read_text().replace("SW1A", "sw1a").replace("N1", "n1").replace("hat", "HAT"))
    assert evaluate(later, run, resamples=20)["is"].value == pytest.approx(1)
    policy = twinrl.Policy(twinrl.load(run, "numpy"))
    assert [policy.act({"postcode": code}) for code in ("sw1a", "n1")] == ["coat", "hat"]
    assert policy.act({"postcode": "SW1A", "possible_actions": ["HAT"]}) == "hat"


TWO_FEATURES = {"x1": [1, 2], "x2": [3, 5], "action": [0, 1], "reward": [0, 1]}


@pytest.fixture(scope="module")
def two_features():
    return train(TWO_FEATURES, {"steps": 1}, "torch")


def test_a_later_log_that_lacks_a_feature_is_refused(two_features):
    later = {name: column for name, column in TWO_FEATURES.items() if name != "x2"}
    with pytest.raises(InputError, match="lacks what the model reads: x2"):
        evaluate(later, two_features)
    assert evaluate(later | {"x2": [None, None]}, two_features)["logged"].value == 0.5


def test_a_served_row_with_a_misspelt_key_is_refused(two_features):
    policy = twinrl.Policy(two_features)
    with pytest.raises(InputError, match=r"no feature 'xl'. Did you mean 'x1'"):
        policy.act({"xl": 1, "x2": 3})
    missing = policy.act({"x2": 3})
    assert (
        policy.act({"x1": None, "xl": 1, "x2": 3}) == policy.act({"x2": 3, "x3": 1, "reward": 0}) == missing
    )


def test_a_models_own_log_is_scored_on_its_held_out_episodes(tmp_path):
    log = write_log(tmp_path / "log.csv", ["SW1A", "N1"], repeats=100)
    model = train(log, QUICK | {"holdout": 0.25}, "torch")
    found = evaluate(log, model, resamples=20)
    assert (found.episodes, found.held_out, found.verdict) == (100, True, "better")
    everything = evaluate(log, model, held_out=False, resamples=20)
    assert (everything.episodes, everything.verdict) == (400, "unsupported")

    # Appended rows count as held out, though they make another postcode the commonest.
    log.write_text(log.read_text() + "N1,hat,1,0.5\nN1,coat,0,0.5\n" * 15)
    assert evaluate(log, model, resamples=20).episodes == 130
    assert (
        evaluate(write_log(tmp_path / "other.csv", ["N1", "SW1A"], 110), model, resamples=20).episodes == 440
    )


def test_a_rare_spelling_does_not_hide_the_models_own_log():
    shops = [f"shop {index}" for index in range(512)] * 2 + ["SHOP 1"]
    log = {"shop": shops, "action": [0] * len(shops), "reward": [1] * len(shops)}
    assert evaluate(log, train(log, {"steps": 1, "evaluate_every": None}, "torch"), resamples=20).held_out
