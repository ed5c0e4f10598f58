"""The processes that train one model together. A backend supplies the sum; the rest follows from it."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from twinrl.core.errors import InputError, RunError, SpecError
from twinrl.core.ops import Array

_BYTES_AT_ONCE = 1 << 24


class Workers:
    """One process alone. In a group, every worker must make the same calls in the same order."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def sum(self, array: Array) -> Array:
        """The sum over all workers of a float64 or int64 array."""
        return array

    def close(self) -> None:
        """Leave the group."""

    def device(self, name: str) -> str:
        """The device that `name` means for this worker."""
        return name

    def gather(self, array: Array) -> Array:
        """Every worker's array, stacked in order of rank."""
        stacked = np.zeros((self.size, *array.shape), array.dtype)
        stacked[self.rank] = array
        return self.sum(stacked)

    def exchange(self, message: bytes) -> list[bytes]:
        """Every worker's message, in order of rank."""
        if self.size == 1:
            return [message]
        lengths = self.gather(np.array(len(message), np.int64))
        ends = np.cumsum(lengths)
        if not ends[-1]:
            return [b""] * self.size
        # Each worker fills its own bytes and leaves the rest zero, so the sum of the words joins them.
        joined = np.zeros(-(-ends[-1] // 8) * 8, np.uint8)
        joined[ends[self.rank] - len(message) : ends[self.rank]] = np.frombuffer(message, np.uint8)
        data = self.sum(joined.view(np.int64)).tobytes()
        return [data[end - length : end] for end, length in zip(ends, lengths, strict=True)]

    def exchange_values(self, value: Any) -> list[Any]:
        """Every worker's JSON value, in order of rank. In a group, tuples and arrays arrive as lists."""
        if self.size == 1:
            return [value]
        message = json.dumps(value, default=lambda array: array.tolist()).encode()
        return [json.loads(each) for each in self.exchange(message)]

    def send_to_first(self, message: bytes) -> list[bytes]:
        """As `exchange`, for long messages. They travel in pieces, and only the first worker keeps them."""
        longest = max(self.exchange_values(len(message)))
        kept: list[list[bytes]] = []
        for start in range(0, longest + 1, _BYTES_AT_ONCE):  # Empty messages take one round too.
            pieces = self.exchange(message[start : start + _BYTES_AT_ONCE])
            if self.rank == 0:
                kept.append(pieces)
        return [b"".join(pieces) for pieces in zip(*kept, strict=True)]

    def join_rows(self, array: Array, axis: int = 0) -> Array:
        """Every worker's `array`, end to end along `axis`. All have one shape and type."""
        if self.size == 1:
            return array
        words = np.frombuffer(array.tobytes() + bytes(-array.nbytes % 8), np.int64)
        parts = [
            np.frombuffer(part, array.dtype, array.size).reshape(array.shape) for part in self.gather(words)
        ]
        return np.concatenate(parts, axis)

    def require_same(self, settings: Mapping[str, Any]) -> None:
        """Workers that start apart stay apart, while each steps by the others' gradients."""
        first, *others = self.exchange_values(settings)
        for rank, other in enumerate(others, start=1):
            if name := next((name for name in first if first[name] != other.get(name)), None):
                raise InputError(
                    f"{name}: differs between the workers 0 and {rank}. Give each the same command and files."
                )

    def share(self, count: int, what: str) -> slice:
        """This worker's part of `count` things. `what` names the setting, for the error."""
        each, left = divmod(count, self.size)
        if left:
            raise SpecError(
                f"{what}: {count} cannot be shared equally by {self.size} workers. Use a multiple of that."
            )
        return slice(self.rank * each, (self.rank + 1) * each)

    def lost(self, error: Exception) -> RunError:
        """The error to raise when the framework reports that a sum failed."""
        cause = str(error).strip().partition("\n")[0][:300]
        return RunError(
            f"worker {self.rank} of {self.size} lost touch with another worker, which failed, was killed or "
            f"did not answer within worker_timeout ({cause})."
        )
