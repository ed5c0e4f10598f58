"""What twinrl needs from a network that it did not build, whichever framework that is in."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from twinrl.core.errors import InputError, TwinRLError, UnsupportedError
from twinrl.core.foreign.graph import Node
from twinrl.core.foreign.simplifying import simplify
from twinrl.core.ops import Array, Nest, Tensor

MAX_OPERATIONS = 20_000


class Batch(NamedTuple):
    """A batch of observations.

    Attributes:
        arrays: Its leaves, as float32.
        nest: Nests one value for each leaf as the observation is nested.
    """

    arrays: Sequence[Array]
    nest: Callable[[Sequence[Tensor]], Nest]


class RoundingErrors(Protocol):
    """Draws random errors of the size that rounding in float32 has."""

    def jitter(self, x: Array) -> Array:
        """Return `x` with relative errors."""

    def noise(self, like: Array) -> Array:
        """Return the errors of numbers near 1, in the shape of `like`."""


class ForeignNetwork(ABC):
    """A user's own network. Every method runs it in evaluation mode and full precision, and leaves it as it was.

    Its outputs go by the names that `named_parts` gives.

    Attributes:
        backend: The name of its framework's backend.
        name: The name of its class.
        parameter_count: The number of values in its weights.
        other_outputs: What its last call gave besides tensors, such as a distribution, as a message names it.
    """

    backend: str
    name: str
    parameter_count: int
    other_outputs: Sequence[str] = ()

    def run(self, batch: Batch) -> dict[str, Array]:
        """Return its outputs."""
        shapes = " and ".join(str(x.shape) for x in batch.arrays)
        with self._explained(InputError, f"cannot take float32 observations of shape {shapes}"):
            outputs = self._run(batch)
        if not outputs:
            raise InputError(f"{self.name} gives no tensor. It must give one, or a tuple or a dict of them.")
        return outputs

    def gradients(self, batch: Batch, coefficients: Mapping[str, Array]) -> list[Array]:
        """Return, for each array of `batch`, the gradient of the sum of the outputs times their `coefficients`."""
        with self._explained(UnsupportedError, "has no gradients with respect to its input"):
            return self._gradients(batch, coefficients)

    def record(self, batch: Batch) -> dict[str, Node]:
        """Return its outputs as the nodes of a graph."""
        with self._explained(UnsupportedError, "cannot be followed operation by operation"):
            outputs = self._record(batch)
        simplify(list(outputs.values()))
        return outputs

    @abstractmethod
    def jittered(self, errors: RoundingErrors) -> contextlib.AbstractContextManager[object]:
        """Return a context in which its weights have `errors`, and so do its operations where those can be reached."""

    def _outputs_in(self, result: object, is_tensor: Callable[[object], bool]) -> dict[str, Tensor]:
        """Return the tensors in what it gave, and keep the rest as `other_outputs`."""
        parts = named_parts(result)
        self.other_outputs = [
            f"{name}, a {type(x).__name__}," for name, x in parts.items() if not is_tensor(x)
        ]
        return {name: x for name, x in parts.items() if is_tensor(x)}

    @abstractmethod
    def _run(self, batch: Batch) -> dict[str, Array]: ...

    @abstractmethod
    def _gradients(self, batch: Batch, coefficients: Mapping[str, Array]) -> list[Array]: ...

    @abstractmethod
    def _record(self, batch: Batch) -> dict[str, Node]: ...

    @contextlib.contextmanager
    def _explained(self, kind: type[TwinRLError], problem: str) -> Iterator[None]:
        try:
            yield
        except TwinRLError:
            raise
        except Exception as error:  # The user's code may raise anything.
            raise kind(f"{self.name} {problem}: {type(error).__name__}: {self._cause(error):.400}") from error

    def _cause(self, error: Exception) -> str:
        return " ".join(str(error).split())


def named_parts(result: object, name: str = "output") -> dict[str, object]:
    """Return all that a network gave, but for a None: as `output`, or as in `output[0]` and `output[value]`."""
    if dataclasses.is_dataclass(result):
        result = vars(result)
    elif hasattr(result, "_asdict"):
        result = result._asdict()
    if not isinstance(result, Mapping | tuple | list):
        return {} if result is None else {name: result}
    parts: dict[str, object] = {}
    for key, part in result.items() if isinstance(result, Mapping) else enumerate(result):
        parts |= named_parts(part, f"{name}[{key}]")
    return parts


def named_outputs(result: object, is_tensor: Callable[[object], bool]) -> dict[str, Tensor]:
    """Return the tensors among the `named_parts` of `result`."""
    return {name: part for name, part in named_parts(result).items() if is_tensor(part)}


def check_operation_count(count: int) -> None:
    if count > MAX_OPERATIONS:
        raise UnsupportedError(f"the network runs over {MAX_OPERATIONS:,} operations, which is the limit.")


def low_precision(name: str, dtype: str) -> UnsupportedError:
    """Return the error for a network that computes in `dtype`, for which no tolerance is defined."""
    return UnsupportedError(
        f"{name} computes in {dtype}, and parity is defined in float32. Convert it first."
    )


def not_built(name: str) -> InputError:
    """Return the error for a network that would make its weights in its first call."""
    return InputError(f"{name} has not made its weights yet. Call it once, and load its weights, first.")
