"""How much work to hand the backend in one call."""

from collections.abc import Iterable

from twinrl.core.ops import Array

_BYTES_AT_ONCE = 32 << 20


def updates_at_once(updates: int, rows: int, example: Iterable[Array]) -> int:
    """Return how many minibatches to prepare together: a divisor of `updates`, so that every call has one shape.

    Args:
        updates: How many there are in all.
        rows: How many rows each has.
        example: Arrays whose rows are like theirs.
    """
    minibatch_bytes = rows * sum(array[:1].nbytes for array in example)
    most = min(updates, max(1, _BYTES_AT_ONCE // minibatch_bytes))
    return next(count for count in range(most, 0, -1) if updates % count == 0)
