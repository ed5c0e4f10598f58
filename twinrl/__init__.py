"""Describe a reinforcement-learning model once; get equal native models in torch, TensorFlow and NumPy."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# In the repository's root this folder hides the installed package, which also holds `core` and the backends.
__path__ = pkgutil.extend_path(__path__, __name__)

if TYPE_CHECKING:
    from twinrl import offline as offline
    from twinrl.core.errors import SpecError as SpecError
    from twinrl.core.errors import TwinRLError as TwinRLError
    from twinrl.core.graph.call import Call as Call
    from twinrl.core.graph.distribution import Distribution as Distribution
    from twinrl.core.graph.distribution import Free as Free
    from twinrl.core.graph.encoder import Encoder as Encoder
    from twinrl.core.graph.layer import Layer as Layer
    from twinrl.core.graph.preprocessor import Preprocessor as Preprocessor
    from twinrl.core.graph.scope import Scope as Scope
    from twinrl.core.model.spec import ModelSpec as ModelSpec
    from twinrl.core.ops import Ops as Ops
    from twinrl.core.specs.options import Options as Options
    from twinrl.envs import evaluate as evaluate
    from twinrl.envs import model_env as model_env
    from twinrl.interop.export.exporting import export as export
    from twinrl.interop.sb3.importing import import_sb3 as import_sb3
    from twinrl.models import build as build
    from twinrl.models import convert as convert
    from twinrl.models import distribution as distribution
    from twinrl.models import draw_noise as draw_noise
    from twinrl.models import get_weights as get_weights
    from twinrl.models import initial_state as initial_state
    from twinrl.models import predict as predict
    from twinrl.models import set_weights as set_weights
    from twinrl.models import update_statistics as update_statistics
    from twinrl.parity.check import check_parity as check_parity
    from twinrl.pieces import register_distribution as register_distribution
    from twinrl.pieces import register_layer as register_layer
    from twinrl.pieces import register_model as register_model
    from twinrl.pieces import register_preprocessor as register_preprocessor
    from twinrl.policy import Policy as Policy
    from twinrl.storage import load as load
    from twinrl.storage import save as save
    from twinrl.training import train as train

# Each name is imported when it is first used, so that `import twinrl` costs next to nothing.
_MODULES = {
    "core.graph.distribution": "Distribution Free",
    "core.errors": "SpecError TwinRLError",
    "core.graph.call": "Call",
    "core.graph.encoder": "Encoder",
    "core.graph.layer": "Layer",
    "core.graph.preprocessor": "Preprocessor",
    "core.graph.scope": "Scope",
    "core.ops": "Ops",
    "core.model.spec": "ModelSpec",
    "core.specs.options": "Options",
    "interop.export.exporting": "export",
    "interop.sb3.importing": "import_sb3",
    "models": "build convert distribution draw_noise get_weights initial_state predict set_weights update_statistics",
    "parity.check": "check_parity",
    "pieces": "register_distribution register_layer register_model register_preprocessor",
    "policy": "Policy",
    "storage": "load save",
    "training": "train",
    "envs": "evaluate model_env",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = sorted([*_HOMES, "offline"])


def __getattr__(name: str) -> Any:
    if name == "offline":
        return importlib.import_module("twinrl.offline")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("twinrl")
    if name not in _HOMES:
        raise AttributeError(f"module 'twinrl' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"twinrl.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
