"""Which runs have a warm start, and which weights it leaves free."""

from twinrl.core.specs.places import within
from twinrl.training.config_files import Init


def only_serves_the_value(name: str) -> bool:
    return within(name, "value_tower") or (within(name, "head") and "value" in name.split("."))


def is_warm_start(init: Init | None) -> bool:
    """Return whether a run protects its first policy. It must take enough to act well: an encoder and a head."""
    if init is None or not init.warm_start:
        return False
    return init.only is None or all(
        any(within(part, whole) for part in init.only) for whole in ("encoder", "head")
    )
