"""What a backend supplies. Everything outside the backends reaches a framework through this class."""

import contextlib
import os
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from twinrl.core.execution.engine import Compilation, Engine
from twinrl.core.execution.runtime import BuiltModel, DeviceLike, DTypeLike, Runtime, float_type
from twinrl.core.execution.workers import Workers
from twinrl.core.foreign.network import ForeignNetwork
from twinrl.core.model.plan import Plan
from twinrl.core.model.serving import Runner, Serving
from twinrl.core.model.spec import SpecSource
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.spaces.tree import Space

Quantization: TypeAlias = Literal["float16", "int8"]
"""How a quantised file stores its weights."""
SMALLEST_QUANTIZED = 1024
"""A kernel with fewer entries stays in float32, as it does in LiteRT's own quantiser."""


class ExportSource(NamedTuple):
    """What a file is written from.

    Attributes:
        serving: The function that the file computes.
        runtime: The model's, on the backend that writes the format, in float32.
        weights: Those of the model's weights that `serving` reads, by canonical name.
        example: A batch of the file's inputs. With one row, an ONNX file takes no other batch size.
    """

    serving: Serving
    runtime: Runtime
    weights: Mapping[str, Array]
    example: Mapping[str, Array]


class ExportFormat(NamedTuple):
    """A deployment format that a backend can write."""

    write: Callable[[ExportSource, Path], None]
    """Write the file, or the folder, at a path where there is nothing yet."""
    open: Callable[[Path], Runner] | None = None
    """Load a written file in the framework. None for a format whose runtime needs no framework."""
    quantize: Callable[[Path, Mapping[str, Quantization]], dict[str, int]] | None = None
    """Narrow the named kernels of a written file, and return the size of each kernel that could be, by name.

    None if the format has no such form.
    """


class Backend(ABC):
    """One framework. Each backend's `backend.py` holds its one instance, as `BACKEND`."""

    def start(self, device: DeviceLike = "auto") -> None:  # noqa: B027  Most frameworks need nothing.
        """Prepare a process of twinrl's own for work on `device`. It may change the framework's settings."""

    @abstractmethod
    def make_model(self, plan: Plan, dtype: str, device: DeviceLike) -> BuiltModel:
        """Return the native model of `plan`, in evaluation mode. Its weights have yet to be set."""

    def from_plan(
        self,
        plan: Plan,
        weights: Mapping[str, Array],
        dtype: DTypeLike = "float32",
        device: DeviceLike = None,
    ) -> BuiltModel:
        """Return the native model of `plan`, in evaluation mode.

        Args:
            weights: Arrays by canonical name, already checked. The caller must later set any that it leaves out.
            dtype: As in `build`.
            device: As in `build`.
        """
        model = self.make_model(plan, float_type(dtype), device)
        model.twinrl_runtime.set_weights(weights)
        return model

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed the global generators that a framework draws from as it builds, and restore them afterwards.

        Keras's initialisers take their seeds from Python's.
        """
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(random.getrandbits(32))
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)

    def foreign_network(self, network: object) -> ForeignNetwork | None:
        """Return a user's own network as twinrl runs it; or None, if it is not of this framework."""
        return None

    def input_gradients(
        self, loss: Callable[[Sequence[Tensor]], Tensor], inputs: Sequence[Tensor]
    ) -> list[Array] | None:
        """Return the gradient of `loss(inputs)` for each input; or None, on NumPy."""
        return None

    def join_workers(self, timeout: float, device: str = "auto") -> Workers:
        """Return the group of data-parallel workers that this process is in. It may be in it alone.

        Args:
            timeout: How many seconds an exchange between the workers may take.
            device: Where the run trains. Workers on the CPU leave the GPUs alone.
        """
        return Workers()

    def can_make_native_code(self) -> bool:
        """Return whether `Compilation.native_code` changes anything, and this machine has the tools for it."""
        return False

    def threads(self) -> int:
        """Return how many threads the framework now uses for one operation."""
        return os.cpu_count() or 1

    @abstractmethod
    def make_engine(self, ops: Ops, device: str, workers: Workers, compilation: Compilation) -> Engine:
        """Return what holds a run's weights on `device`, takes gradients and compiles the updates.

        Args:
            ops: Those of the model that trains.
            device: That model's device, as the framework names it.
            workers: The group over which gradients are averaged.
            compilation: How to compile the updates.
        """

    def export_formats(self) -> Mapping[str, ExportFormat]:
        """Return the formats that this backend writes, by name."""
        return {}

    def build(
        self,
        spec: SpecSource,
        observation_space: Space,
        action_space: Space,
        *,
        seed: int | None = 0,
        dtype: DTypeLike = "float32",
        device: DeviceLike = None,
    ) -> BuiltModel:
        """Return the model that `spec` describes, in evaluation mode.

        Args:
            spec: A `ModelSpec`, a mapping, or the path of a YAML or JSON file.
            observation_space: The Gymnasium space of one observation.
            action_space: The Gymnasium space of one action.
            seed: Decides the initial weights, which are the same on every backend. None gives fresh ones.
            dtype: `float32`, `float64` or `float16`, by name or as a framework's type.
            device: `cpu` (the default), `gpu`, `gpu:N` or `auto`.
        """
        return self.new_model(Plan(spec, observation_space, action_space), seed, dtype, device)

    def new_model(self, plan: Plan, seed: int | None, dtype: DTypeLike, device: DeviceLike) -> BuiltModel:
        """Return the model of `plan` with its initial weights, once the user's own parts have been tried."""
        weights = plan.initial_weights(seed, float_type(dtype))
        draws = plan.native or plan.noise  # A piece's first weights, or the seed of a model's own generator.
        with self.seeded(seed) if draws and seed is not None else contextlib.nullcontext():
            model = self.from_plan(plan, weights, dtype, device)
        runtime = model.twinrl_runtime
        with runtime.exact():
            plan.forward_pass.check_towers(runtime.ops, runtime.layers)
            plan.forward_pass.check_head(runtime.ops, runtime.layers)
        return model
