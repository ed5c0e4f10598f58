import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from stable_baselines3.common.buffers import RolloutBuffer

from twinrl.algorithms.cql import conservative_penalty
from twinrl.algorithms.ppo import clipped_surrogate
from twinrl.core.learning import losses


def evaluate(ops, function, *arguments):
    return ops.to_numpy(function(ops, *(ops.asarray(x) if isinstance(x, list) else x for x in arguments)))


def test_a_time_limit_bootstraps_and_a_true_end_does_not():
    assert_allclose(losses.td_target(np.ones(2), np.array([0.9, 0.0]), np.full(2, 10.0)), [10.0, 1.0])


def test_advantages_by_hand_stop_at_each_end():
    # The errors are 1 + 0.5 * 2 - 1 = 1, then 1 + 0.5 * 10 - 2 = 4 at a time limit, then 1 - 4 at a true end.
    advantages = losses.generalized_advantages(
        rewards=np.ones(3),
        values=np.array([1.0, 2.0, 4.0]),
        next_values=np.array([2.0, 10.0, 7.0]),
        discounts=np.array([0.5, 0.5, 0.0]),
        ends=np.array([False, True, True]),
        gae_lambda=0.5,
    )
    assert_allclose(advantages, [2.0, 4.0, -3.0])


def test_advantages_equal_those_of_stable_baselines():
    rng = np.random.default_rng(0)
    rewards, values, ends = rng.normal(size=(20, 3)), rng.normal(size=(21, 3)), rng.random((20, 3)) < 0.2
    space = gym.spaces.Discrete(2)
    theirs = RolloutBuffer(20, space, space, gae_lambda=0.9, gamma=0.97, n_envs=3)
    theirs.rewards[:], theirs.values[:], theirs.episode_starts[1:] = rewards, values[:-1], ends[:-1]
    theirs.compute_returns_and_advantage(torch.tensor(values[-1]), ends[-1])
    ours = losses.generalized_advantages(rewards, values[:-1], values[1:], 0.97 * ~ends, ends, 0.9)
    assert_allclose(ours, theirs.advantages, atol=1e-5)


def test_the_surrogate_clips_gains_and_keeps_losses(ops):
    ratio, advantage = [1.5, 0.5, 1.5, 0.5, 1.1], [2.0, 2.0, -2.0, -2.0, 2.0]
    assert_allclose(evaluate(ops, clipped_surrogate, ratio, advantage, 0.2), [-2.4, -1, 3, 1.6, -2.2])


def test_huber_is_quadratic_then_linear(ops):
    assert_allclose(evaluate(ops, losses.huber, [0.0, 0.5, -1.0, -3.0]), [0.0, 0.125, 0.5, 2.5])


@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ([0.0, 0.0, 0.0], [0, 1, 0]),
        ([5.0, 5.0, 5.0], [0, 0, 1]),
        ([-1.0, 0.0, 1.0], [0.2, 0.3, 0.5]),
        ([-0.25, 0.25, 0.75], [0.05, 0.15 + 0.225 + 0.125, 0.075 + 0.375]),
    ],
)
def test_the_projection_shares_mass_between_neighbours(ops, returns, expected):
    support = np.array([-1.0, 0.0, 1.0])
    projected = evaluate(ops, losses.project_distribution, support, [returns], [[0.2, 0.3, 0.5]])
    assert_allclose(projected, [expected], atol=1e-12)


def test_the_projection_keeps_the_mass_and_the_mean(ops):
    rng, support = np.random.default_rng(0), np.linspace(-10, 10, 51)
    returns, mass = rng.uniform(-1, 1, (8, 1)) + 0.9 * support, rng.dirichlet(np.ones(51), 8)
    projected = evaluate(ops, losses.project_distribution, support, returns.tolist(), mass.tolist())
    assert_allclose(projected.sum(1), 1.0)
    assert_allclose(projected @ support, (mass * returns).sum(1))


def test_cross_entropy_by_hand(ops):
    loss = evaluate(ops, losses.cross_entropy, [[0.5, 0.5]], [[0.0, math.log(3)]])
    assert_allclose(loss, [-0.5 * math.log(0.25) - 0.5 * math.log(0.75)])


def test_the_conservative_penalty_leaves_out_masked_actions(ops):
    penalty = evaluate(ops, conservative_penalty, [[1.0, ops.lowest, 3.0]], ops.asarray([0], "int"))
    assert_allclose(penalty, [math.log(math.e + math.e**3) - 1])


def test_quantile_huber_by_hand(ops):
    # From 0 the errors are 0.5 and 4, both above: 0.25 * (0.125 + 3.5) / 2.
    # From 3 they are -2.5, below, and 1, above: (0.25 * 2 + 0.75 * 0.5) / 2.
    loss = evaluate(ops, losses.quantile_huber, [[0.0, 3.0]], [0.25, 0.75], [[0.5, 4.0]])
    assert_allclose(loss, [0.453125 + 0.4375])


def test_the_expectile_loss_weighs_the_two_signs_apart(ops):
    assert_allclose(evaluate(ops, losses.expectile_loss, [2.0, -2.0, 0.0], 0.9), [3.6, 0.4, 0.0])
