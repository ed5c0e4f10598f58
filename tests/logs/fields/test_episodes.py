"""Actions, the sets that they came from, and how episodes stop."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from twinrl import TwinRLError
from twinrl.offline import read_log


def events(*lengths, closed=True, **fields):
    rows = []
    for episode, length in enumerate(lengths):
        for step in range(length + closed):
            acts = step < length
            rows.append(
                {"mdp_id": episode, "sequence_number": 2 * step, "state": [step], "reward": int(acts)}
            )
            rows[-1] |= {"action": "ab"[step % 2] if acts else None, "possible_actions": ["a", "b"] * acts}
            rows[-1] |= fields
    return rows


@pytest.mark.parametrize(
    ("actions", "possible", "names"),
    [
        ([2, 0], [[0, 2], [0, 1]], (0, 1, 2)),
        ([2, 0], [[1, 0, 1], [1, 1, 0]], (0, 1, 2)),
        (["2", "0"], [[True, False, True], [True, True, False]], ("0", "1", "2")),
        (["x10", "x1"], [["x10", "x1"], ["x1", "x2"]], ("x1", "x2", "x10")),
        ([[0, 0, 1], [1, 0, 0]], [[1, 0, 1], [1, 1, 0]], (0, 1, 2)),
        ([[0, 0, 1], [1, 0, 0]], [[[1, 0, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 0]]], (0, 1, 2)),
    ],
)
def test_discrete_actions(actions, possible, names):
    log = read_log({"action": actions, "possible_actions": possible, "reward": [0, 0]})
    assert log.actions == names
    assert_array_equal(log.choices.taken, [2, 0])
    assert_array_equal(log.choices.masks, [[1, 0, 1], [1, 1, 0]])


def test_zero_and_one_are_a_list_until_an_entry_repeats():
    def masks(possible):
        return read_log({"action": [1, 1], "possible_actions": possible, "reward": [0, 0]}).choices.masks

    assert_array_equal(masks([[0, 1], [0, 1]]), [[1, 1], [1, 1]])
    assert_array_equal(masks([[0, 1], [1, 1]]), [[0, 1], [1, 1]])


def test_listed_names_give_masks_their_order():
    columns = {"action": ["up", "down"], "action_mask": [[1, 0], [0, 1]], "reward": [0, 0]}
    assert_array_equal(read_log(columns, actions=["up", "down"]).choices.taken, [0, 1])


def test_candidates_of_varying_length():
    first, second, third = {"4": 1.0}, {"5": 2.0}, {"4": 3.0, "5": 3.0}
    possible = [[first, second, third], [second]]
    choices = read_log({"action": [third, second], "possible_actions": possible, "reward": [0, 0]}).choices
    candidates, counts = choices.padded(np.arange(2), 3)
    assert_array_equal(choices.taken, [2, 0])
    assert_array_equal(counts, [3, 1])
    assert_array_equal(candidates[0], [[1, 0], [0, 2], [3, 3]])


@pytest.mark.parametrize("actions", [[0.5, -1], [[0.5], [-1]], [{"3": 0.5}, {"3": -1}], ["0.5", "-1"]])
def test_continuous_actions_may_have_densities(actions):
    log = read_log({"action": actions, "reward": [0, 0], "propensity": [2.5, 0.1]})
    assert log.continuous
    assert_array_equal(log.choices.vectors, [[0.5], [-1]])


def test_a_closing_row_is_a_real_end_unless_a_time_limit_says_otherwise():
    log = read_log(events(1, 2, 2))
    assert (log.rows, log.episodes) == (8, 3)
    assert_array_equal(log.decisions.terminal, [1, 0, 1, 0, 1])
    assert "--time-limit 2" in log.notes[0]

    limited = read_log(events(1, 2, 2), time_limit=2)
    assert_array_equal(limited.decisions.terminal, [1, 0, 0, 0, 0])
    assert_array_equal(limited.features[limited.decisions.next_state[-1]], [2])
    assert limited.choices.masks[limited.decisions.next_state[-1]].all()


def test_an_unmarked_last_row_is_cut_only_where_other_episodes_mark_their_ends():
    unmarked = events(2, closed=False, mdp_id=9)
    for rows, options, ends, word in [
        (unmarked, {}, [0, 1], "Assumed: ended"),
        (events(1) + unmarked, {}, [1, 0, 0], "Assumed: cut"),
        (unmarked, {"last_row": "cut"}, [0, 0], ""),
    ]:
        log = read_log(rows, **options)
        assert_array_equal(log.decisions.terminal, ends)
        assert word in " ".join(log.notes)
        assert log.decisions.next_state[-1] == -1


def test_a_closing_rows_reward_is_kept():
    rows = events(2)
    rows[-1]["reward"] = 10
    assert_array_equal(read_log(rows).decisions.reward, [1, 11])


def test_transitions_end_where_nothing_is_possible():
    rows = [
        {"state": [1], "next_state": [2], "sequence_number": 1, "action": 0, "possible_next_actions": [0, 0]},
        {"state": [0], "next_state": [1], "sequence_number": 0, "action": 1, "possible_next_actions": [1, 1]},
    ]
    log = read_log([row | {"mdp_id": "a", "reward": 1} for row in rows])
    assert_array_equal(log.decisions.terminal, [0, 1])
    assert_array_equal(log.features[log.decisions.next_state], [[1], [2]])
    assert log.choices.taken[log.decisions.next_state[0]] == 0


def test_the_last_state_may_list_no_candidates_for_its_own_action():
    left, right = {"4": 1}, {"5": 1}
    rows = [
        {"sequence_number": 0, "action": left, "possible_actions": [left, right], "next_action": right},
        {"sequence_number": 1, "action": right, "possible_actions": [], "next_action": left},
    ]
    shared = {"mdp_id": 0, "reward": 1, "state": [0], "next_state": [0], "possible_next_actions": []}
    log = read_log([row | shared for row in rows])
    assert_array_equal(log.decisions.terminal, [0, 1])
    assert_array_equal(log.choices.counts[:3], [2, 2, 2])
    assert_array_equal(log.choices.taken[:3], [0, 1, 1])


def test_arrays_with_no_episode_ids_are_split_by_their_flags():
    arrays = {"observations": np.arange(5.0)[:, None], "actions": np.zeros(5, int), "rewards": np.ones(5)}
    arrays |= {"terminals": [0, 1, 0, 0, 0], "timeouts": [0, 0, 1, 0, 0]}
    for extra in ({}, {"next_observations": arrays["observations"] + 1}):
        log = read_log(arrays | extra)
        assert_array_equal(log.lengths, [2, 1, 2])
        assert_array_equal(log.decisions.terminal, [0, 1, 0, 0, 0])


def test_flat_columns_pair_with_their_next_ones():
    log = read_log(
        {"x": [1], "y": [2], "next_y": [4], "next_x": [3], "action": [0], "reward": [1], "done": [0]}
    )
    assert_array_equal(log.features, [[1, 2], [3, 4]])


@pytest.mark.parametrize(("source", "gaps"), [("log", [5, 5]), ("sequence", [2, 2]), ("one", [1, 1])])
def test_time_diff(source, gaps):
    assert_array_equal(read_log(events(2, time_diff=5), time_diff=source).decisions.time_diff, gaps)


def test_times_order_an_episode():
    times = ["2024-03-01T12:00:30Z", "2024-03-01T13:00:00+01:00"]
    columns = {"mdp_id": [0, 0], "timestamp": times, "action": [0, 0], "reward": [2, 1]}
    decisions = read_log(columns, time_diff="sequence").decisions
    assert_array_equal(decisions.reward, [1, 2])
    assert decisions.time_diff[0] == pytest.approx(30)


def test_listed_numbers_are_names_and_not_places():
    columns = {"action": [1, 2], "reward": [0, 0]}
    assert read_log(columns, actions=["2", "1"]).actions == (2, 1)
    with pytest.raises(TwinRLError, match="row 1: action: 0 is not among the actions"):
        read_log(columns | {"action": [0, 2]}, actions=["1", "2"])


def test_a_one_hot_vector_names_a_place_among_listed_numbers():
    log = read_log({"action": [[1, 0, 0], [0, 0, 1]], "reward": [0, 0]}, actions=[2, 1, 0])
    assert_array_equal(log.choices.taken, [0, 2])


def test_an_empty_not_terminal_marks_no_end():
    columns = {"mdp_id": [0, 0], "action": [0, None], "reward": [1, None], "not_terminal": [True, None]}
    assert not read_log(columns).decisions.terminal.any()
