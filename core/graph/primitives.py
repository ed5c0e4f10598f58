"""The layers that hold weights. Each backend has a native twin of each; `compute` says what it must give."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from twinrl.core.errors import UnsupportedError
from twinrl.core.graph.call import Call
from twinrl.core.graph.initializers import Initializer
from twinrl.core.ops import Array, Carry, Ops, Pair, Shape, Tensor

Weights = Mapping[str, Tensor]
Stepped = tuple[Carry, Tensor]  # By name, since torch.compile cannot evaluate the subscript.


@dataclass(frozen=True)
class Parameter:
    """One weight. A statistic is never trainable; nor is anything that is frozen."""

    shape: Shape
    init: Initializer | float | Array = 0.0
    trainable: bool = True
    statistic: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Primitive:
    """`Scope.add` gives a leaf its `name`, and its parameters their canonical `names`."""

    kind: ClassVar[str]

    def __init__(self, **parameters: Parameter) -> None:
        self.parameters = parameters
        self.name = ""
        self.path: tuple[str, ...] = ()
        self.names: dict[str, str] = {}
        self.frozen = False

    def canonical(self, key: str) -> str:
        return f"{self.name}.{key}"

    def compute(self, ops: Ops, weights: Weights, *inputs: Any) -> Any:
        raise NotImplementedError

    def __call__(self, call: Call, *inputs: Any) -> Any:
        result = call.layers.apply(self, *inputs)
        if call.trace is not None:
            call.record(self.name, result[0] if isinstance(result, tuple) else result)
        return result


def altered(primitive: Primitive) -> UnsupportedError:
    """For a native layer that no longer holds its weights as plain floats."""
    return UnsupportedError(
        f"{primitive.name} has been quantised, adapted or replaced, so its weights have no canonical form. "
        "Save, convert or export the model before that step."
    )


def reparametrised(name: str, action: str) -> UnsupportedError:
    """For a weight that its layer computes from other tensors. `action` is what that rules out."""
    return UnsupportedError(
        f"{name} is reparametrised or pruned, so twinrl cannot {action}. Do that first, or make the change "
        "permanent with torch.nn.utils.parametrize.remove_parametrizations or prune.remove."
    )


def has_no_twin(name: str) -> UnsupportedError:
    """For a native piece that is asked to cross to another backend."""
    return UnsupportedError(
        f"{name} is a native piece, which has no twin on another backend: each framework's module has weights "
        "of its own. Write it against twinrl.Ops to run it everywhere."
    )


class Weight(Primitive):
    """A tensor that the wiring uses as it likes: `weight(call)` reads it."""

    kind = "weight"

    def canonical(self, key: str) -> str:
        return self.name

    def __call__(self, call: Call, *inputs: Any) -> Tensor:
        value = call.layers.read(self, "value")
        call.record(self.name, value)
        return value

    def assign(self, call: Call, value: Tensor) -> None:
        """Replace a statistic, unless it is frozen."""
        if not self.frozen:
            call.layers.assign(self, "value", value)


class Dense(Primitive):
    kind = "dense"

    def __init__(
        self, inputs: int, outputs: int, init: Initializer, bias: Initializer | float | None
    ) -> None:
        super().__init__(kernel=Parameter((inputs, outputs), init))
        self.inputs, self.outputs, self.bias = inputs, outputs, bias is not None
        if bias is not None:
            self.parameters["bias"] = Parameter((outputs,), bias)

    def compute(self, ops: Ops, weights: Weights, *inputs: Any) -> Tensor:
        return ops.linear(inputs[0], weights["kernel"], weights.get("bias"))


class Conv(Primitive):
    kind = "conv2d"

    def __init__(
        self, image: Shape, channels: int, size: Pair, stride: Pair, same: bool, init: Initializer, bias: bool
    ) -> None:
        super().__init__(kernel=Parameter((*size, image[-1], channels), init))
        self.image, self.channels, self.size, self.stride = image, channels, size, stride
        self.same, self.bias = same, bias
        if bias:
            self.parameters["bias"] = Parameter((channels,))

    def compute(self, ops: Ops, weights: Weights, *inputs: Any) -> Tensor:
        return ops.conv2d(inputs[0], weights["kernel"], weights.get("bias"), self.stride, self.same)


class LayerNorm(Primitive):
    kind = "layer_norm"

    def __init__(self, size: int, epsilon: float = 1e-5) -> None:
        super().__init__(scale=Parameter((size,), 1.0), offset=Parameter((size,)))
        self.size, self.epsilon = size, epsilon

    def compute(self, ops: Ops, weights: Weights, *inputs: Any) -> Tensor:
        return ops.layer_norm(inputs[0], weights["scale"], weights["offset"], self.epsilon)


class BatchNorm(Primitive):
    """Takes `x [N, size]`, and the batch's `(mean, variance)` or None for the running ones."""

    kind = "batch_norm"

    def __init__(self, size: int, epsilon: float, momentum: float) -> None:
        super().__init__(
            scale=Parameter((size,), 1.0),
            offset=Parameter((size,)),
            mean=Parameter((size,), 0.0, statistic=True),
            variance=Parameter((size,), 1.0, statistic=True),
        )
        self.size, self.epsilon, self.momentum = size, epsilon, momentum

    def compute(self, ops: Ops, weights: Weights, *inputs: Any) -> Tensor:
        x, moments = inputs
        mean, variance = moments or (weights["mean"], weights["variance"])
        return (x - mean) * (weights["scale"] / ops.sqrt(variance + self.epsilon)) + weights["offset"]


class Embedding(Primitive):
    kind = "embedding"

    def __init__(self, count: int, size: int, init: Initializer) -> None:
        super().__init__(table=Parameter((count, size), init))
        self.count, self.size = count, size

    def compute(self, ops: Ops, weights: Weights, *inputs: Any) -> Tensor:
        return ops.take(weights["table"], inputs[0])


class Recurrent(Primitive):
    """Takes `x [B, T, in]`, the state, and bools `start` and `valid [B, T]` or None; gives `(y, state)`.

    The state is zeroed before a step that starts an episode, and kept over one that is not valid.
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
        self.inputs, self.size = inputs, size

    def cell(self, ops: Ops, weights: Weights, projected: Tensor, state: Carry) -> Carry:
        raise NotImplementedError

    def compute(self, ops: Ops, weights: Weights, *inputs: Any) -> tuple[Tensor, Carry]:
        x, state, start, valid = inputs
        flags = tuple(flag[..., None] for flag in (start, valid) if flag is not None)

        def step(old: Carry, now: Carry) -> Stepped:
            before = old if start is None else tuple(ops.where(now[1], 0.0, part) for part in old)
            new = self.cell(ops, weights, now[0], before)
            if valid is not None:
                new = tuple(ops.where(now[-1], part, kept) for part, kept in zip(new, old, strict=True))
            return new, new[0]

        state, y = ops.scan(step, state, (ops.linear(x, weights["kernel"], weights["bias"]), *flags))
        return y, state


class Lstm(Recurrent):
    """Gates in the order input, forget, cell, output, with one bias."""

    kind, gates, states = "lstm", 4, ("h", "c")

    def cell(self, ops: Ops, weights: Weights, projected: Tensor, state: Carry) -> Carry:
        h, c = state
        i, f, g, o = ops.split(projected + ops.linear(h, weights["recurrent_kernel"]), [self.size] * 4)
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        return ops.sigmoid(o) * ops.tanh(c), c


class Gru(Recurrent):
    """Gates in the order reset, update, new. The reset gate applies after the recurrent product and its bias."""

    kind, gates, states = "gru", 3, ("h",)

    def __init__(self, inputs: int, size: int, init: Initializer) -> None:
        super().__init__(inputs, size, init)
        self.parameters["recurrent_bias"] = Parameter((3 * size,))

    def cell(self, ops: Ops, weights: Weights, projected: Tensor, state: Carry) -> Carry:
        (h,) = state
        recurrent = ops.linear(h, weights["recurrent_kernel"], weights["recurrent_bias"])
        (xr, xz, xn), (hr, hz, hn) = (ops.split(part, [self.size] * 3) for part in (projected, recurrent))
        new = ops.tanh(xn + ops.sigmoid(xr + hr) * hn)
        return (new + ops.sigmoid(xz + hz) * (h - new),)


class Native(Primitive):
    """A user's own framework module. Its weights keep their own names and layout, so the plan lists none."""

    kind = "native"

    def __init__(self, shape: Shape, factories: Mapping[str, Callable[[], Any]]) -> None:
        super().__init__()
        self.shape, self.factories = shape, factories

    def make(self, backend: str) -> Any:
        if backend not in self.factories:
            raise UnsupportedError(
                f"{self.name} is native to {' and '.join(self.factories)}, so the {backend} backend cannot "
                "build it. Write it against twinrl.Ops to run it everywhere."
            )
        return self.factories[backend]()

    def compute(self, ops: Ops, weights: Weights, *inputs: Any) -> Any:
        raise UnsupportedError(
            f"{self.name} is a native piece, and a run works its preprocessors' statistics out in NumPy. "
            "Freeze the preprocessors, or move that piece into the encoder."
        )

    def __call__(self, call: Call, *inputs: Any) -> Any:
        return super().__call__(call, inputs[0], call.trains(self.path) and not self.frozen)
