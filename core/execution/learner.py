"""What a backend supplies for training: the gradient, the compilation and the all-reduce."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from twinrl.core.execution.workers import Workers
from twinrl.core.ops import Array, Ops, Tensor

Tensors: TypeAlias = Mapping[str, Tensor]
Arrays: TypeAlias = Mapping[str, Array]
Update: TypeAlias = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]
"""A pure function `(state, batch) -> (the entries of the state that change, float metrics)`."""
Query: TypeAlias = Callable[[Tensors, Tensors], Tensors]
"""A pure function `(state, inputs) -> outputs`."""
Loss: TypeAlias = Callable[[Sequence[Tensor]], tuple[Tensor, Tensors]]
"""A pure function `weights -> (a scalar, anything else that it worked out)`."""


class Learner(ABC):
    """Holds a state of flat float vectors on a device, and runs pure functions of it.

    Arrays go in and come out as NumPy; floats are converted to the learner's type. `fuse` says that the
    functions gain from being compiled into few kernels, which is true of all but convolutions on a CPU.
    """

    def __init__(self, ops: Ops, device: Any, workers: Workers | None = None, fuse: bool = True) -> None:
        self.ops, self.device, self.workers, self.fuse = ops, device, workers or Workers(), fuse

    @abstractmethod
    def write(self, vectors: Arrays) -> None:
        """Add or replace entries of the state."""

    @abstractmethod
    def read(self, names: Sequence[str] | None = None) -> dict[str, Array]:
        """Copies of some entries of the state, or of all."""

    @abstractmethod
    def gradient(self, loss: Loss, weights: Sequence[Tensor]) -> tuple[Tensor, Tensors]:
        """Inside an update: the gradient as one flat vector, averaged over the workers, and the extras."""

    @abstractmethod
    def run(self, update: Update, batches: Arrays, fetch: Sequence[str] = ()) -> dict[str, Array]:
        """Apply `update` once for each row of `batches`, whose arrays are `[updates, ...]`.

        Returns each metric as `[updates, ...]`, and the final value of each state entry in `fetch`.
        """

    @abstractmethod
    def query(self, function: Query, inputs: Arrays) -> dict[str, Array]:
        """Evaluate a function that changes nothing."""
