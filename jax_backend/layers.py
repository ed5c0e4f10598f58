"""The primitives as Flax modules, and where each canonical weight lives in them. The layouts are the same."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from flax import nnx
from jax import lax

from twinrl.core.graph import primitives
from twinrl.core.ops import Carry, Ops, Tensor

# For each kind of primitive, the dotted attribute that holds each of its weights.
SLOTS: dict[str, dict[str, str]] = {
    "weight": {"value": "weight"},
    "dense": {"kernel": "kernel", "bias": "bias"},
    "conv2d": {"kernel": "kernel", "bias": "bias"},
    "conv1d": {"kernel": "kernel", "bias": "bias"},
    "layer_norm": {"scale": "scale", "offset": "bias"},
    "rms_norm": {"scale": "scale"},
    "group_norm": {"scale": "scale", "offset": "bias"},
    "batch_norm": {"scale": "scale", "offset": "bias", "mean": "mean", "variance": "var"},
    "embedding": {"table": "embedding"},
    "lstm": {"kernel": "dense_i.kernel", "recurrent_kernel": "dense_h.kernel", "bias": "dense_h.bias"},
    "gru": {
        "kernel": "dense_i.kernel",
        "recurrent_kernel": "dense_h.kernel",
        "bias": "dense_i.bias",
        "recurrent_bias": "dense_h.bias",
    },
}


class Frozen(nnx.Variable):
    """A weight that the spec freezes. It is no `nnx.Param`, so gradients and optimisers pass over it."""


class Part(nnx.Module):
    """Holds the modules of one part of a model, such as its encoder. `part[0]` is the one called `0`.

    Attributes:
        deterministic: Whether the part is in evaluation mode. Flax's `train()` and `eval()` set it.
    """

    def __init__(self) -> None:
        self.deterministic = True

    def __getitem__(self, name: int | str) -> nnx.Module:
        module = child(self, str(name))
        if module is None:
            raise (IndexError if isinstance(name, int) else KeyError)(name)
        return module

    def set_view(self, deterministic: bool | None = None) -> None:
        """Take the mode from `nnx.view`.

        Args:
            deterministic: Whether to be in evaluation mode.
        """
        if deterministic is not None:
            self.deterministic = deterministic


class Weight(nnx.Module):
    """A free tensor, in its attribute `weight`."""

    weight: nnx.Variable


class BatchNorm(nnx.BatchNorm):
    """Takes a batch's moments from its caller, who leaves padding out of them and moves the running ones."""

    def __call__(self, x: Tensor, moments: tuple[Tensor, Tensor] | None = None) -> Tensor:
        if moments is None:
            return super().__call__(x, use_running_average=True)
        mean, variance = moments
        return (x - mean) * (self.scale[...] * lax.rsqrt(variance + self.epsilon)) + self.bias[...]


def _unset(key: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
    """An initialiser that costs nothing. The plan draws the weights."""
    return np.empty(shape, dtype)


def _gru(primitive: primitives.Gru, **options: Any) -> nnx.GRUCell:
    """Flax's cell has no recurrent bias. With one, it computes what the other frameworks' do."""
    cell = nnx.GRUCell(primitive.inputs, primitive.size, recurrent_kernel_init=_unset, **options)
    cell.dense_h = nnx.Linear(primitive.size, 3 * primitive.size, **options)
    return cell


def _settings(primitive: primitives.Primitive) -> dict[str, Any]:
    """Return the options of a primitive's module that change its output. Each is also the module's attribute."""
    match primitive:
        case primitives.Conv() | primitives.Conv1d():
            return {
                "strides": primitive.stride,
                "padding": "SAME" if primitive.same else "VALID",
                "input_dilation": 1,
                "kernel_dilation": primitive.dilation,
                "feature_group_count": primitive.groups,
                "use_bias": primitive.bias,
                "mask": None,
            }
        case primitives.Dense():
            return {"use_bias": primitive.bias}
        case primitives.GroupNorm():
            return {"epsilon": primitive.epsilon, "num_groups": primitive.groups}
        case primitives.LayerNorm() | primitives.RmsNorm():
            return {"epsilon": primitive.epsilon, "reduction_axes": -1}
        case primitives.BatchNorm():
            return {"epsilon": primitive.epsilon}
        case primitives.Recurrent():
            return {"gate_fn": nnx.sigmoid, "activation_fn": nnx.tanh}
    return {}


def _new_module(primitive: primitives.Primitive, dtype: str, rngs: nnx.Rngs) -> nnx.Module:
    options = {**_settings(primitive), "param_dtype": dtype, "rngs": rngs}
    affine = {**options, "kernel_init": _unset, "bias_init": _unset}
    # Flax's fast variance subtracts two large numbers, and loses its digits far from zero.
    norm = {**options, "scale_init": _unset, "use_fast_variance": False}
    match primitive:
        case primitives.Native():
            return primitive.make("jax")  # Raises, since a native piece is torch's or Keras's.
        case primitives.Dense():
            return nnx.Linear(primitive.inputs, primitive.outputs, **affine)
        case primitives.Conv():
            return nnx.Conv(primitive.image[-1], primitive.channels, primitive.size, **affine)
        case primitives.Conv1d():
            return nnx.Conv(primitive.series[-1], primitive.channels, primitive.size, **affine)
        case primitives.LayerNorm():
            return nnx.LayerNorm(primitive.size, bias_init=_unset, **norm)
        case primitives.RmsNorm():
            return nnx.RMSNorm(primitive.shape[-1], **norm)
        case primitives.GroupNorm():
            return nnx.GroupNorm(primitive.shape[-1], bias_init=_unset, **norm)
        case primitives.BatchNorm():
            momentum = 1 - primitive.momentum  # Flax's is the weight of the past.
            return BatchNorm(
                primitive.size, use_running_average=True, momentum=momentum, bias_init=_unset, **norm
            )
        case primitives.Embedding():
            return nnx.Embed(primitive.count, primitive.size, embedding_init=_unset, **options)
        case primitives.Lstm():
            return nnx.OptimizedLSTMCell(
                primitive.inputs, primitive.size, recurrent_kernel_init=_unset, **affine
            )
        case primitives.Gru():
            return _gru(primitive, kernel_init=_unset, bias_init=_unset, param_dtype=dtype, rngs=rngs)
    return Weight()


# A module that the user swaps in has canonical weights only if it is still of this class.
_BASE_CLASSES: dict[str, type] = {
    "weight": Weight,
    "dense": nnx.Linear,
    "conv2d": nnx.Conv,
    "conv1d": nnx.Conv,
    "layer_norm": nnx.LayerNorm,
    "rms_norm": nnx.RMSNorm,
    "group_norm": nnx.GroupNorm,
    "batch_norm": BatchNorm,
    "embedding": nnx.Embed,
    "lstm": nnx.OptimizedLSTMCell,
    "gru": nnx.GRUCell,
}


def make_module(
    primitive: primitives.Primitive, dtype: str, rngs: nnx.Rngs, place: Callable[[Tensor], Tensor]
) -> nnx.Module:
    """Return a new module for `primitive`, with zeros for its weights. `place` puts an array on the device."""
    module = _new_module(primitive, dtype, rngs)
    for key, parameter in primitive.parameters.items():
        kind = nnx.BatchStat if parameter.statistic else nnx.Param if parameter.trainable else Frozen
        setattr(*holder_of(primitive, module, key), kind(place(np.zeros(parameter.shape, dtype))))
    return module


def holder_of(primitive: primitives.Primitive, module: nnx.Module, key: str) -> tuple[nnx.Module, str]:
    """Return the module that holds a primitive's weight `key`, and the name of its attribute."""
    *inner, attribute = SLOTS[primitive.kind][key].split(".")
    return functools.reduce(getattr, inner, module), attribute


def variables_of(primitive: primitives.Primitive, module: nnx.Module) -> Iterator[tuple[str, nnx.Variable]]:
    """Yield each weight of `primitive`: its canonical name, and its variable in `module`."""
    if not isinstance(module, _BASE_CLASSES[primitive.kind]) or isinstance(module, nnx.LoRALinear):
        raise primitives.altered(primitive)
    for key, name in primitive.names.items():
        variable = getattr(*holder_of(primitive, module, key))
        if not isinstance(variable, nnx.Variable) or variable.shape != primitive.parameters[key].shape:
            raise primitives.altered(primitive)
        yield name, variable


def refuse_edits(primitive: primitives.Primitive, module: nnx.Module) -> None:
    """Refuse a module that no longer computes what the spec says of `primitive`."""
    if type(module) is not _BASE_CLASSES[primitive.kind]:
        raise primitives.altered(primitive)
    for setting, planned in _settings(primitive).items():
        found = getattr(module, setting)
        if type(found) is not type(planned) or found != planned:
            raise primitives.edited(primitive.name, setting)


def attach(parent: nnx.Module, name: str, module: nnx.Module) -> nnx.Module:
    """Make `module` a child of `parent`. A name that the parent has already, such as `train`, gets a `%` in front."""
    setattr(parent, f"%{name}" if hasattr(parent, name) else name, module)
    return module


def child(parent: nnx.Module, name: str) -> nnx.Module | None:
    """Return the module that was attached to `parent` as `name`, or whatever the user has put in its place."""
    attributes = vars(parent)
    found = attributes.get(f"%{name}", attributes.get(name))
    return found if isinstance(found, nnx.Module) else None


def module_at(model: nnx.Module, primitive: primitives.Primitive) -> nnx.Module:
    """Return the module that is in the place of `primitive` now."""
    module = model
    for name in primitive.path:
        module = child(module, name)
        if module is None:
            raise primitives.altered(primitive)
    return module


def is_training(module: nnx.Module) -> bool | None:
    """Return whether a module is in training mode; or None, if it has no mode."""
    if isinstance(module, nnx.BatchNorm):
        return not module.use_running_average
    return not module.deterministic if isinstance(module, Part) else None


class NativeLayers:
    """Runs each primitive through the model's own module.

    Args:
        modules_decide: Whether each module's own mode counts, even in a model that is in evaluation mode.
    """

    def __init__(self, ops: Ops, model: Part, modules_decide: bool = False) -> None:
        self.ops = ops
        self.model = model
        self._modules_decide = modules_decide

    def apply(self, primitive: primitives.Primitive, *inputs: Any) -> Any:
        module = module_at(self.model, primitive)
        if isinstance(primitive, primitives.Recurrent):
            return primitives.unroll(self.ops, functools.partial(_step_of_cell, module), *inputs)
        if isinstance(primitive, primitives.BatchNorm) and not isinstance(module, BatchNorm):
            raise primitives.altered(primitive)
        return module(*inputs)

    def _variable(self, primitive: primitives.Primitive, key: str) -> nnx.Variable:
        return getattr(*holder_of(primitive, module_at(self.model, primitive), key))

    def read(self, primitive: primitives.Primitive, key: str) -> Tensor:
        return self._variable(primitive, key).get_value()

    def assign(self, primitive: primitives.Primitive, key: str, value: Tensor) -> None:
        self._variable(primitive, key).set_value(lax.stop_gradient(value))

    def next_momentum(self, norm: primitives.BatchNorm) -> float:
        return 1 - float(module_at(self.model, norm).momentum)

    def is_in_eval_mode(self, path: tuple[str, ...]) -> bool:
        """A layer with no mode of its own, such as dropout, follows the module around it."""
        module: nnx.Module = self.model
        trains = not self.model.deterministic
        if not (trains or self._modules_decide):
            return False
        for name in path:
            module = child(module, name)
            if module is None:
                break
            own = is_training(module)
            trains = trains if own is None else own
        return not trains


def _step_of_cell(cell: nnx.Module, x: Tensor, state: Carry) -> Carry:
    """Flax's LSTM carries `(c, h)`, where a model has `(h, c)`. Its GRU carries a bare `h`."""
    if len(state) == 1:
        return (cell(state[0], x)[0],)
    (c, h), _ = cell(state[::-1], x)
    return h, c
