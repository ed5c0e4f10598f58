"""`Scope`: where a part declares its layers, weights, noise and state while a plan is made."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from twinrl.core.errors import SpecError
from twinrl.core.graph import primitives
from twinrl.core.graph.activations import ACTIVATIONS, Activation
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.declarations import Declarations, NoiseInput, SummaryRow
from twinrl.core.graph.initializers import HIDDEN, Initializer, InitLike, from_name
from twinrl.core.graph.primitives import Primitive
from twinrl.core.ops import Ops, Shape, Tensor
from twinrl.core.spaces.layout import numbers
from twinrl.core.spaces.tree import Space, segment
from twinrl.core.specs.arguments import checked
from twinrl.core.specs.options import AnyCase, Size, Sizes
from twinrl.core.specs.places import at, within

P = TypeVar("P", bound=Primitive)
ModuleFactory: TypeAlias = Callable[[], object]
DenseFactory: TypeAlias = Callable[["Scope", str, int, int, Initializer], Forward]
"""Declares a dense layer, with the arguments of `Scope.dense`."""


class PartBuilders(NamedTuple):
    """The functions behind `Scope.stack` and `Scope.encoder`.

    Layers and encoders are themselves built on a scope, so the plan hands these in.
    """

    stack: Callable[["Scope", Sequence[object], Shape], tuple[Forward, Shape]]
    encoder: Callable[["Scope", object, Space], tuple[Forward, int]]


class Scope:
    """A place in a model. What a part declares here is named under it, and built by every backend.

    Each method that makes a layer returns a function `forward(call, x)`.
    """

    def __init__(
        self, declarations: Declarations, builders: PartBuilders, path: tuple[str, ...] = (), repeat: int = 1
    ) -> None:
        self.declarations = declarations
        self._builders = builders
        self.path = path
        self.name = ".".join(path)
        self.repeat = repeat

    def child(self, *keys: object, repeat: int = 1) -> "Scope":
        """Return the scope at `keys` under this one. It sees `repeat` rows for each row that this one sees."""
        path = (*self.path, *map(segment, keys))
        return Scope(self.declarations, self._builders, path, self.repeat * repeat)

    def add(self, primitive: P, shape: Shape) -> P:
        """Put `primitive` at this place, and return it. `shape` is that of one row of its output."""
        if self.name in self.declarations.primitives:
            raise SpecError(f"two layers are called {self.name!r}. Give each its own name.")
        weight_shapes = [parameter.shape for parameter in primitive.parameters.values()]
        if any(size < 1 for weight_shape in weight_shapes for size in weight_shape):
            raise SpecError(f"{self.name} would have weights of shape {weight_shapes}.")

        primitive.name = self.name
        primitive.path = self.path
        primitive.frozen = any(within(self.name, place) for place in self.declarations.frozen)
        primitive.names = {key: primitive.canonical(key) for key in primitive.parameters}
        for key, parameter in primitive.parameters.items():
            trainable = not (primitive.frozen or parameter.statistic)
            primitive.parameters[key] = dataclasses.replace(parameter, trainable=trainable)

        self.declarations.primitives[self.name] = primitive
        self.add_to_summary(primitive.kind, shape)
        return primitive

    def add_to_summary(self, kind: str, shape: Shape) -> None:
        """List this place in the model's summary, as a layer of that `kind` whose output rows have `shape`."""
        self.declarations.add_summary_row(SummaryRow(self.name, kind, shape))

    def activation(self, name: str) -> Callable[[Ops, Tensor], Tensor]:
        """Return the activation `name`, and show it in the summary as following the layer that was declared last."""
        rows = self.declarations.summary
        if name != "linear":
            index = _last_layer(rows)
            rows[index] = rows[index]._replace(activation=name)
        return ACTIVATIONS[name]

    @checked
    def weight(self, name: str, shape: Sizes, init: Any = 0.0, statistic: bool = False) -> primitives.Weight:
        """Declare a tensor, which `weight(call)` then reads.

        Args:
            name: Its name under this scope.
            shape: Its shape.
            init: Its initial value: a number, an array of that shape, or an initialiser as a spec gives one.
            statistic: If true it does not learn, and `weight.assign(call, new)` changes it.
        """
        if isinstance(init, str | Mapping):
            init = Initializer.read(from_name(init))
        elif not isinstance(init, Initializer) and numbers(init, "init").shape not in ((), shape):
            raise SpecError(
                f"the weight {name!r} has the shape {shape}, and its initial value {np.shape(init)}."
            )
        parameter = primitives.Parameter(shape, init, statistic=statistic)
        return self.child(name).add(primitives.Weight(value=parameter), shape)

    @checked
    def dense(
        self, name: str, inputs: Size, outputs: Size, init: InitLike = "orthogonal", bias: bool = True
    ) -> Forward:
        """Declare a linear layer from `[..., inputs]` to `[..., outputs]`.

        `init` is the kernel's initialiser, as a spec gives one. The bias starts at zero.
        """
        layer = primitives.Dense(inputs, outputs, init, bias=0.0 if bias else None)
        return self.child(name).add(layer, (outputs,))

    def layer_norm(self, name: str, size: int, epsilon: float = 1e-5) -> Forward:
        """Declare a layer norm over the last axis of `[..., size]`."""
        return self.child(name).add(primitives.LayerNorm(size, epsilon), (size,))

    @checked
    def mlp(
        self, name: str, inputs: Size, hidden: Sequence[Size], outputs: Size, activation: Activation = "tanh"
    ) -> Forward:
        """Declare an MLP from `[..., inputs]` to `[..., outputs]`. Only the `hidden` layers have an activation."""
        scope = self.child(name)
        body, size = scope.hidden(inputs, hidden, activation)
        output = scope.dense("output", size, outputs)
        return lambda call, x: output(call, body(call, x))

    def hidden(
        self,
        inputs: int,
        sizes: Sequence[int],
        activation: str,
        init: Initializer = HIDDEN,
        layer_norm: bool = False,
        dense: DenseFactory = dense,
        *,
        norm_epsilon: float = 1e-5,
        norm_last: bool = False,
        make_norm: Callable[["Scope", str, int, float], Forward] = layer_norm,
    ) -> tuple[Forward, int]:
        """Declare the layers of a spec's `hidden:` list, and return them with their output size.

        Args:
            inputs: The size of the input's last axis.
            sizes: The size of each layer. With none, the input passes through.
            activation: The name of the activation after each layer.
            init: The kernels' initialiser.
            layer_norm: Whether a layer norm comes between each layer and its activation.
            dense: Declares one layer, for another kind than the plain one.
            norm_epsilon: The layer norm's.
            norm_last: Whether the layer norm comes after the activation instead.
            make_norm: Declares one layer norm, for another kind than the plain one.
        """
        scope = self.child("hidden")
        blocks = []
        for index, size in enumerate(sizes):
            linear = dense(scope, str(index), inputs, size, init)
            norm = make_norm(scope.child(index), "norm", size, norm_epsilon) if layer_norm else None
            blocks.append((linear, norm, scope.activation(activation)))
            inputs = size

        def forward(call: Call, x: Tensor) -> Tensor:
            for linear, norm, activate in blocks:
                x = linear(call, x)
                if norm is None:
                    x = activate(call.ops, x)
                elif norm_last:
                    x = norm(call, activate(call.ops, x))
                else:
                    x = activate(call.ops, norm(call, x))
            return x

        return forward, inputs

    @checked
    def stack(self, name: str, layers: Sequence[object], shape: Sizes) -> tuple[Forward, Shape]:
        """Declare `layers`, as a spec lists them, for inputs `[N, *shape]`. Return them with their output shape."""
        with at(name):
            return self._builders.stack(self.child(name), layers, shape)

    def encoder(self, name: str, spec: object, space: Space) -> tuple[Forward, int]:
        """Declare an encoder for observations of `space`, and return it with its number of features.

        `spec` is an encoder as a spec gives it, or None for the default one.
        """
        with at(name):
            return self._builders.encoder(self.child(name), spec, space)

    @checked
    def native(
        self, name: str, shape: Sizes, *, torch: ModuleFactory | None = None, tf: ModuleFactory | None = None
    ) -> Forward:
        """Declare a framework's own module, for inputs `[N, *shape]`.

        Args:
            name: Its name under this scope.
            shape: The shape of one row of its input.
            torch: A function that makes a new `torch.nn.Module`.
            tf: A function that makes a new Keras layer. Give either function, or both.
        """
        given = {"torch": torch, "tf": tf}
        factories = {backend: make for backend, make in given.items() if make is not None}
        if not factories or not all(map(_is_factory, factories.values())):
            raise SpecError(f"{name}: pass a function that makes a new module, as in torch=lambda: Net().")
        piece = self.child(name).add(primitives.Native(shape, factories), ())
        self.declarations.noise[piece.name] = NoiseInput("uniform", (1,), per_row=False)
        return piece

    @checked
    def noise(
        self,
        name: str,
        kind: Annotated[Literal["normal", "uniform"], AnyCase],
        shape: Sizes,
        per_row: bool = True,
    ) -> Callable[[Call, Tensor], Tensor]:
        """Declare a random input, and return `noise(call, x)`, which gives a draw.

        In evaluation mode it gives the distribution's mean.

        Args:
            name: Its name under this scope.
            kind: Standard normal, or uniform from 0 to 1.
            shape: The shape of one draw.
            per_row: If true, each row of `x` gets a draw, `[N, *shape]`. Otherwise the call gets one, `shape`.
        """
        full_name = self.child(name).name
        if full_name in self.declarations.noise:
            raise SpecError(f"two draws are called {full_name!r}. Give each its own name.")
        input_shape = (self.repeat, *shape) if per_row else shape
        self.declarations.noise[full_name] = NoiseInput(kind, input_shape, per_row)
        input_key = f"noise.{full_name}"
        mean = 0.5 if kind == "uniform" else 0.0

        def draw(call: Call, x: Tensor) -> Tensor:
            ops = call.ops
            training = call.trains(self.path)
            given = call.inputs.get(input_key)
            if given is not None and (training or call.exploring):
                return ops.reshape(ops.cast(given), (-1, *shape) if per_row else shape)
            draw_shape = (ops.shape(x)[0], *shape) if per_row else shape
            if training:
                return ops.random(kind, draw_shape)
            return ops.zeros(draw_shape) + mean

        return draw

    def state(self, name: str, shape: Shape) -> str:
        """Declare an entry `[B, *shape]` of the memory's state, and return its key in `call.state`."""
        key = self.child(name).name
        self.declarations.state[key] = shape
        return key


def _last_layer(rows: Sequence[SummaryRow]) -> int:
    """Return the index of the last row, or of its layer if it is one of that layer's further weights."""
    for index in reversed(range(len(rows))):
        if rows[index].kind != "weight":
            return index if within(rows[-1].name, rows[index].name) else -1
    return -1


def _is_factory(make: object) -> bool:
    """A module is callable too, and is told from a function by its framework's attributes."""
    is_module = hasattr(make, "training") or hasattr(make, "built")
    return callable(make) and not is_module
