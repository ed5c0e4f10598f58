"""A vector in a cell is a vector, however Python printed it."""

import json

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from twinrl.backends import runtime
from twinrl.core.errors import FormatError
from twinrl.offline import read_log, train
from twinrl.records.translating import translator

FORMS = [
    "array([{}, {}])",
    "array([{}, {}], dtype=float32)",
    "np.array([{},\n       {}])",
    "Array([{}, {}], dtype=float32)",
    "tensor([{}, {}], device='cuda:0', grad_fn=<AddBackward0>)",
    "<tf.Tensor: shape=(2,), dtype=float32, numpy=array([{}, {}], dtype=float32)>",
    "tf.Tensor([{} {}], shape=(2,), dtype=float32)",
    "[np.float64({}), np.float64({})]",
    "({}, {})",
    "[{} {}]",
    "[[{}]\n [{}]]",
    "{{'a': array([{}]), 'b': {}}}",
]
STATES = [[0.1, 0.2], [-3.0, 4e-05]]


def printed_log(form, column="state"):
    return pd.DataFrame({column: [form.format(*state) for state in STATES], "action": [0, 1], "reward": 1})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("column", ["state", "position"])
def test_a_printed_vector_in_a_csv(tmp_path, form, column):
    printed_log(form, column).to_csv(tmp_path / "log.csv", index=False)
    assert_allclose(read_log(tmp_path / "log.csv").features, STATES, rtol=1e-6)


def test_a_printed_vector_in_other_formats(tmp_path):
    frame = printed_log(FORMS[0])
    frame.to_parquet(tmp_path / "log.parquet")
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, frame.to_dict("records"))))
    for source in (frame, tmp_path / "log.parquet", tmp_path / "log.jsonl"):
        assert_allclose(read_log(source).features, STATES, rtol=1e-6)


def test_a_served_row_may_hold_a_printed_vector():
    frame = printed_log(FORMS[0])
    reader = translator(runtime(train(frame, {"steps": 1}, "torch")))
    assert_allclose([reader.one(row, None)[0] for row in frame.to_dict("records")], STATES, rtol=1e-6)


@pytest.mark.parametrize(
    ("form", "message"),
    [("array([{}, ..., {}])", "printed with `...`"), ("array([{}, abs({})])", "expected a list or a map")],
)
def test_a_vector_that_is_cut_short_or_is_code_is_refused(form, message):
    with pytest.raises(FormatError, match=f"row 1: state: .*{message}"):
        read_log(printed_log(form))


def test_a_word_in_brackets_is_a_category():
    log = read_log({"city": ["[unknown]", "[unknown]"], "action": [0, 1], "reward": [0, 1]})
    assert log.schema.features[0].categories == ("[unknown]",)
