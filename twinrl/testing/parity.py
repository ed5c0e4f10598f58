"""The parity check as an assertion."""

from collections.abc import Sequence
from typing import Any

from twinrl.parity.check import check_parity


def assert_parity(
    model: Any,
    twin: Any = None,
    *,
    observations: Sequence[Any] | None = None,
    seed: int = 0,
) -> None:
    """Raise an `AssertionError` that holds the report, unless `twinrl.check_parity` passes.

    Args:
        model: A built model, or with `twin` any torch module or Keras model. It is not changed.
        twin: The model to compare it with. With none, it is compared with its twin on each other installed backend.
        observations: A list of single observations, to use in place of random ones.
        seed: Decides the random inputs and weights.
    """
    __tracebackhide__ = True  # Makes pytest point at the caller's line.
    report = check_parity(model, twin, observations=observations, seed=seed)
    if not report.ok:
        raise AssertionError(f"the models differ, first at {report.first_difference}.\n{report}")
