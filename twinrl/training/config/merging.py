"""Settings that a user gives, over those that were saved."""

from collections.abc import Mapping
from typing import Any

from twinrl.core.distributions.choice import Choice, PerPart
from twinrl.core.specs.options import Options


def over(saved: Any, given: Any) -> Any:
    """Return a setting, with the `saved` one's values for what the `given` one leaves out, at any depth.

    A given one of another type, or a list of another length, stands as it is.
    """
    match saved, given:
        case Options(), Options() if type(saved) is type(given):
            written = {key: over(getattr(saved, key), getattr(given, key)) for key in given.model_fields_set}
            return saved.replace(**written)
        case Choice(), Choice() if saved.cls is given.cls:
            return Choice(saved.cls, over(saved.options, given.options))
        case PerPart(), Choice() if given.cls.per_leaf:
            return PerPart({key: over(part, given) for key, part in saved.parts.items()})
        case PerPart(), PerPart():
            return PerPart(saved.parts | over(saved.parts, given.parts))
        case Mapping(), Mapping():
            return {key: over(saved.get(key), part) for key, part in given.items()}
        case tuple(), tuple() if len(saved) == len(given):
            return tuple(map(over, saved, given))
    return given
