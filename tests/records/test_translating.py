"""A trained model takes raw records, and answers as its log writes actions."""

import csv

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twinrl
from twinrl.backends import runtime
from twinrl.core.preprocessors.scale_features import MISSING, Column, FeatureScaler
from twinrl.offline import evaluate, train
from twinrl.records.translating import translator

QUICK = {"steps": 150, "learning_rate": 0.01, "holdout": 0}


def test_scaling_by_hand(ops):
    scaler = FeatureScaler(
        [
            Column(center=10, scale=2, flag_missing=True),
            Column(kind="skewed", unit=3, center=1),
            Column(kind="category", codes=2),
            Column(levels=[5, 7], scale=10),
        ]
    )
    raw = [[14, 3 * (np.e**2 - 1), 1, 7], [np.nan, -3 * (np.e - 1), -1, 6], [1e9, MISSING, MISSING, 5]]
    expected = [[2, 1, 0.7, 0, 1, 0, 1, 0], [0, -2, 0.6, 0, 0, 0, 0, 1], [10, 0, 0.5, 0, 0, 1, 0, 0]]
    assert_allclose(ops.to_numpy(scaler(ops, ops.asarray(np.array(raw)))), expected, atol=1e-12)


@pytest.fixture(scope="module")
def rows():
    """Mail pays in Oslo, a call where income is unknown, and otherwise waiting pays for the poor."""
    rng, made = np.random.default_rng(0), []
    for action in rng.choice(["call", "mail", "wait"], 900).tolist():
        state = {"city": str(rng.choice(["Oslo", "Rome"]))}
        state |= {"income": rng.choice([2e4, 9e5]) + rng.normal()} if rng.random() < 0.7 else {}
        best = "mail" if state["city"] == "Oslo" else "wait" if state.get("income", 1e6) < 1e5 else "call"
        made.append(
            {"state_features": state, "action": action, "reward": int(action == best), "propensity": 1 / 3}
        )
    return made


@pytest.fixture(scope="module")
def run(tmp_path_factory, rows):
    train(rows, QUICK, "torch", folder := tmp_path_factory.mktemp("run"))
    return folder


def test_raw_records_on_every_backend(run, backend):
    policy = twinrl.Policy(twinrl.load(run, backend))
    assert policy.act({"income": 20_000, "city": "Rome"}) == "wait"
    assert policy.act({"state_features": {"city": " Oslo", "income": "20000"}, "reward": 0}) == "mail"
    for income in ({}, {"income": None}, {"income": float("nan")}):
        assert policy.act({"city": "Rome"} | income) == "call"
    assert policy.act({"city": "Lima", "income": 1e30}) in ("call", "mail", "wait")
    assert policy.act({"city": "Oslo", "possible_actions": ["wait", "fax"]}) == "wait"


def test_batches_of_records(run):
    records = [{"city": "Rome", "income": 2e4}, {"city": "Oslo", "income": None}]
    policy = twinrl.Policy(twinrl.load(run, "numpy"))
    for batch in (records, pd.DataFrame(records), {"city": ["Rome", "Oslo"], "income": [2e4, None]}):
        assert policy.step(batch).action.tolist() == ["wait", "mail"]


def test_its_own_decisions_can_be_logged_and_evaluated(run, rows):
    policy = twinrl.Policy(twinrl.load(run, "numpy"), temperature=0.5)
    # Oslo alone gives its category another code than it has in the model.
    states = [row["state_features"] for row in rows if row["state_features"]["city"] == "Oslo"][:200]
    decision = policy.step(states)
    log = {"state": states, "action": decision.action, "propensity": np.exp(decision.log_prob)}
    found = evaluate(log | {"reward": np.ones(200)}, policy, resamples=20)
    assert set(decision.action) == {"call", "mail", "wait"}
    assert found["is"].value == pytest.approx(1, abs=1e-5) and found.effective_sample_size == pytest.approx(
        200
    )


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"town": "Rome"}, "none of the features city, income"),
        ({"city": "Rome", "income": "high"}, "income: expected a finite number"),
        (["Rome"], "got 1 values"),
        ({"city": "Rome", "possible_actions": []}, "one or more"),
        ({"city": "Rome", "possible_actions": ["fax"]}, "knows none"),
    ],
)
def test_bad_records(run, record, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.Policy(twinrl.load(run, "numpy")).act(record)


@pytest.mark.parametrize(
    ("actions", "in_environment"),
    [
        (["0", "1"], 1),
        ([3, 7], 7),
        ([[1, 0], [0, 1]], 1),
        ([{"4": 1.0}, {"5": 1.0}], 1),
        ([[0.5], [2.5]], [2.5]),
    ],
)
def test_a_record_gets_the_logs_action_and_an_observation_the_environments(actions, in_environment):
    log = {"state": [{"1": 5, "0": 1}] * 2, "action": actions, "reward": [0, 1]}
    policy = twinrl.Policy(train(log, QUICK | {"steps": 30}, "torch"))
    assert np.array_equal(policy.act({"0": 1, "1": 5}), actions[1])
    assert np.array_equal(policy.act(np.array([1.0, 5.0])), in_environment)


def test_a_native_call_takes_nan_as_missing(run, backend):
    model = twinrl.load(run, backend)
    outputs = model(np.array([[1, np.nan], [1, MISSING]], np.float32))
    values = runtime(model).ops.to_numpy(outputs["q_values"])
    assert np.isfinite(values).all() and (values[0] == values[1]).all()


def test_a_trained_model_has_parity(run):
    assert twinrl.check_parity(twinrl.load(run, "torch")).ok


def test_a_spreadsheets_row_is_read_as_its_log_was(tmp_path):
    text = "Preis;Quote;Stufe;Neu;action;reward\n1.200;12,5%;1,5;WAHR;a;1\n3,5;50%;2;FALSCH;b;0\n"
    (tmp_path / "log.csv").write_text(text)
    model = train(tmp_path / "log.csv", {"steps": 1, "log": {"categorical": "Stufe"}}, "torch")
    reader = translator(runtime(model))
    read = [reader.one(row, None)[0] for row in csv.DictReader(text.splitlines(), delimiter=";")]
    assert_allclose(read, [[1200, 0.125, 0, 1], [3.5, 0.5, 1, 0]])
    assert_allclose(
        reader.one({"preis": "0.5", "QUOTE": 1, "Stufe": 1.5, "Neu": True}, None)[0], [0.5, 1, 0, 1]
    )


def test_a_category_that_pandas_wrote_as_a_float_is_its_whole_number(tmp_path):
    (tmp_path / "log.csv").write_text("shop,action,reward\n3.0,a,1\n7.0,a,1\n,a,1\n")
    model = train(tmp_path / "log.csv", {"steps": 1, "log": {"categorical": "shop"}}, "torch")
    assert translator(runtime(model)).one({"shop": 7}, None)[0] == [1]


def test_truth_values_are_answered_as_such():
    model = train({"x": [1, 1], "action": [False, True], "reward": [1, 0]}, QUICK | {"steps": 30}, "torch")
    assert twinrl.Policy(model).act({"x": 1}) is False


def test_a_mask_of_another_length_is_no_list_of_actions():
    policy = twinrl.Policy(
        train({"x": [1] * 3, "action": [0, 1, 2], "reward": [0] * 3}, {"steps": 1}, "torch")
    )
    with pytest.raises(twinrl.TwinRLError, match="expected a mask of 3"):
        policy.act({"x": 1, "possible_actions": [0, 0, 1, 0]})
    assert policy.act({"x": 1, "possible_actions": np.nan}) == policy.act({"x": 1})
