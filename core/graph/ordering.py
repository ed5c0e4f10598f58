"""Put the nodes of a graph in an order in which they can run."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def inputs_first(outputs: Iterable[T], inputs_of: Callable[[T], Sequence[T]]) -> list[T]:
    """Return `outputs` and all that they depend on, each after its inputs. The graph must have no cycle."""
    ordered: dict[T, None] = {}
    pending = list(outputs)[::-1]
    while pending:
        missing = [each for each in inputs_of(pending[-1]) if each not in ordered]
        if missing:
            pending += missing[::-1]
        else:
            ordered[pending.pop()] = None
    return list(ordered)
