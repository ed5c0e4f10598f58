"""Compare two networks' gradients with respect to their observations. Their weights need not correspond."""

import math
from collections.abc import Sequence

import numpy as np

from twinrl.core.foreign.network import Batch, ForeignNetwork
from twinrl.core.ops import Array
from twinrl.parity.built_network import BuiltNetwork, Network
from twinrl.parity.comparing import GRADIENT_TOLERANCE, Arrays, compare, component_scales
from twinrl.parity.rounding import Rounding, Side, of_both_sides, rounding_of_network

_POINTS_NEARBY = 3
_ON_THE_WHOLE = 0.01


class InputGradients:
    """The gradients of one loss of two networks, with respect to the observations.

    The loss has no units, and each gradient is multiplied by the size of its input. So the result has none either.

    Args:
        own: A user's own network, and `other` the one that it is held against.
        batch: What both are given.
        coefficients: For each of the two, the factor of each value of its outputs in the loss.

    Attributes:
        exist: Whether any input holds real numbers, and so has a gradient.
    """

    tolerance = GRADIENT_TOLERANCE["float32"]

    def __init__(
        self, own: ForeignNetwork, other: Network, batch: Batch, coefficients: tuple[Arrays, Arrays]
    ) -> None:
        self._sides = list(zip((own, other), coefficients, strict=True))
        self._batch = batch
        # An index has no gradient, whatever a network's arithmetic on it may give.
        self._is_real = (
            other.real_valued() if isinstance(other, BuiltNetwork) else [np.True_] * len(batch.arrays)
        )
        self.exist = any(is_real.any() for is_real in self._is_real)
        sizes = [np.abs(x).max(axis=0) for x in batch.arrays]
        self._units = [
            np.where(size > 0, size, 1) * is_real for size, is_real in zip(sizes, self._is_real, strict=True)
        ]

    def error(self, rng: np.random.Generator) -> float:
        """Return the largest error in any row.

        On a kink, such as a ReLU at 0 or a tie in a maximum, two right gradients may differ. So a row that misses
        is tried again close by, and counts only if it always misses.
        """
        errors = self._errors_by_row(self._batch)
        for _ in range(_POINTS_NEARBY):
            if errors.max() > self.tolerance:
                errors = np.minimum(errors, self._errors_by_row(self._nearby(rng)))
        if errors.max() > self.tolerance:
            errors = np.minimum(errors, self._errors_by_row(self._batch, allow_rounding=True))
        return float(errors.max())

    def are_close(self) -> bool:
        """Return whether the gradients agree on the whole. In a large network some unit is always on a kink."""
        own, other = (
            self._in_units(network.gradients(self._batch, factors)) for network, factors in self._sides
        )
        return all(
            np.linalg.norm(own[name] - x) <= _ON_THE_WHOLE * np.linalg.norm(x) for name, x in other.items()
        )

    def _nearby(self, rng: np.random.Generator) -> Batch:
        """Return a batch in which each real number has moved a little."""
        arrays = [
            (x + rng.uniform(0, 1e-3, x.shape) * unit).astype(np.float32)
            for x, unit in zip(self._batch.arrays, self._units, strict=True)
        ]
        return self._batch._replace(arrays=arrays)

    def _errors_by_row(self, batch: Batch, allow_rounding: bool = False) -> Array:
        """Return the largest error `[rows]` in each row's gradient."""
        sides = []
        for network, coefficients in self._sides:
            gradients = self._in_units(network.gradients(batch, coefficients))
            rounding = self._rounding(network, batch, coefficients)
            sides.append(Side(gradients, rounding, is_trusted=isinstance(network, BuiltNetwork)))
        own, other = sides
        explained = of_both_sides(own, other) if allow_rounding else ()
        verdict = compare(other.values, own.values, self.tolerance, explained, _scales_of_input_gradients)
        by_input = [x.reshape(len(x), -1).max(axis=1) for x in verdict.errors.values()]
        return np.asarray(np.max(by_input, axis=0))

    def _in_units(self, gradients: Sequence[Array]) -> Arrays:
        pairs = zip(gradients, self._units, strict=True)
        return {str(index): np.where(unit > 0, x, 0) * unit for index, (x, unit) in enumerate(pairs)}

    def _rounding(self, network: Network, batch: Batch, coefficients: Arrays) -> Rounding:
        if isinstance(network, BuiltNetwork):
            return Rounding(map(self._in_units, network.jittered_gradients(batch, coefficients)))
        return rounding_of_network(
            network, batch, lambda moved: self._in_units(network.gradients(moved, coefficients))
        )


def _scales_of_input_gradients(sizes: Array) -> Array:
    """If a row's inputs together move the loss by 1, each has at least this share. A flat slope has fewer digits."""
    return np.asarray(np.maximum(component_scales(sizes), 1 / math.sqrt(sizes.size / len(sizes))))
