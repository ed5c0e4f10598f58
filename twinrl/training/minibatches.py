"""Cut a rollout into minibatches of one shape."""

import numpy as np

from twinrl.core.execution.workers import Workers
from twinrl.core.ops import Array
from twinrl.training.algorithms import Ppo


class Minibatches:
    """Shuffles a rollout's sequences of `length` steps; without memory, its single steps.

    Each epoch takes one sequence from every environment before a second from any. A minibatch that holds a
    multiple of `num_envs` sequences is thus the same however many workers share it.
    """

    def __init__(self, settings: Ppo, length: int, timed: bool, workers: Workers) -> None:
        self._length, self._timed, self._workers = length, timed, workers
        self._shape = (settings.epochs, settings.rollout_steps // length, settings.num_envs)
        self._envs = workers.share(settings.num_envs, "algorithm.num_envs")
        total = self._shape[1] * settings.num_envs
        size = min(settings.batch_size // length, total)
        what = "the sequences in a minibatch" if timed else "algorithm.batch_size"
        own = workers.share(size, what)
        self._size, self.per_epoch = own.stop - own.start, -(-total // size)
        # A last, short minibatch is filled up with rows of weight 0.
        real = (np.arange(self.per_epoch * self._size) < total // workers.size).reshape(-1, self._size)
        self._weights = np.tile(real / real.sum(1, keepdims=True), (settings.epochs, 1))
        if timed:
            self._weights = np.repeat(self._weights[..., None] / length, length, -1)

    def draw(self, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """For every update: each sequence's place among the stored memories, its rows, and their weights."""
        when, turn = rng.random((2, *self._shape))[..., self._envs]
        epochs, _, envs = when.shape
        order = np.take_along_axis(when.argsort(1) * envs + np.arange(envs), turn.argsort(2), 2)
        places = order.reshape(epochs, -1).take(np.arange(self.per_epoch * self._size), axis=1, mode="wrap")
        places = places.reshape(-1, self._size)
        if not self._timed:
            return places, places, self._weights
        times = (places // envs * self._length)[..., None] + np.arange(self._length)
        return places, times * envs + (places % envs)[..., None], self._weights

    def standardize(self, values: Array, weights: Array) -> Array:
        """Give each minibatch, with every worker's share of it, a mean of 0 and a sample deviation of 1."""
        axes, real, total = tuple(range(1, values.ndim)), weights > 0, self._workers.sum
        count = real.sum(axes, keepdims=True) * self._workers.size
        centred = values - total((values * real).sum(axes, keepdims=True)) / count
        variance = total((centred * centred * real).sum(axes, keepdims=True)) / np.maximum(count - 1, 1)
        return np.where(count > 1, centred / (np.sqrt(variance) + 1e-8), values)
