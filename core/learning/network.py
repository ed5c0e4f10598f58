"""Models whose weights are flat vectors in a learner's state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from twinrl.core.errors import SpecError
from twinrl.core.execution.learner import Learner, Tensors
from twinrl.core.execution.runtime import Runtime
from twinrl.core.learning.descent import Descent
from twinrl.core.learning.optimizers import Optimizer
from twinrl.core.learning.packing import Packing, members
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Ops, Tensor


class Bound(NamedTuple):
    """A model as a pure function of given weights."""

    ops: Ops
    plan: Plan
    layers: Any

    def __call__(self, inputs: Tensors, training: bool = False, with_value: bool = True) -> dict[str, Any]:
        return self.plan.forward(self.ops, self.layers, dict(inputs), training, with_value)

    def distribution(self, outputs: Tensors) -> Any:
        return self.plan.distribution(self.ops, self.layers, outputs)


Models: TypeAlias = Mapping[str, Bound]
Objective: TypeAlias = Callable[[Models], tuple[Tensor, Tensors]]
"""A pure function `models -> (loss, metrics)`."""


class Network:
    """Models that learn together, under one optimiser.

    What they learn is the state's vector `name`. Their statistics and frozen weights are `name.fixed`.
    """

    def __init__(
        self, name: str, models: Mapping[str, Runtime], optimizer: Optimizer, max_grad_norm: float | None
    ) -> None:
        self.name, self.fixed_name, self.models = name, f"{name}.fixed", dict(models)
        self.descent = Descent(name, optimizer, max_grad_norm)
        shapes = {f"{part}/{key}": x for part, model in models.items() for key, x in model.shapes().items()}
        learning = {f"{part}/{key}" for part, model in models.items() for key in model.trainable()}
        self._names = {part: members(part, {full: full for full in shapes}) for part in models}
        self.learned = Packing({key: shape for key, shape in shapes.items() if key in learning})
        self.fixed = Packing({key: shape for key, shape in shapes.items() if key not in learning})
        self.vectors = (name, self.fixed_name) if self.fixed.size else (name,)
        """The names of the state's vectors that hold weights."""
        if not self.learned.size:
            raise SpecError(f"the {name} has no weights to learn: they are all frozen, or there are none.")

    def initial_state(self) -> dict[str, Array]:
        """The models' present weights, and a fresh optimiser."""
        weights = {
            f"{part}/{k}": w for part, model in self.models.items() for k, w in model.get_weights().items()
        }
        dtype = next(iter(self.models.values())).dtype
        fixed = {self.fixed_name: self.fixed.pack(weights, dtype)} if self.fixed.size else {}
        return self.descent.initial_state(self.learned.pack(weights, dtype)) | fixed

    def weights(
        self, ops: Ops, state: Tensors, learned: Sequence[Tensor] | None = None
    ) -> dict[str, Tensors]:
        """Each model's weights by canonical name. `learned` stands in for the split vector `name`."""
        learned = self.learned.split(ops, state[self.name]) if learned is None else learned
        named = dict(zip(self.learned.shapes, learned, strict=True))
        if self.fixed.size:
            named.update(zip(self.fixed.shapes, self.fixed.split(ops, state[self.fixed_name]), strict=True))
        return {
            part: {key: named[full] for key, full in names.items()} for part, names in self._names.items()
        }

    def bind(self, ops: Ops, state: Tensors, learned: Sequence[Tensor] | None = None) -> Models:
        return {
            part: Bound(ops, self.models[part].plan, self.models[part].bind(ops, weights))
            for part, weights in self.weights(ops, state, learned).items()
        }

    def bind_target(self, ops: Ops, state: Tensors) -> Models:
        """The models with the weights `name.target`. They share the statistics of the learning ones."""
        return self.bind(ops, state, self.learned.split(ops, state[f"{self.name}.target"]))

    def minimize(
        self, learner: Learner, state: Tensors, objective: Objective, coefficients: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """One gradient step: the vectors that change, and the metrics with `loss` and `grad_norm`."""
        ops = learner.ops

        def loss(learned: Sequence[Tensor]) -> tuple[Tensor, Tensors]:
            models = self.bind(ops, state, learned)
            value, metrics = objective(models)
            return value, {**metrics, "loss": value, **self.assigned(ops, state, models)}

        gradient, extras = learner.gradient(loss, self.learned.split(ops, state[self.name]))
        changes, norm = self.descent.step(ops, state, gradient, coefficients)
        metrics = {**extras, "grad_norm": norm}
        if self.fixed_name in metrics:
            changes[self.fixed_name] = metrics.pop(self.fixed_name)
        return changes, metrics

    def assigned(self, ops: Ops, state: Tensors, models: Models) -> dict[str, Tensor]:
        """The new vector `name.fixed`, if a call of `models` has changed a statistic."""
        new = {f"{part}/{k}": x for part, model in models.items() for k, x in model.layers.assigned.items()}
        if not new:
            return {}
        old = dict(zip(self.fixed.shapes, self.fixed.split(ops, state[self.fixed_name]), strict=True))
        return {self.fixed_name: self.fixed.join(ops, old | new)}
