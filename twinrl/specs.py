"""The built-in parts as typed classes, for specs that are written in Python: `specs.Mlp(hidden=[64])`.

A class is named after its `type`, so `multi_input` is `MultiInput`, and it always means twinrl's own part.
Editors and mypy read `specs.pyi`, which lists what each option takes.
"""

from twinrl.core.distributions.choice import TypedChoice
from twinrl.core.encoders.attention import Attention
from twinrl.core.graph.distribution import Distribution
from twinrl.core.graph.initializers import Initializer
from twinrl.core.heads.candidates import Candidates
from twinrl.core.heads.routed import Tag
from twinrl.core.model.registries import REGISTRIES
from twinrl.core.model.spec import ValueTower
from twinrl.core.preprocessors.scale_features import Column

_SPECIAL_NAMES = {
    ("layer", "scale_features"): "ScaleFeaturesLayer",
    ("aux output", "dense"): "AuxDense",
    ("aux output", "features"): "AuxFeatures",
}


def _typed_choice(name: str, distribution: type[Distribution]) -> type:
    """A distribution is not its own options, as every other part is, so it gets a class that stands for both."""
    members = {"distribution": distribution, "__module__": __name__, "__doc__": distribution.__doc__}
    return type(name, (TypedChoice, distribution.Options), members)


def _parts() -> dict[str, type]:
    parts = {}
    for registry in REGISTRIES:
        for type_name, cls in registry.builtin.items():
            camel_case = "".join(word.capitalize() for word in type_name.split("_"))
            name = _SPECIAL_NAMES.get((registry.kind, type_name), camel_case)
            parts[name] = _typed_choice(name, cls) if issubclass(cls, Distribution) else cls
    return parts


_CLASSES = _parts() | {
    cls.__name__: cls for cls in (Attention, Candidates, Column, Initializer, Tag, ValueTower)
}
globals().update(_CLASSES)
__all__ = sorted(_CLASSES)
