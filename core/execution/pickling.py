"""Pickle twinrl's own classes under stable names, so that a user's pickle outlives any move of a module.

twinrl writes no pickle itself, but users do, with `torch.save(model)` for one. Only the way in which a class is
named changes here. The state is the object's own, so pickling preserves whatever it does for any other object.

A stable name never changes once it is released. A backend's names start with its own: `torch.Conv2d`.
"""

import copyreg
import importlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from twinrl.core.distributions.choice import Choice, PerPart
from twinrl.core.encoders.attention import Attention
from twinrl.core.errors import FormatError
from twinrl.core.graph.distribution import DISTRIBUTIONS, Distribution
from twinrl.core.graph.initializers import Initializer
from twinrl.core.heads.candidates import Candidates
from twinrl.core.heads.routed import Tag
from twinrl.core.model.plan import Plan
from twinrl.core.model.registries import REGISTRIES
from twinrl.core.model.spec import ModelSpec, ValueTower
from twinrl.core.preprocessors.scale_features import Column
from twinrl.core.spaces.agents import Agents, Role
from twinrl.core.spaces.tree import Padded, Space, Unread
from twinrl.core.specs.naming import names_as_saved
from twinrl.core.specs.options import Options

Class = TypeVar("Class", bound=type)
Recipe = tuple[Any, ...]
"""What `__reduce__` returns: a function, its arguments, and perhaps a state."""

MODEL_FORMAT = 2
"""The version of what a model is stored as: a saved model, a `.keras` file's config, or a pickle's state."""

_CLASSES: dict[str, type[Any]] = {}


def pickled_as(name: str) -> Callable[[Class], Class]:
    """Return a decorator that gives a class its stable name. A user's subclass keeps a name of its own."""

    def register(cls: Class) -> Class:
        _CLASSES[name] = cls
        copyreg.pickle(cls, lambda instance: (*_call_of_entry_point(name), instance.__getstate__()))
        return cls

    return register


def class_named(name: str) -> type[Any]:
    """Return the class that a stable name stands for."""
    if name not in _CLASSES:
        raise FormatError(f"this pickle holds a {name}, which this twinrl does not know. Upgrade twinrl.")
    return _CLASSES[name]


def restore(name: str, *arguments: Any) -> Any:
    """Return the object that `arguments` describe; or, with none, an empty one that awaits its state."""
    if name in _MADE_FROM_ARGUMENTS:
        return _MADE_FROM_ARGUMENTS[name](*arguments)
    cls = class_named(name)
    return object.__new__(cls)


def _call_of_entry_point(name: str, *arguments: Any) -> Recipe:
    return importlib.import_module("twinrl").restore_pickled, (name, *arguments)


def _reduce_plan(plan: Plan) -> Recipe:
    """A plan holds closures, so it is worked out anew."""
    return _call_of_entry_point("Plan", plan.spec, plan.observation_space, plan.action_space, plan.built_in)


def _make_plan(
    spec: ModelSpec, observation_space: Space, action_space: Space, built_in: Iterable[str]
) -> Plan:
    with names_as_saved(built_in):
        return Plan(spec, observation_space, action_space)


def _reduce_choice(choice: Choice) -> Recipe:
    """A choice holds a class, which pickle would name by its module."""
    is_built_in = DISTRIBUTIONS.is_builtin(choice.cls)
    return _call_of_entry_point("Choice", choice.cls.__name__ if is_built_in else choice.cls, choice.options)


def _make_choice(distribution: str | type[Distribution], options: Options) -> Choice:
    return Choice(class_named(distribution) if isinstance(distribution, str) else distribution, options)


def _reduce_agents(agents: Agents) -> Recipe:
    """The padded spaces follow from the agents' own."""
    return _call_of_entry_point("Agents", {name: tuple(role) for name, role in agents.roles.items()})


def _make_agents(own_spaces: dict[str, tuple[Space, Space]]) -> Agents:
    return Agents({name: Role(*spaces) for name, spaces in own_spaces.items()})


def _register_spec_classes() -> None:
    """The stable name of a spec's class is the name of the class."""
    parts: list[type] = [cls for registry in REGISTRIES for cls in registry.builtin.values()]
    options = [distribution.Options for distribution in DISTRIBUTIONS.builtin.values()]
    others = [ModelSpec, ValueTower, Attention, Initializer, Candidates, Tag, Column, PerPart, Unread, Padded]
    for cls in (*parts, *options, *others):
        pickled_as(cls.__name__)(cls)

    _CLASSES.update(Plan=Plan, Choice=Choice)
    copyreg.pickle(Plan, _reduce_plan)
    copyreg.pickle(Choice, _reduce_choice)
    copyreg.pickle(Agents, _reduce_agents)


_MADE_FROM_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "Plan": _make_plan,
    "Choice": _make_choice,
    "Agents": _make_agents,
}
_register_spec_classes()
