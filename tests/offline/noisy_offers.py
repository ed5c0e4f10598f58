"""A bandit whose rewards are mostly noise: a rare sale of a varying size. Its true values are known."""

import numpy as np

import twinrl

_YOUNG, _UNKNOWN, _LARGE, _MEMBER = 17 / 57, 0.1, 0.3, 0.3
"""The shares of customers under 35, of unknown age, with a large basket, and who are members."""


def _means(young, large, member, city):
    return np.stack(
        [4 + 6 * young + 2 * (city == 0), 4 + 6 * large + 2 * (city == 1), 5 + 4 * member], axis=-1
    )


def _logging(member):
    return np.where(member[..., None], [0.2, 0.3, 0.5], [0.5, 0.3, 0.2])


def values():
    """Of the logging policy, and of the best one."""
    young, large, member, city = np.indices((2, 2, 2, 4))
    shares = ((young, _YOUNG * (1 - _UNKNOWN)), (large, _LARGE), (member, _MEMBER))
    chance = np.prod([np.where(flag, share, 1 - share) for flag, share in shares], axis=0) / 4
    means = _means(young, large, member, city)
    return float((chance * (means * _logging(member)).sum(axis=-1)).sum()), float(
        (chance * means.max(axis=-1)).sum()
    )


def _customers(rows, rng):
    """Their columns, and each action's mean reward for them."""
    city, member, size = rng.integers(4, size=rows), rng.random(rows) < _MEMBER, rng.random(rows)
    age = np.where(rng.random(rows) < _UNKNOWN, np.nan, rng.integers(18, 75, rows))
    columns = {"city": city.astype(str), "age": age, "basket": -300 * np.log(size), "member": member}
    return columns, _means(age < 35, size < _LARGE, member, city)


def sampled_log(rows, rng):
    """The log's columns, and the best policy's probabilities in each row."""
    columns, means = _customers(rows, rng)
    odds, each = _logging(columns["member"]), np.arange(rows)
    action = (rng.random(rows)[:, None] > odds.cumsum(axis=1)).sum(axis=1)
    reward = (rng.random(rows) < means[each, action] / 40) * rng.gamma(8, 5, rows)
    columns |= {"action": action, "reward": reward, "propensity": odds[each, action]}
    return columns, np.eye(3)[means.argmax(axis=1)]


def value_of(model, rows=3000):
    """What a model's greedy policy earns, on customers that no log holds."""
    columns, means = _customers(rows, np.random.default_rng(10**6))
    return float(means[np.arange(rows), twinrl.Policy(model).step(columns).action].mean())
