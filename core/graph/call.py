"""What one forward pass carries, and the layers that it runs on."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from twinrl.core.errors import InputError
from twinrl.core.ops import Ops, Tensor

if TYPE_CHECKING:
    from twinrl.core.graph.primitives import Primitive


class Layers(Protocol):
    """Where a model's weights are: in native layers, or in a mapping of tensors."""

    def apply(self, primitive: "Primitive", *inputs: Any) -> Any:
        """Run a leaf."""

    def read(self, primitive: "Primitive", key: str) -> Tensor:
        """One of a leaf's plain weights or statistics, differentiable."""

    def assign(self, primitive: "Primitive", key: str, value: Tensor) -> None:
        """Replace a statistic."""

    def paused(self, path: tuple[str, ...]) -> bool:
        """Whether the user has taken this place out of training mode, by the framework's own means."""


class BoundLayers:
    """The leaves as pure functions of `weights`, by canonical name. New statistics collect in `assigned`."""

    def __init__(self, ops: Ops, weights: Mapping[str, Tensor]) -> None:
        self.ops, self.weights = ops, weights
        self.assigned: dict[str, Tensor] = {}

    def of(self, primitive: "Primitive") -> dict[str, Tensor]:
        return {key: self.weights[name] for key, name in primitive.names.items()}

    def apply(self, primitive: "Primitive", *inputs: Any) -> Any:
        return primitive.compute(self.ops, self.of(primitive), *inputs)

    def read(self, primitive: "Primitive", key: str) -> Tensor:
        return self.weights[primitive.names[key]]

    def assign(self, primitive: "Primitive", key: str, value: Tensor) -> None:
        self.assigned[primitive.names[key]] = self.ops.stop_gradient(value)

    def paused(self, path: tuple[str, ...]) -> bool:
        return False


class Call:
    """One forward pass. A piece reads `ops` and `training`, and hands the call on to its layers."""

    def __init__(
        self, ops: Ops, layers: Layers, training: bool = False, inputs: Mapping[str, Tensor] | None = None
    ) -> None:
        self.ops, self.layers, self.training = ops, layers, training
        self.inputs = {} if inputs is None else inputs
        self.updating = False
        """Whether preprocessors are being told to update their statistics."""
        self.exploring = False
        """Whether noise applies although this is evaluation mode, as when a noisy Q head acts."""
        self.finite = False
        """Whether to refuse a NaN or an infinity in the inputs."""
        self.with_value = True
        """False lets a head skip the value, which acting does not need."""
        self.valid: Tensor | None = None
        """Bools `[N]`, false for rows that are padding; None if there are none."""
        self.batch_shape: tuple[Any, ...] = ()
        """The caller's leading axes, which are merged into the rows that pieces see."""
        self.state: dict[str, Tensor] = {}
        self.faults: list[Tensor] = []
        self.trace: dict[str, Tensor] | None = None

    def trains(self, path: tuple[str, ...]) -> bool:
        """Whether this place of the model is in training mode."""
        return self.training and not self.layers.paused(path)

    def record(self, name: str, value: Tensor) -> None:
        if self.trace is not None:
            self.trace[name] = value

    def refuse(self, bad: Tensor, values: Tensor, name: str, expected: str) -> None:
        """Raise for the first of `values [N, ...]` that is `bad`. A graph cannot, so the row's outputs become NaN."""
        ops = self.ops
        if not ops.has_values():
            rows = (
                self.batch_shape[0]
                if len(self.batch_shape) == 1
                else self.batch_shape[0] * self.batch_shape[1]
            )
            self.faults.append(ops.any(ops.reshape(bad, (rows, -1)), 1))
            return
        flags = ops.to_numpy(bad)
        if flags.any():
            first = int(flags.argmax())
            row = row_name(first * math.prod(self.batch_shape) // flags.size, self.batch_shape)
            raise InputError(f"{name}: {row} holds {ops.to_numpy(values).flat[first]}; expected {expected}.")

    def refuse_unless_finite(self, x: Tensor, name: str) -> None:
        self.refuse(~(self.ops.abs(x) <= -self.ops.lowest), x, name, "a finite number")

    def poison(self) -> Tensor:
        """Floats `[N]`: NaN for each row that a graph could not refuse, else 0."""
        ops, bad = self.ops, self.faults[0]
        for fault in self.faults[1:]:
            bad = bad | fault
        return ops.where(bad, math.nan, ops.zeros(ops.shape(bad)))


def row_name(index: int, batch_shape: tuple[Any, ...]) -> str:
    return (
        f"row {index}"
        if len(batch_shape) < 2
        else f"row {index // batch_shape[1]}, step {index % batch_shape[1]}"
    )


Forward = Callable[[Call, Any], Any]
