"""The noise from which a policy's actions are sampled while it trains: white, or correlated in time.

White noise makes an action jitter on the spot. Coloured noise pushes it the same way for many steps, which
some tasks need before they give any reward (Eberhard et al., 2023; Hollenstein et al., 2024). Each step's noise keeps
its distribution, so the policy's log-probabilities stay right.
"""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from twinrl.core.errors import SpecError, suggest
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.core.specs.options import Number, canonical_word
from twinrl.numpy_backend.ops import NumpyOps

_EXPONENTS = {"white": 0.0, "pink": 1.0, "red": 2.0}
BLOCK_STEPS = 1024
"""Coloured noise is made for this many steps at a time, so it has no slower changes than that."""
_MARGIN = 1e-7
_STREAM = 0x636F6C
"""Sets these draws apart from the run's others."""


def _exponent(value: Any) -> Any:
    if not (isinstance(value, str) and value.strip().isalpha()):
        return value
    if canonical_word(value) not in _EXPONENTS:
        raise ValueError(f"unknown colour {value!r:.80}. {suggest(canonical_word(value), _EXPONENTS)}")
    return _EXPONENTS[canonical_word(value)]


NoiseColor = Annotated[Number, Field(ge=0, le=4), BeforeValidator(_exponent)]
"""Annotates `white`, `pink`, `red`, or the exponent `beta` of a power spectrum that falls as `1 / f ** beta`."""


def colored_noise(rng: np.random.Generator, exponent: float, steps: int, shape: tuple[int, ...]) -> Array:
    """Return standard normal noise `[steps, *shape]` whose power along time falls as `1 / f ** exponent`."""
    frequencies = np.fft.rfftfreq(steps)
    frequencies[0] = frequencies[1]
    gains = frequencies ** (-exponent / 2)
    # Filtering white noise multiplies its variance by the energy of the filter's impulse response.
    gains /= math.sqrt(np.sum(np.fft.irfft(gains, steps) ** 2))
    white = rng.standard_normal((*shape, steps))
    return np.moveaxis(np.fft.irfft(np.fft.rfft(white) * gains, steps), -1, 0)


def _of_kinds(normal: Array, kinds: Array) -> Array:
    """Return `normal [..., size]` with each column carried to the same quantiles of its kind among `kinds [size]`."""
    noise = normal.copy()
    other = kinds != "normal"
    uniform = np.clip(
        (1 + NumpyOps("float64").erf(normal[..., other] / math.sqrt(2))) / 2, _MARGIN, 1 - _MARGIN
    )
    noise[..., other] = np.where(kinds[other] == "gumbel", -np.log(-np.log(uniform)), uniform)
    return noise


class ActionNoise:
    """Draws the noise of each environment's next actions.

    Coloured noise is a function of the seed and the step alone, so a checkpoint need not hold it.

    Args:
        plan: The policy's.
        exponent: The noise's colour; 0 is white.
        num_envs: How many environments act at each step, over all workers.
        seed: The run's.
    """

    def __init__(self, plan: Plan, exponent: float, num_envs: int, seed: int) -> None:
        self._plan = plan
        self._exponent = exponent
        self._num_envs = num_envs
        self._seed = seed
        self._block_number = -1
        self._block = np.zeros(0)
        self._kinds = plan.acting_head().factors.noise_kinds()
        if exponent and not self._kinds.size:
            raise SpecError("algorithm.noise_color: this policy draws no noise that could be coloured.")

    def draw(self, rng: np.random.Generator, first_step: int, steps: int) -> Array:
        """Return the noise `[steps, num_envs, size]`. `first_step` counts the steps of one environment."""
        noise = self._plan.draw_action_noise(rng, (steps, self._num_envs))
        if self._exponent:
            noise[...] = [self._colored(step) for step in range(first_step, first_step + steps)]
        return noise

    def _colored(self, step: int) -> Array:
        number, position = divmod(step, BLOCK_STEPS)
        if number != self._block_number:
            rng = np.random.default_rng([self._seed, _STREAM, number])
            normal = colored_noise(rng, self._exponent, BLOCK_STEPS, (self._num_envs, self._kinds.size))
            self._block = _of_kinds(normal, self._kinds)
            self._block_number = number
        return np.asarray(self._block[position])
