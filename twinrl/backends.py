"""Find a backend by its name, and a model's backend by the model."""

import importlib
import importlib.util
import os
from types import ModuleType
from typing import Any

from twinrl.core.errors import InputError, InputTypeError, import_extra, suggest
from twinrl.core.execution.runtime import Runtime

# In order of preference: the module that each needs, and its other names.
_BACKENDS = {
    "torch": ("torch", ("pytorch", "pt")),
    "tf": ("tensorflow", ("tensorflow", "tf2", "keras")),
    "numpy": ("numpy", ("np",)),
}
REFERENCE_BACKEND = "numpy"


def installed() -> list[str]:
    """The backends that can be loaded, found without loading any."""
    return [name for name, (module, _) in _BACKENDS.items() if _present(module)]


def _present(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def resolve(name: str | None = None) -> str:
    """The backend that `name` means. None is `$TWINRL_BACKEND`, else the first that is installed."""
    source, chosen = (
        ("TWINRL_BACKEND", os.environ.get("TWINRL_BACKEND")) if name is None else ("backend", name)
    )
    if name is None and not chosen:
        return installed()[0]
    typed = str(chosen).strip().lower()
    for backend, (_, aliases) in _BACKENDS.items():
        if typed in (backend, *aliases):
            return backend
    raise InputError(f"{source}: there is no backend {chosen!r}. {suggest(typed, _BACKENDS)}")


def load(name: str | None = None, part: str = "builder") -> ModuleType:
    """One of a backend's modules; they have the same names in each."""
    backend = resolve(name)
    import_extra(_BACKENDS[backend][0], backend, f"the {backend} backend")
    return import_extra(f"twinrl.{backend}_backend.{part}", backend, f"the {backend} backend")


def runtime(model: Any) -> Runtime:
    # DistributedDataParallel keeps the model in `module`.
    found = getattr(model, "twinrl_runtime", None) or getattr(
        getattr(model, "module", None), "twinrl_runtime", None
    )
    if not isinstance(found, Runtime):
        raise InputTypeError(
            f"expected a model from twinrl.build or twinrl.load, got {type(model).__name__}."
        )
    return found
