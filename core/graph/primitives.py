"""The primitives: the few layers that hold weights, from which every part is built.

Each backend has a native layer for each primitive. `compute` defines what that layer must give.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias

from twinrl.core.errors import UnsupportedError
from twinrl.core.graph.initializers import Initializer
from twinrl.core.ops import Array, Carry, Ops, Pair, Shape, Tensor, dilated

Weights: TypeAlias = Mapping[str, Tensor]
"""One primitive's weights by their short keys, such as `kernel`."""
# An alias, because torch.compile cannot evaluate a subscript in the annotation of an inner function.
_StepResult: TypeAlias = tuple[Carry, Tensor]


@dataclass(frozen=True)
class Parameter:
    """The description of one weight.

    Attributes:
        shape: Its shape. A kernel's is `[..., in, out]`.
        init: How its initial value is drawn, or that value itself.
        trainable: Whether gradients change it. False for a statistic, and for anything that is frozen.
        statistic: Whether the model assigns it directly, as it does a running mean.
    """

    shape: Shape
    init: Initializer | float | Array = 0.0
    trainable: bool = True
    statistic: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Layers(Protocol):
    """Holds a model's weights and runs its primitives: as native layers, or on a mapping of tensors."""

    def apply(self, primitive: "Primitive", *inputs: Tensor) -> Tensor:
        """Return what `primitive.compute` gives for `inputs`, with the model's weights."""

    def read(self, primitive: "Primitive", key: str) -> Tensor:
        """Return one of a primitive's weights or statistics. Gradients flow through it."""

    def assign(self, primitive: "Primitive", key: str, value: Tensor) -> None:
        """Replace one of a primitive's statistics."""

    def is_in_eval_mode(self, path: tuple[str, ...]) -> bool:
        """Return whether the user has taken the part at `path` out of training mode, as by `module.eval()`."""

    def next_momentum(self, norm: "BatchNorm") -> Tensor | float:
        """Return the next batch's weight in the running statistics, which the user may set on a native layer."""


class Caller(Protocol):
    """What a primitive needs from the `Call` that runs it."""

    layers: Layers
    inputs: Mapping[str, Tensor]
    trace: dict[str, Tensor] | None

    def trains(self, path: tuple[str, ...]) -> bool: ...


class Primitive:
    """A layer with weights. `Scope.add` places it in a model; `primitive(call, x)` then runs it.

    Attributes:
        kind: Its name in a model's summary.
        parameters: Its weights by their short keys, such as `kernel`.
        path: Its place in the model, such as `("encoder", "layers", "0")`.
        name: That place as a dotted name.
        names: The canonical name of each weight, by its short key.
        frozen: Whether the spec's `freeze` covers it.
    """

    kind: ClassVar[str]

    def __init__(self, **parameters: Parameter) -> None:
        self.parameters = parameters
        self.name = ""
        self.path: tuple[str, ...] = ()
        self.names: dict[str, str] = {}
        self.frozen = False

    def canonical(self, key: str) -> str:
        """Return the name by which the weight `key` is saved, the same on every backend."""
        return f"{self.name}.{key}"

    def compute(self, ops: Ops, weights: Weights, *inputs: Tensor) -> Tensor:
        """Return the output as a pure function of the weights and the inputs."""
        raise NotImplementedError

    def __call__(self, call: Caller, *inputs: Tensor) -> Tensor:
        result = call.layers.apply(self, *inputs)
        if call.trace is not None:
            call.trace[self.name] = result[0] if isinstance(result, tuple) else result
        return result


class Weight(Primitive):
    """A bare tensor that a part uses as it likes. `weight(call)` reads it."""

    kind = "weight"

    def canonical(self, key: str) -> str:
        return self.name

    def __call__(self, call: Caller, *inputs: Tensor) -> Tensor:
        value = call.layers.read(self, "value")
        if call.trace is not None:
            call.trace[self.name] = value
        return value

    def assign(self, call: Caller, value: Tensor) -> None:
        """Replace a statistic with `value`, unless it is frozen."""
        if not self.frozen:
            call.layers.assign(self, "value", value)


class Dense(Primitive):
    """Maps `x [..., inputs]` to `[..., outputs]`. `bias` is the bias's initial value, or None for no bias."""

    kind = "dense"

    def __init__(
        self, inputs: int, outputs: int, init: Initializer, bias: Initializer | float | None
    ) -> None:
        super().__init__(kernel=Parameter((inputs, outputs), init))
        self.inputs = inputs
        self.outputs = outputs
        self.bias = bias is not None
        if bias is not None:
            self.parameters["bias"] = Parameter((outputs,), bias)

    def compute(self, ops: Ops, weights: Weights, *inputs: Tensor) -> Tensor:
        return ops.linear(inputs[0], weights["kernel"], weights.get("bias"))


class Conv(Primitive):
    """Maps images `[N, height, width, in]` to `[N, new height, new width, channels]`.

    Attributes:
        image: The input's `(height, width, in)`.
        size: The kernel's `(height, width)`, and `span` the pixels that it reaches across with its `dilation`.
        same: Whether the input is padded by `same_padding`.
        groups: As in `Ops.conv2d`.
    """

    kind = "conv2d"

    def __init__(
        self,
        image: Shape,
        channels: int,
        size: Pair,
        stride: Pair,
        same: bool,
        init: Initializer,
        bias: bool,
        dilation: Pair = (1, 1),
        groups: int = 1,
    ) -> None:
        super().__init__(kernel=Parameter((*size, image[-1] // groups, channels), init))
        self.image = image
        self.channels = channels
        self.size = size
        self.span = dilated(size[0], dilation[0]), dilated(size[1], dilation[1])
        self.stride = stride
        self.same = same
        self.bias = bias
        self.dilation = dilation
        self.groups = groups
        if bias:
            self.parameters["bias"] = Parameter((channels,))

    def compute(self, ops: Ops, weights: Weights, *inputs: Tensor) -> Tensor:
        kernel, bias = weights["kernel"], weights.get("bias")
        return ops.conv2d(inputs[0], kernel, bias, self.stride, self.same, self.dilation, self.groups)


class Conv1d(Primitive):
    """Maps series `[N, length, in]` to `[N, new length, channels]`. The kernel is `[size, in / groups, channels]`.

    Attributes:
        series: The input's `(length, in)`.
        span: The steps that the kernel reaches across with its `dilation`.
        same: Whether the input is padded by `same_padding`.
    """

    kind = "conv1d"

    def __init__(
        self,
        series: Shape,
        channels: int,
        size: int,
        stride: int,
        same: bool,
        init: Initializer,
        bias: bool,
        dilation: int = 1,
        groups: int = 1,
    ) -> None:
        super().__init__(kernel=Parameter((size, series[-1] // groups, channels), init))
        self.series = series
        self.channels = channels
        self.size = size
        self.span = dilated(size, dilation)
        self.stride = stride
        self.same = same
        self.bias = bias
        self.dilation = dilation
        self.groups = groups
        if bias:
            self.parameters["bias"] = Parameter((channels,))

    def compute(self, ops: Ops, weights: Weights, *inputs: Tensor) -> Tensor:
        images = ops.reshape(inputs[0], (-1, 1, *self.series))  # A series is an image of one row.
        kernel, bias = weights["kernel"][None], weights.get("bias")
        y = ops.conv2d(images, kernel, bias, (1, self.stride), self.same, (1, self.dilation), self.groups)
        return y[:, 0]


class LayerNorm(Primitive):
    """Normalises `x [..., size]` along its last axis (Ba et al., 2016)."""

    kind = "layer_norm"

    def __init__(self, size: int, epsilon: float = 1e-5) -> None:
        super().__init__(scale=Parameter((size,), 1.0), offset=Parameter((size,)))
        self.size = size
        self.epsilon = epsilon

    def compute(self, ops: Ops, weights: Weights, *inputs: Tensor) -> Tensor:
        return ops.layer_norm(inputs[0], weights["scale"], weights["offset"], self.epsilon)


class RmsNorm(Primitive):
    """Divides `x [N, *shape]` by its root mean square along the last axis (Zhang and Sennrich, 2019)."""

    kind = "rms_norm"

    def __init__(self, shape: Shape, epsilon: float) -> None:
        super().__init__(scale=Parameter(shape[-1:], 1.0))
        self.shape = shape
        self.epsilon = epsilon

    def compute(self, ops: Ops, weights: Weights, *inputs: Tensor) -> Tensor:
        return rms_norm(ops, inputs[0], weights["scale"], self.epsilon)


def rms_norm(ops: Ops, x: Tensor, scale: Tensor, epsilon: Tensor | float) -> Tensor:
    """Return `x [..., size]` over its root mean square along the last axis, times `scale [size]`."""
    if ops.dtype == "float16":  # A square overflows from 256 on, so large rows are scaled down first.
        largest = ops.stop_gradient(ops.maximum(ops.max(ops.abs(x), -1, keepdims=True), 1.0))
        x = x / largest
        epsilon = epsilon / largest / largest
    return x / ops.sqrt(ops.mean(x * x, -1, keepdims=True) + epsilon) * scale


class GroupNorm(Primitive):
    """Normalises each group of the channels of `x [N, ..., channels]`, over all positions (Wu and He, 2018)."""

    kind = "group_norm"

    def __init__(self, shape: Shape, groups: int, epsilon: float) -> None:
        super().__init__(scale=Parameter(shape[-1:], 1.0), offset=Parameter(shape[-1:]))
        self.shape = shape
        self.groups = groups
        self.epsilon = epsilon

    def compute(self, ops: Ops, weights: Weights, *inputs: Tensor) -> Tensor:
        return group_norm(ops, inputs[0], weights["scale"], weights["offset"], self.groups, self.epsilon)


def group_norm(ops: Ops, x: Tensor, scale: Tensor, offset: Tensor, groups: int, epsilon: float) -> Tensor:
    """Return `x [N, ..., channels]` standardised within each group, times `scale`, plus `offset`."""
    shape = tuple(x.shape[1:])
    positions = math.prod(shape[:-1])
    group_channels = shape[-1] // groups
    swap = (0, 2, 1, 3)

    by_group = ops.transpose(ops.reshape(x, (-1, positions, groups, group_channels)), swap)
    rows = ops.reshape(by_group, (-1, positions * group_channels))
    zeros = ops.zeros((positions * group_channels,))
    standardized = ops.layer_norm(rows, zeros + 1.0, zeros, epsilon)
    by_position = ops.transpose(ops.reshape(standardized, (-1, groups, positions, group_channels)), swap)
    return ops.reshape(by_position, (-1, *shape)) * scale + offset


class BatchNorm(Primitive):
    """Normalises `x [N, size]` (Ioffe and Szegedy, 2015).

    Its second input is the batch's `(mean, variance)`, or None to use the running ones.
    """

    kind = "batch_norm"

    def __init__(self, size: int, epsilon: float, momentum: float) -> None:
        super().__init__(
            scale=Parameter((size,), 1.0),
            offset=Parameter((size,)),
            mean=Parameter((size,), 0.0, statistic=True),
            variance=Parameter((size,), 1.0, statistic=True),
        )
        self.size = size
        self.epsilon = epsilon
        self.momentum = momentum

    def compute(self, ops: Ops, weights: Weights, *inputs: Tensor) -> Tensor:
        x, batch_moments = inputs
        mean, variance = batch_moments or (weights["mean"], weights["variance"])
        return (x - mean) * (weights["scale"] / ops.sqrt(variance + self.epsilon)) + weights["offset"]


class Embedding(Primitive):
    """Maps indices `[...]`, each below `count`, to rows `[..., size]` of a table."""

    kind = "embedding"

    def __init__(self, count: int, size: int, init: Initializer) -> None:
        super().__init__(table=Parameter((count, size), init))
        self.count = count
        self.size = size

    def compute(self, ops: Ops, weights: Weights, *inputs: Tensor) -> Tensor:
        return ops.take(weights["table"], inputs[0])


class Recurrent(Primitive):
    """A recurrent cell, run along a batch of sequences. It gives `y [B, T, size]` and the last state.

    Inputs:
        x: `[B, T, inputs]`.
        state: One `[B, size]` for each name in `states`.
        start: Booleans `[B, T]`, or None. The state is zeroed before a step that starts an episode.
        valid: Booleans `[B, T]`, or None. The state stays as it is over a step that is not valid.
    """

    gates: ClassVar[int]
    states: ClassVar[tuple[str, ...]]

    def __init__(self, inputs: int, size: int, init: Initializer) -> None:
        width = self.gates * size
        super().__init__(
            kernel=Parameter((inputs, width), init),
            recurrent_kernel=Parameter((size, width), init),
            bias=Parameter((width,)),
        )
        self.inputs = inputs
        self.size = size

    def cell(self, ops: Ops, weights: Weights, projected: Tensor, state: Carry) -> Carry:
        """Return the next state, the output first. `projected [B, gates * size]` is `x @ kernel + bias`."""
        raise NotImplementedError

    def compute(self, ops: Ops, weights: Weights, *inputs: Tensor) -> tuple[Tensor, Carry]:
        x, *others = inputs
        projected = ops.linear(x, weights["kernel"], weights["bias"])
        return unroll(ops, lambda now, state: self.cell(ops, weights, now, state), projected, *others)


def unroll(
    ops: Ops,
    cell: Callable[[Tensor, Carry], Carry],
    x: Tensor,
    initial_state: Carry,
    start: Tensor | None,
    valid: Tensor | None,
) -> tuple[Tensor, Carry]:
    """Run `state = cell(one step of x, state)` along time. The other arguments and the result are `Recurrent`'s."""
    flags = tuple(flag[..., None] for flag in (start, valid) if flag is not None)

    def step(state: Carry, step_inputs: Carry) -> _StepResult:
        previous = state
        if start is not None:
            is_start = step_inputs[1]
            previous = tuple(ops.where(is_start, 0.0, part) for part in state)
        next_state = cell(step_inputs[0], previous)
        if valid is not None:
            is_valid = step_inputs[-1]
            pairs = zip(next_state, state, strict=True)
            next_state = tuple(ops.where(is_valid, new, old) for new, old in pairs)
        return next_state, next_state[0]

    final_state, y = ops.scan(step, initial_state, (x, *flags))
    return y, final_state


class Lstm(Recurrent):
    """An LSTM with one bias. The gates' columns are in the order input, forget, cell, output."""

    kind = "lstm"
    gates = 4
    states = ("h", "c")

    def cell(self, ops: Ops, weights: Weights, projected: Tensor, state: Carry) -> Carry:
        h, c = state
        gates = projected + ops.linear(h, weights["recurrent_kernel"])
        input_gate, forget_gate, candidate, output_gate = ops.split(gates, [self.size] * 4)
        c = ops.sigmoid(forget_gate) * c + ops.sigmoid(input_gate) * ops.tanh(candidate)
        h = ops.sigmoid(output_gate) * ops.tanh(c)
        return h, c


class Gru(Recurrent):
    """A GRU. The gates' columns are in the order reset, update, new.

    The reset gate applies after the recurrent product and its bias.
    """

    kind = "gru"
    gates = 3
    states = ("h",)

    def __init__(self, inputs: int, size: int, init: Initializer) -> None:
        super().__init__(inputs, size, init)
        self.parameters["recurrent_bias"] = Parameter((3 * size,))

    def cell(self, ops: Ops, weights: Weights, projected: Tensor, state: Carry) -> Carry:
        (h,) = state
        recurrent = ops.linear(h, weights["recurrent_kernel"], weights["recurrent_bias"])
        x_reset, x_update, x_new = ops.split(projected, [self.size] * 3)
        h_reset, h_update, h_new = ops.split(recurrent, [self.size] * 3)
        reset = ops.sigmoid(x_reset + h_reset)
        candidate = ops.tanh(x_new + reset * h_new)
        update = ops.sigmoid(x_update + h_update)
        return (candidate + update * (h - candidate),)


class Native(Primitive):
    """A user's own framework module. Its weights keep their own names and layout, so the plan lists none.

    Its inputs are `x`, whether it is in training mode, and the seed of its own random draws: a uniform number `[1]`,
    or None to leave them to the framework's generator.

    Attributes:
        shape: The shape of one row of its input.
        factories: By backend, a function that makes a new module.
    """

    kind = "native"

    def __init__(self, shape: Shape, factories: Mapping[str, Callable[[], object]]) -> None:
        super().__init__()
        self.shape = shape
        self.factories = factories

    def make(self, backend: str) -> Any:
        """Return a new module of that backend's framework."""
        if backend not in self.factories:
            raise UnsupportedError(
                f"{self.name} is native to {' and '.join(self.factories)}, so the {backend} backend cannot "
                "build it. Write it against twinrl.Ops to run it everywhere."
            )
        return self.factories[backend]()

    def compute(self, ops: Ops, weights: Weights, *inputs: Tensor) -> Tensor:
        raise UnsupportedError(
            f"{self.name} is a native piece, and a run works its preprocessors' statistics out in NumPy. "
            "Freeze the preprocessors, or move that piece into the encoder."
        )

    def __call__(self, call: Caller, *inputs: Tensor) -> Tensor:
        training = call.trains(self.path) and not self.frozen
        seed = call.inputs.get(f"noise.{self.name}") if training else None
        return super().__call__(call, inputs[0], training, seed)


def altered(primitive: Primitive) -> UnsupportedError:
    """Return the error for a native layer that no longer holds its weights as plain floats."""
    return UnsupportedError(
        f"{primitive.name} has been quantised, adapted or replaced, so its weights have no canonical form. "
        "Save, convert or export the model before that step."
    )


def edited(name: str, setting: str) -> UnsupportedError:
    """Return the error for a native layer whose `setting` is no longer what the spec says."""
    return UnsupportedError(
        f"{name}: its `{setting}` has been changed, and the spec does not say so, so a saved or converted model "
        "would compute something else. Set it back, or build a model from a spec that has the change, and give "
        "that the weights."
    )


def reparametrised(name: str, action: str) -> UnsupportedError:
    """Return the error for a weight that its layer computes from others. `action` is what that rules out."""
    return UnsupportedError(
        f"{name} is reparametrised or pruned, so twinrl cannot {action}. Do that first, or make the change "
        "permanent with torch.nn.utils.parametrize.remove_parametrizations or prune.remove."
    )


def has_no_twin(name: str) -> UnsupportedError:
    """Return the error for a native piece that is asked to cross to another backend."""
    return UnsupportedError(
        f"{name} is a native piece, which has no twin on another backend: each framework's module has weights "
        "of its own. Write it against twinrl.Ops to run it everywhere."
    )
