"""Settings that change as a run goes on. A schedule is a pure function of the step: it has no state."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from twinrl.core.specs.options import AnyCase, NonNegative, Number, Options, Size


class Schedule(Options):
    """From `start` to `end` over the first `steps` steps, or over a `fraction` of the run (default: all)."""

    type: Annotated[Literal["linear", "cosine", "exponential"], AnyCase] = "linear"
    start: NonNegative
    end: NonNegative
    steps: Size | None = None
    fraction: Annotated[Number, Field(gt=0, le=1)] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps is not None and self.fraction is not None:
            raise ValueError("give the schedule's length as steps or as a fraction, not both.")
        if self.type == "exponential" and not (self.start > 0 and self.end > 0):
            raise ValueError("an exponential schedule needs a start and an end above 0.")
        return self

    def at(self, step: int, total: int) -> float:
        """The value after `step` steps of a run of `total`."""
        progress = step / (self.steps or max(total * (self.fraction or 1.0), 1))
        if progress >= 1:
            return self.end
        if self.type == "exponential":
            return self.start * math.pow(self.end / self.start, progress)
        if self.type == "cosine":
            progress = (1 - math.cos(math.pi * progress)) / 2
        return self.start + (self.end - self.start) * progress


def constant(value: float) -> Schedule:
    return Schedule(start=value, end=value)


class _Constant(Options):
    value: NonNegative


def _number_as_schedule(value: Any) -> Any:
    if isinstance(value, Mapping | Schedule):
        return value
    try:
        return constant(_Constant(value=value).value)
    except ValueError:
        raise ValueError(
            f"expected a number from 0 up, or a schedule such as {{start: 1, end: 0}}, got {value!r:.80}."
        ) from None


def _at_most_one(schedule: Schedule) -> Schedule:
    if (top := max(schedule.start, schedule.end)) > 1:
        raise ValueError(f"expected values from 0 to 1, got {top:g}.")
    return schedule


Scheduled = Annotated[Schedule, BeforeValidator(_number_as_schedule)]
"""Annotates a setting that takes a number or a schedule."""
ScheduledFraction = Annotated[Scheduled, AfterValidator(_at_most_one)]
