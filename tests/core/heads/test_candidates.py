"""Who reads the candidates, and that neither their order nor their padding counts."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from tests.models import THREE, VECTOR, build, call, normal

FOUR = spaces.Discrete(4)
QUEUE = spaces.Dict(jobs=spaces.Sequence(VECTOR), state=VECTOR)
READS_JOBS = {"type": "multi_input", "inputs": {"jobs": {"type": "set", "with_length": True}}}
POINTER = {"candidates_key": "jobs"}
ATTENDING = {**POINTER, "candidate_attention": {"heads": 2}}


def queue(jobs, length):
    """One row, whose `jobs [4, 4]` are padding from `length` on."""
    return {"jobs": {"values": jobs[None], "length": np.array([length])}, "state": np.ones((1, 4))}


def moved_by_another_job(spec):
    """Whether a change to the last job moves the value, and the gap between the first two logits."""
    model, jobs = build(spec, QUEUE, FOUR), normal(4, 4)
    before, after = (call(model, queue(x, 3)) for x in (jobs, jobs + np.eye(4)[2][:, None]))
    gaps = [np.diff(outputs["dist_inputs"][0, :2]) for outputs in (before, after)]
    return not np.allclose(before["value"], after["value"]), not np.allclose(*gaps)


@pytest.mark.parametrize(
    ("spec", "value_moves", "logits_move"),
    [
        ({"head": POINTER}, False, False),
        ({"head": ATTENDING}, False, True),
        ({"head": POINTER, "encoder": READS_JOBS}, True, True),
        ({"head": POINTER, "encoder": "mlp", "value_tower": {"encoder": READS_JOBS}}, True, False),
    ],
)
def test_an_encoder_reads_the_candidates_if_it_names_them(spec, value_moves, logits_move):
    assert moved_by_another_job(spec) == (value_moves, logits_move)


def test_a_normaliser_may_name_candidates_that_only_the_value_reads():
    normalize = {"type": "normalize", "keys": ["jobs", "state"]}
    spec = {"head": POINTER, "value_tower": {"encoder": READS_JOBS}, "preprocessors": [normalize]}
    model = twinrl.build(spec, QUEUE, FOUR, "numpy")
    twinrl.update_statistics(model, queue(np.arange(4.0).repeat(4).reshape(4, 4), 3))
    assert_allclose(twinrl.get_weights(model)["preprocessors.0.value_tower.jobs.values.mean"], 1)


def test_the_candidates_may_be_the_whole_observation():
    model = build({"head": POINTER}, spaces.Dict(jobs=spaces.Sequence(VECTOR)), FOUR)
    assert twinrl.Policy(model).act({"jobs": [np.ones(4)]}) == 0


@pytest.mark.parametrize(
    ("head", "scores"),
    [(ATTENDING, "dist_inputs"), ({**ATTENDING, "type": "parametric_q", "dueling": True}, "q_values")],
)
def test_neither_order_nor_padding_reaches_the_scores_the_value_or_the_memory(backend, head, scores):
    spec = {"encoder": READS_JOBS, "memory": {"type": "gru", "size": 3}, "head": head}
    model, jobs = build(spec, QUEUE, FOUR, backend), normal(2, 4, 4)

    def outputs(jobs):
        obs = {"jobs": {"values": jobs[None], "length": np.array([[3, 2]])}, "state": np.ones((1, 2, 4))}
        return call(model, obs, lengths=[1])

    shuffled = jobs[:, [2, 0, 1, 3]]
    shuffled[0, 3] = shuffled[1] = np.nan  # The last job is padding, and so is the whole of the second step.
    plain, found = outputs(jobs), outputs(shuffled)
    assert_allclose(found[scores][0, 0], plain[scores][0, 0, [2, 0, 1, 3]])
    assert_allclose(found["value"], plain["value"])
    for key, state in plain["state"].items():
        assert_allclose(found["state"][key], state)


def test_with_length_tells_two_equal_items_from_one():
    encoder = {"type": "set", "max_length": 4, "element": {"type": "mlp", "hidden": []}, "with_length": True}
    model = build({"encoder": encoder, "head": None}, spaces.Sequence(VECTOR))
    features = call(model, [[np.ones(4)], [np.ones(4)] * 2, []])["features"]
    assert_array_equal(features, [[1, 1, 1, 1, 0.25], [1, 1, 1, 1, 0.5], [0, 0, 0, 0, 0]])


def test_a_part_of_a_product_may_point():
    actions = spaces.Tuple([THREE, FOUR, VECTOR])
    model = build({"head": {"candidates": {1: "jobs"}}}, QUEUE, actions)
    outputs = call(model, queue(normal(4, 4), 2))
    assert outputs["action_mask"].tolist() == [[1, 1, 1, 1, 1, 0, 0]]
    swapped = call(model, queue(normal(4, 4)[[1, 0, 2, 3]], 2))
    assert_allclose(swapped["dist_inputs"], outputs["dist_inputs"][:, [0, 1, 2, 4, 3, *range(5, 15)]])


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (POINTER, r"`candidates: \{PART: KEY\}`"),
        ({"candidates": {"jb": "jobs"}}, "head.candidates.jb: the space has no part 'jb'"),
        ({"candidates": {"speed": "jobs"}}, "head.candidates.speed: .*Discrete"),
        ({"candidates": {"job": "state"}}, "must name a Sequence"),
        ({"candidates": {"job": "jobs", "tool": "jobs"}}, "the same number of choices"),
        ({"candidates": {"job": "jobs"}, **POINTER}, "not both"),
        ({"candidates": {"job": "jobs"}, "candidate_attention": {}}, "needs a candidates_key beside it"),
    ],
)
def test_candidates_that_do_not_fit_are_refused(head, message):
    with pytest.raises(twinrl.SpecError, match=message):
        build({"head": head}, QUEUE, spaces.Dict(job=FOUR, tool=THREE, speed=VECTOR))
