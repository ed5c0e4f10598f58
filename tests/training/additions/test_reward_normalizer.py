import numpy as np
from numpy.testing import assert_allclose

from twinrl.training.additions.reward_normalizer import RewardNormalizer


def test_rewards_are_scaled_by_the_spread_of_the_discounted_return():
    rewards, ended = np.array([[1.0], [2.0], [4.0]]), np.array([[False], [True], [False]])
    at_once, one_by_one = RewardNormalizer(1, gamma=0.5), RewardNormalizer(1, gamma=0.5)
    scaled = at_once(rewards, ended)
    assert_allclose(scaled, rewards / np.std([1, 2.5, 4]), rtol=1e-3)
    assert rewards.ravel().tolist() == [1, 2, 4]
    for row in range(3):
        resumed = RewardNormalizer(1, gamma=0.5)
        resumed.restore(one_by_one.state())
        last, one_by_one = resumed(rewards[row], ended[row]), resumed
    assert_allclose(last, scaled[-1], rtol=1e-12)
    assert at_once.scale(np.array([-1e9])) == -10
