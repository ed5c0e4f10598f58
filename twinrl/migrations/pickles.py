"""The specs and plans in pickles of releases 1.0 and 1.1. Their models' states are in `models.py`."""

from collections.abc import Mapping
from typing import Any

from twinrl.core.distributions.choice import Choice, PerPart
from twinrl.core.execution import pickling
from twinrl.core.model.registries import built_in_names
from twinrl.core.model.spec import ModelSpec
from twinrl.core.preprocessors.normalize import Normalize
from twinrl.core.specs.options import Options
from twinrl.migrations.specs import ADDED_IN_2_0, upgrade_names

_ARGUMENTS_OF_AN_OLD_PLAN = 3


class StoredSpec(ModelSpec):
    """A spec as it leaves a pickle. With its state it becomes a `ModelSpec` that has all of today's fields."""

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state)
        object.__setattr__(self, "__class__", ModelSpec)
        _add_missing_defaults(self)


def restore(name: str, *arguments: Any) -> Any:
    """Return what `core.execution.pickling.restore` does, for the arguments in a pickle of any release."""
    if name == "ModelSpec":
        return object.__new__(StoredSpec)
    if name == "Plan" and len(arguments) == _ARGUMENTS_OF_AN_OLD_PLAN:
        # It lists no names. By now the pickle has imported the user's pieces, which have registered theirs.
        arguments = (*arguments, upgrade_names(built_in_names()))
    return pickling.restore(name, *arguments)


def old_class(name: str) -> Any:
    """Return what stands today for a class that a pickle of release 1.0 names by its module."""
    if name == "Plan":  # It was called, where every other class was given a state.
        return lambda *arguments: restore(name, *arguments)
    return StoredSpec if name == "ModelSpec" else pickling.class_named(name)


def _add_missing_defaults(node: object) -> None:
    """Give each part of a spec the defaults of the fields that its class has gained since it was pickled."""
    if isinstance(node, Options | Choice | PerPart):
        _add_missing_defaults(vars(node))
    elif isinstance(node, Mapping):
        _add_missing_defaults(list(node.values()))
    elif isinstance(node, list | tuple):
        for item in node:
            _add_missing_defaults(item)

    if isinstance(node, Options) and type(node).model_fields.keys() - vars(node).keys():
        as_it_was = ADDED_IN_2_0["preprocessor normalize"] if isinstance(node, Normalize) else {}
        for field, value in vars(node.replace(**as_it_was)).items():
            vars(node).setdefault(field, value)
        node.model_fields_set.update(as_it_was)
