"""A saved model as a frozen further network of a run."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from twinrl import backends, models, storage
from twinrl.core.errors import InputTypeError, SpecError, TwinRLError
from twinrl.core.execution.runtime import Runtime
from twinrl.core.heads.value_scale import gives_values
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field
from twinrl.envs.saved import changing_wrappers
from twinrl.records.log_schema import schema_of

_STANDS_FOR_INFINITY = 1e9


def is_model_or_path(entry: object) -> bool:
    try:
        return isinstance(entry, str | os.PathLike) or bool(backends.runtime(entry))
    except InputTypeError:
        return False


class Teacher:
    """A model that is fit to stand beside the model that acts. One with other spaces is refused.

    Args:
        source: A built model, or the path of a saved one.
        student: The plan of the model that acts.

    Attributes:
        plan: Its plan. If it gives values, they have a scale, by which a run brings them into its own units.
    """

    def __init__(self, source: Any, student: Plan) -> None:
        self._source = source
        self._is_saved = isinstance(source, str | os.PathLike)
        try:
            described = storage.describe(source) if self._is_saved else backends.runtime(source)
        except TwinRLError as error:
            raise SpecError(str(error)) from None
        self._metadata = described.metadata
        plan = described.plan
        _require_same_spaces(plan, student)
        if gives_values(plan.spec.head) and not plan.spec.scale_values:
            plan = Plan(plan.spec.replace(scale_values=True), plan.observation_space, plan.action_space)
        self.plan = plan

    def build(self, student: Runtime) -> Runtime:
        """Return it with its weights, on the student's backend and device."""
        _require_same_meaning(self._metadata, student.metadata)
        saved = storage.load(self._source, student.name) if self._is_saved else self._source
        model = backends.load(student.name).new_model(self.plan, 0, student.dtype, student.device)
        models.set_weights(model, models.get_weights(model) | models.get_weights(saved))
        return backends.runtime(model)


def _require_same_spaces(teacher: Plan, student: Plan) -> None:
    names = [[field.name for field in plan.actions.fields] for plan in (teacher, student)]
    if names[0] != names[1] or not all(map(_are_alike, teacher.actions.fields, student.actions.fields)):
        raise SpecError(
            f"this model acts in {teacher.action_space!s:.200}, but the run in {student.action_space!s:.200}."
        )
    parts = [{path for path, _ in tree.leaves(plan.observation_space)} for plan in (teacher, student)]
    kept = {field.name: field for field in student.observations.fields}
    shared = [field for field in teacher.observations.fields if field.name in kept]
    if parts[0] != parts[1] or not all(_are_alike(field, kept[field.name]) for field in shared):
        raise SpecError(
            f"this model observes {teacher.observation_space!s:.200}, but the run {student.observation_space!s:.200}."
        )
    for field in teacher.observations.fields:
        if field.name not in kept:
            raise SpecError(
                f"this model reads {field.name}, which the run's model ignores. List it under `privileged` there."
            )


def _are_alike(first: Field, second: Field) -> bool:
    """Bounds that differ mean other units. A bound that one of the two lacks says nothing."""

    def agree(own: Array, theirs: Array) -> bool:
        own, theirs = own.astype(np.float64), theirs.astype(np.float64)
        are_given = np.maximum(np.abs(own), np.abs(theirs)) < _STANDS_FOR_INFINITY
        return np.allclose(own[are_given], theirs[are_given], atol=0)

    if (first.shape, first.discrete) != (second.shape, second.discrete):
        return False
    return agree(first.low, second.low) and agree(first.high, second.high)


def _require_same_meaning(teacher: Mapping[str, Any], student: Mapping[str, Any]) -> None:
    """Equal spaces may hold other things: behind other wrappers, or from a log with other columns."""
    own, theirs = changing_wrappers(teacher), changing_wrappers(student)
    if own is not None and theirs is not None and own != theirs:
        raise SpecError(
            f"this model was trained with the wrappers {own!s:.200}, and the run has {theirs!s:.200}. "
            "Give the run's environment the same ones."
        )
    first, second = schema_of(teacher), schema_of(student)
    if first and second and (first.features, first.actions) != (second.features, second.actions):
        raise SpecError("this model was trained on a log with other features or actions than the run's.")
