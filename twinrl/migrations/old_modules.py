"""Open the pickles of release 1.0, which name classes by the private modules that they were in then.

Pickle imports such a module, and asks it for the class. The finder here supplies the modules that have gone, and
lets those that remain answer for the names that they have lost. It leaves every other import alone.

`import twinrl` installs it, so this module imports nothing slow.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Paths are relative to `twinrl`. These classes are restored: each name is also the class's stable name.
RESTORED = {
    "core.distributions.bounded": "Beta",
    "core.distributions.choice": "Choice PerPart",
    "core.distributions.deterministic": "Deterministic",
    "core.distributions.discrete": "Bernoulli Categorical MultiCategorical",
    "core.distributions.gaussian": "Gaussian GaussianOptions SquashedGaussian SquashedOptions",
    "core.networks": "",
    "core.networks.attention": "Gtrxl",
    "core.networks.composites": "MultiInput Set",
    "core.networks.feature_scaling": "Column ScaleFeatures ScaleFeaturesLayer",
    "core.networks.heads": "ActorCriticHead PolicyHead",
    "core.networks.image_layers": "AvgPool Conv MaxPool",
    "core.networks.initializers": "Initializer",
    "core.networks.layers": "Activate BatchNorm Dense Dropout Embedding Flatten LayerNorm Residual",
    "core.networks.memory": "Gru Lstm",
    "core.networks.plan": "Plan",
    "core.networks.preprocessors": "Normalize",
    "core.networks.q_heads": "ParametricQHead QHead",
    "core.networks.rllib_encoder": "RllibEncoder",
    "core.networks.routing": "RoutedHead Tag",
    "core.networks.stacks": "Cnn Mlp Stack",
    "core.spaces.tree": "Padded Unread",
    "core.specs.model": "ModelSpec",
    "core.specs.options": "Options",
}
# A `Policy` held these too. It now works them out from its model, so they are read and dropped.
DROPPED = {
    "core.distributions.discrete": "JointCategorical",
    "core.distributions.product": "Factor Factors",
    "core.networks.actions": "PolicyActions QActions",
    "core.networks.leaves": "Dense Parameter Weight",
    "core.networks.masks": "MaskRule",
    "core.spaces.field": "Field",
    "core.spaces.layout": "Layout",
    "core.spaces.raw_features": "RecordReader",
    "core.specs.log_schema": "Feature Image LogSchema",
    "records": "Translator _Candidates _Names _Records",
}
_OLD_MODULES = frozenset(f"twinrl.{path}" for path in (*RESTORED, *DROPPED))


class _Dropped:
    def __setstate__(self, state: object) -> None:
        """Keep none of it."""


def old_class(module: str, name: str) -> Any:
    """Return what stands today for the class `name` of release 1.0's `module`."""
    path = module.removeprefix("twinrl.")
    if name in RESTORED.get(path, "").split():
        from twinrl.migrations import pickles

        return pickles.old_class(name)
    if name in DROPPED.get(path, "").split():
        return _Dropped
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Loader:
    """Gives a module its old names, and then hands it to its own loader, if it still has one."""

    def __init__(self, own_loader: Any) -> None:
        self.own_loader = own_loader

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's default module will do."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: old_class(module.__name__, name)
        if self.own_loader is not None and module.__spec__ is not None:
            module.__loader__ = module.__spec__.loader = self.own_loader
            self.own_loader.exec_module(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _OLD_MODULES:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        found = (finder.find_spec(name, path, target) for finder in others)
        spec = next(filter(None, found), ModuleSpec(name, None, is_package=True))
        spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


def install() -> None:
    """Put the finder ahead of Python's own."""
    sys.meta_path.insert(0, _Finder())
