"""The reward that counts as 1 inside a run's updates."""

from collections.abc import Mapping
from typing import Any

from twinrl.core.execution.network import POLICY
from twinrl.core.heads.value_scale import VALUE_SCALE
from twinrl.core.specs.places import within
from twinrl.training.config.reading import Init
from twinrl.training.state import TrainState

LARGEST_VALUE = 3.0
"""How large the largest returns are in the run's units."""
# The scale stays as it is while the one that would fit is within these multiples of it.
_LEAST_DRIFT = 0.25
_MOST_DRIFT = 1.25


class ValueScale:
    """Takes the scale over from the model, which gets it back whenever the run hands the model out.

    When the scale changes, the last layers of the values change against it, so that what they have learned still
    holds in the rewards' own units (van Hasselt et al., 2016).

    Args:
        state: The run's.
        init: The config's.
    """

    def __init__(self, state: TrainState, init: Init | None) -> None:
        self._state = state
        state.take_value_scale()
        took_head = init is not None and any(within(part, "head") for part in init.only or ["head"])
        # With a scale of 1, only Q-values can be relied on to be in the rewards' units.
        self._starts_trained = took_head and (self.value != 1 or state.plan.acting_head().are_q_values)
        self._is_known = self._starts_trained
        """False until there has been a reward to measure by."""
        self._is_frozen = VALUE_SCALE in state.plan.primitives and state.plan.primitives[VALUE_SCALE].frozen

    @property
    def value(self) -> float:
        """What rewards are divided by."""
        return self._state.value_scale

    def fit(self, largest_return: float) -> float:
        """Suit the scale to returns of this size. Return the factor by which the model's own values have changed."""
        wanted = largest_return / LARGEST_VALUE
        fits = self._is_known and _LEAST_DRIFT <= wanted / self.value <= _MOST_DRIFT
        if fits or not wanted or (self._is_frozen and self._is_known):
            return 1.0
        trained = []
        if self._is_known:
            trained = self._state.trained_networks() + [POLICY] * self._starts_trained
        factor = self.value / wanted
        changed = self._state.multiply_values(set(trained), factor)
        self._state.value_scale = wanted
        self._is_known = True
        return factor if POLICY in changed else 1.0

    def multiply(self, factor: float) -> None:
        """Go on as if each reward so far had been multiplied by `factor`."""
        if self._is_known:
            self._state.value_scale *= factor

    def state(self) -> dict[str, Any]:
        """Return JSON values, for a checkpoint."""
        return {"value": self.value, "is_known": self._is_known, "starts_trained": self._starts_trained}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from what `state` returned."""
        self._state.value_scale = state["value"]
        self._is_known, self._starts_trained = state["is_known"], state["starts_trained"]
