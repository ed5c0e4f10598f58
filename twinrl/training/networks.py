"""Read what an algorithm's `networks` returns."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from twinrl.core.errors import SpecError, suggest
from twinrl.core.execution.learner import POLICY
from twinrl.core.execution.network import SOLE_MODEL
from twinrl.core.learning.schedules import Schedule, Scheduled
from twinrl.core.model.plan import Plan
from twinrl.core.model.spec import ModelSpec
from twinrl.core.specs.options import Options
from twinrl.core.specs.places import at
from twinrl.training import curiosity
from twinrl.training.algorithm import Algorithm
from twinrl.training.side_models import plan_network


class PlannedNetwork(NamedTuple):
    """A network beside the model."""

    plans: Mapping[str, Plan]
    """Of the models that learn together, by their part. A scalar has none."""
    start: float
    """A scalar's first value."""
    learning_rate: Schedule


class _OwnRate(Options):
    learning_rate: Scheduled


def plan_networks(algorithm: Algorithm, model: Plan) -> dict[str, PlannedNetwork]:
    """Return the algorithm's further networks, by name. A mistake in them is refused with its place."""
    declared = algorithm.networks(model)
    if not isinstance(declared, Mapping):
        raise SpecError(
            f"{algorithm.type}: `networks` must return a dict of specs by name, got {declared!r:.80}."
        )
    planned = {}
    for name, entry in declared.items():
        with at("algorithm", name):
            planned[name] = _plan(algorithm, model, name, entry)
    for name in algorithm.targets:
        if name not in (POLICY, *planned):
            hint = suggest(name, [POLICY, *planned])
            raise SpecError(f"{algorithm.type}: `targets` names {name!r}, which is not a network. {hint}")
    return planned


def _plan(algorithm: Algorithm, model: Plan, name: str, entry: Any) -> PlannedNetwork:
    if not (isinstance(name, str) and name.isidentifier()) or name in (POLICY, curiosity.NETWORK):
        raise SpecError(f"a network's name must be one word, other than {POLICY} and {curiosity.NETWORK}.")
    learning_rate = algorithm.learning_rate
    if isinstance(entry, Real):
        return PlannedNetwork({}, float(entry), learning_rate)
    if model.has_memory:
        raise SpecError("this network has no memory, so the model cannot have one either. Use frame_stack.")
    if isinstance(entry, Mapping) and entry and all(isinstance(part, Plan) for part in entry.values()):
        return PlannedNetwork(entry, 0.0, learning_rate)
    if not isinstance(entry, Mapping | ModelSpec):
        raise SpecError(f"expected a spec, or a number for a scalar that learns; got {entry!r:.80}.")
    if isinstance(entry, Mapping) and "learning_rate" in entry:
        entry = dict(entry)
        learning_rate = _OwnRate(learning_rate=entry.pop("learning_rate")).learning_rate
    return PlannedNetwork({SOLE_MODEL: plan_network(model, entry)}, 0.0, learning_rate)
