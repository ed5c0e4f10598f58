"""Online training."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from twinrl.training.session import train as train


def __getattr__(name: str) -> Any:
    # Evaluating, plotting and an environment's worker process import this package, and need no learner.
    if name == "train":
        from twinrl.training.session import train

        return train
    raise AttributeError(f"module 'twinrl.training' has no attribute {name!r}")
