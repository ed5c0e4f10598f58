"""Several agents: which transition each reward and each end belongs to, and how games are scored."""

import functools

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

import twinrl
from tests.envs import games
from twinrl.core.errors import InputError, RunError
from twinrl.envs import EnvConfig, make_env
from twinrl.envs.agent_rows import open_environments


def transitions(factory, steps, copies=1, **config):
    """Return each row's `(time of its turn, reward, time reached, end)`, in the order in which they complete."""
    with open_environments(EnvConfig(factory=factory, **config), copies, seed=0) as envs:
        envs.start()
        by_row = [[] for _ in range(envs.count)]
        agents = len(envs.agents.names)
        for _ in range(steps):
            before = envs.observations
            step = envs.step(np.zeros(envs.count, np.int64))
            for row in np.flatnonzero(step.taken):
                assert before["agent"][row] == step.next_obs["agent"][row] == row % agents
                assert before["observation"][row, 1] == step.next_obs["observation"][row, 1] == row % agents
                end = "terminated" * step.terminated[row].item() + "truncated" * step.truncated[row].item()
                times = before["observation"][row, 0], step.next_obs["observation"][row, 0]
                by_row[row].append((times[0], step.rewards[row], times[1], end))
            assert not step.rewards[~step.taken].any()
        assert envs.steps == steps * copies
    return by_row


def model_for(factory, spec=None, backend="numpy"):
    with make_env(factory) as env:
        return twinrl.build(
            {"mask_key": None} | (spec or {}), env.observation_space, env.action_space, backend
        )


def test_a_reward_in_anothers_turn_belongs_to_the_last_action_and_the_loser_gets_its_own():
    a, b = transitions(games.duel, 3)
    assert a == [(0, 1 + 2, 2, ""), (2, 10, 3, "terminated")]
    assert b == [(1, 3 - 20, 3, "terminated")]


@pytest.mark.parametrize("processes", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_rows_keep_one_order_over_copies_agents_and_games(processes):
    a, b = transitions(games.duel, 3)
    assert transitions(games.duel, 6, copies=3, processes=processes) == [a * 2, b * 2] * 3


def test_an_agent_that_leaves_early_or_joins_late_ends_once():
    assert transitions(games.relay, 5) == [
        [(0, 0, 2, ""), (2, 0, 4, ""), (4, 8, 5, "terminated")],
        [(1, 1 + 2, 3, "terminated")],
        [(3, 4, 5, "terminated")],
    ]
    assert transitions(games.Rounds, 3) == [
        [(0, 0, 1, ""), (1, 1, 2, ""), (2, 2, 3, "terminated")],
        [(0, 1, 1, "terminated")],
        [(2, 4, 3, "terminated")],
    ]


def test_an_agent_with_an_empty_mask_waits_in_a_parallel_environment():
    factory = functools.partial(games.Rounds, {"a": range(3), "b": range(3)}, rests=[("b", 1)])
    assert transitions(factory, 3)[1] == [(0, 1 + 2, 2, ""), (2, 3, 3, "terminated")]


def test_rewards_are_clipped_by_transition():
    assert [reward for _, reward, *_ in transitions(games.duel, 3, reward_clip=2.5)[0]] == [2.5, 2.5]


def test_no_row_shows_an_empty_mask_even_at_a_time_limit_in_anothers_turn():
    with open_environments(EnvConfig(factory=functools.partial(games.duel, truncates=True)), 1, 0) as envs:
        envs.start()
        for _ in range(3):
            assert envs.observations["action_mask"].any(axis=1).all()
            step = envs.step(np.zeros(2, np.int64))
        assert_array_equal(step.truncated, [True, True])
        assert step.next_obs["action_mask"].all()
        assert step.episodes == [((13 - 17) / 2, 3)]
        assert step.episode_metrics == [{"return/a": 13, "return/b": -17}]


def test_a_return_is_the_mean_over_agents_and_a_length_counts_the_environments_steps():
    result = twinrl.evaluate("random", games.Rounds, episodes=2, info_keys="score")
    assert result.returns_by_agent == {"a": (3, 3), "b": (1, 1), "c": (4, 4)}
    assert (result.mean_return, result.lengths, result.win_rate) == (pytest.approx(8 / 3), (3, 3), None)
    assert result.metrics == {"info/score": 1}
    assert twinrl.evaluate("random", games.Rounds, episodes=1, max_steps=1).unfinished == 1


def test_a_model_takes_each_seat_in_turn_against_an_opponent():
    model = model_for(games.duel, {"mask_key": "action_mask", "memory": {"type": "gru", "prev_rewards": 1}})
    for opponent in ("random", model):
        result = twinrl.evaluate(model, games.duel, episodes=3, opponent=opponent)
        assert result.returns == (13, -17, 13, -17)
        assert result.returns_by_agent == {"a": (13, 13), "b": (-17, -17)}
        assert (result.win_rate, result.draw_rate, result.loss_rate, result.illegal_actions) == (
            0.5,
            0,
            0.5,
            0,
        )


def test_an_opponent_needs_several_agents_and_a_model_needs_its_own():
    with pytest.raises(InputError, match="opponent: needs several agents"):
        twinrl.evaluate("random", "CartPole-v1", opponent="random")
    with pytest.raises(InputError, match=r"acts for Agents\(a, b\), but .* has Agents\(first, second\)"):
        twinrl.evaluate(model_for(games.duel), games.Nim)
    with pytest.raises(InputError, match="but CartPole-v1 has one agent"):
        twinrl.evaluate(model_for(games.duel), "CartPole-v1")


def test_a_game_is_filmed(tmp_path):
    twinrl.evaluate("random", games.Rounds, episodes=1, video=tmp_path / "game.gif")
    assert (tmp_path / "game.gif").read_bytes().startswith(b"GIF")


def test_spaces_that_cannot_be_padded_are_refused_with_the_agents_names():
    image, vector = spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Box(0, 1, (3,))
    with pytest.raises(twinrl.SpecError, match=r"obs.observation: small has Box.* and large has Box.*padded"):
        make_env(lambda: games.Signals(observations=(image, vector)))
    with pytest.raises(twinrl.SpecError, match=r"action: small has Discrete\(2\) and large has Box"):
        make_env(lambda: games.Signals((spaces.Discrete(2), vector)))


def test_what_does_not_apply_to_several_agents_is_refused(tmp_path):
    with pytest.raises(twinrl.SpecError, match="frame_stack does not apply"):
        make_env({"factory": games.Nim, "frame_stack": 2})
    with pytest.raises(twinrl.SpecError, match="a function that returns a fresh one"):
        twinrl.evaluate("random", games.Nim())
    with pytest.raises(InputError, match="has several agents, and a log"):
        twinrl.offline.record(None, games.Nim, tmp_path / "log.jsonl")
    assert not list(tmp_path.iterdir())
    shared = games.Nim()
    with pytest.raises(RunError, match="is the same object as another"):
        transitions(lambda: shared, 1, copies=2)


def test_an_observation_of_the_wrong_shape_names_its_agent():
    wrong = functools.partial(games.Signals, observations=(spaces.Box(0, 1, (2,)), spaces.Box(0, 1, (3,))))
    with pytest.raises(RunError, match=r"small observes the shape \(2,\), got \(1,\)"):
        twinrl.evaluate("random", wrong)


@pytest.mark.slow
def test_the_check_passes_a_sound_game_and_finds_a_fault():
    class Blind(games.Signals):
        def step(self, actions):
            obs, _, *rest = super().step(actions)
            return obs, dict(zip(obs, self.cues, strict=True)), *rest

    assert twinrl.check_env(games.Nim()).ok
    assert [finding.part for finding in twinrl.check_env(Blind).findings] == ["reward"]


@pytest.mark.slow
def test_the_check_explains_the_baselines_of_a_zero_sum_game():
    report = twinrl.check_env(games.Nim())
    assert set(report.baselines.values()) == {0}
    assert "--opponent random" in report.notes[-1]
