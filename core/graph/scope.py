"""Where a piece declares its layers, weights, noise and state while a plan is made."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np

from twinrl.core.errors import SpecError
from twinrl.core.graph import primitives
from twinrl.core.graph.activations import ACTIVATIONS, Activation
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.initializers import HIDDEN, Initializer, InitLike, from_name
from twinrl.core.graph.primitives import Primitive
from twinrl.core.ops import Array, Shape, Tensor
from twinrl.core.spaces.layout import numbers
from twinrl.core.spaces.tree import Space, segment
from twinrl.core.specs.arguments import checked
from twinrl.core.specs.options import AnyCase, Size, Sizes
from twinrl.core.specs.places import at, within

L = TypeVar("L", bound=Primitive)
Factory = Callable[[], Any] | None
MAX_LAYERS = 20_000
MAX_PARAMETERS = 1_000_000_000


class Row(NamedTuple):
    """A line of a model's summary."""

    name: str
    kind: str
    shape: Shape


class Noise(NamedTuple):
    """A random input of training mode: one draw of `shape`, or one for each row."""

    kind: Literal["normal", "uniform"]
    shape: Shape
    per_row: bool


@dataclass
class Tables:
    """All that the pieces of one model declare."""

    frozen: Sequence[str] = ()
    primitives: dict[str, Primitive] = field(default_factory=dict)
    noise: dict[str, Noise] = field(default_factory=dict)
    state: dict[str, Shape] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)


class Scope:
    """A place in a model. What a piece declares here is named under it, and built by every backend.

    Each method that makes a layer returns a function of `(call, x)`.
    """

    def __init__(self, tables: Tables, path: tuple[str, ...] = (), repeat: int = 1) -> None:
        self.tables, self.path, self.repeat = tables, path, repeat
        self.name = ".".join(path)

    def child(self, *keys: Any, repeat: int = 1) -> "Scope":
        """An inner place. `repeat` is how many rows it sees for each row that this one sees."""
        return Scope(self.tables, (*self.path, *map(segment, keys)), self.repeat * repeat)

    def add(self, primitive: L, shape: Shape) -> L:
        """Put `leaf` at this place; `shape` is that of its output."""
        if self.name in self.tables.primitives:
            raise SpecError(f"two layers are called {self.name!r}. Give each its own name.")
        if any(size < 1 for parameter in primitive.parameters.values() for size in parameter.shape):
            raise SpecError(
                f"{self.name} would have weights of shape {[p.shape for p in primitive.parameters.values()]}."
            )
        primitive.name, primitive.path = self.name, self.path
        primitive.frozen = any(within(primitive.name, part) for part in self.tables.frozen)
        primitive.names = {key: primitive.canonical(key) for key in primitive.parameters}
        for key, parameter in primitive.parameters.items():
            trainable = not (primitive.frozen or parameter.statistic)
            primitive.parameters[key] = dataclasses.replace(parameter, trainable=trainable)
        self.tables.primitives[primitive.name] = primitive
        self.note(primitive.kind, shape)
        return primitive

    def note(self, kind: str, shape: Shape) -> None:
        if len(self.tables.rows) >= MAX_LAYERS:
            raise SpecError(f"the model has more than {MAX_LAYERS:,} layers, which is the limit.")
        self.tables.rows.append(Row(self.name, kind, shape))

    def check_size(self) -> None:
        """Refuse a model that is too large, before anything of its size is allocated."""
        count = sum(
            p.size for primitive in self.tables.primitives.values() for p in primitive.parameters.values()
        )
        if count > MAX_PARAMETERS:
            raise SpecError(f"the model has {count:,} parameters, over the limit of {MAX_PARAMETERS:,}.")

    @checked
    def weight(self, name: str, shape: Sizes, init: Any = 0.0, statistic: bool = False) -> primitives.Weight:
        """A tensor that `weight(call)` reads. A statistic does not learn; `weight.assign(call, new)` changes it.

        `init` is a number, an array, or an initialiser as a spec gives one.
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
        """`x [..., inputs]` to `[..., outputs]`."""
        return self.child(name).add(
            primitives.Dense(inputs, outputs, init, 0.0 if bias else None), (outputs,)
        )

    @checked
    def mlp(
        self, name: str, inputs: Size, hidden: Sequence[Size], outputs: Size, activation: Activation = "tanh"
    ) -> Forward:
        """Hidden layers with an activation, then a linear one."""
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
        dense: Callable[["Scope", str, int, int, Initializer], Forward] = dense,
    ) -> tuple[Forward, int]:
        """The layers of a `hidden:` list, and their output size."""
        scope, activate = self.child("hidden"), ACTIVATIONS[activation]
        steps = []
        for index, size in enumerate(sizes):
            layer = dense(scope, str(index), inputs, size, init)
            norm = scope.child(index, "norm").add(primitives.LayerNorm(size), (size,)) if layer_norm else None
            steps.append((layer, norm))
            inputs = size

        def forward(call: Call, x: Tensor) -> Tensor:
            for layer, norm in steps:
                x = layer(call, x)
                x = activate(call.ops, x if norm is None else norm(call, x))
            return x

        return forward, inputs

    @checked
    def stack(self, name: str, layers: Sequence[Any], shape: Sizes) -> tuple[Forward, Shape]:
        """Layers as a spec lists them, on inputs `[N, *shape]`; and the shape that they give."""
        from twinrl.core.graph.layer import build_stack, read_layers

        with at(name):
            return build_stack(self.child(name), read_layers(layers), shape)

    def encoder(self, name: str, spec: Any, space: Space) -> tuple[Forward, int]:
        """An encoder as a spec gives it (None: the default) for `space`; and its number of features."""
        from twinrl.core.graph.encoder import build_encoder, read_encoder, resolve_encoder

        with at(name):
            return build_encoder(self.child(name), resolve_encoder(read_encoder(spec), space), space)

    @checked
    def native(self, name: str, shape: Sizes, *, torch: Factory = None, tf: Factory = None) -> Forward:
        """A framework's own module, for inputs `[N, *shape]`: `torch=make_module`, `tf=make_layer`, or both."""
        factories = {key: make for key, make in {"torch": torch, "tf": tf}.items() if make is not None}
        made = any(hasattr(make, "training") or hasattr(make, "built") for make in factories.values())
        if made or not factories or not all(map(callable, factories.values())):
            raise SpecError(f"{name}: pass a function that makes a new module, as in torch=lambda: Net().")
        return self.child(name).add(primitives.Native(shape, factories), ())

    @checked
    def noise(
        self,
        name: str,
        kind: Annotated[Literal["normal", "uniform"], AnyCase],
        shape: Sizes,
        per_row: bool = True,
    ) -> Callable[[Call, Tensor], Tensor]:
        """`noise(call, x)` is `[len(x), *shape]`, or `shape` if not `per_row`. In evaluation mode it is its mean."""
        full = self.child(name).name
        if full in self.tables.noise:
            raise SpecError(f"two draws are called {full!r}. Give each its own name.")
        self.tables.noise[full] = Noise(kind, (self.repeat, *shape) if per_row else shape, per_row)

        def draw(call: Call, x: Tensor) -> Tensor:
            ops, given = call.ops, call.inputs.get(f"noise.{full}")
            training = call.trains(self.path)
            if (training or call.exploring) and given is not None:
                return ops.reshape(ops.cast(given), (-1, *shape) if per_row else shape)
            size = (ops.shape(x)[0], *shape) if per_row else shape
            return ops.random(kind, size) if training else ops.zeros(size) + 0.5 * (kind == "uniform")

        return draw

    def state(self, name: str, shape: Shape) -> str:
        """Declare an entry of the memory's state, and return its key."""
        key = self.child(name).name
        self.tables.state[key] = shape
        return key


def initial_value(parameter: primitives.Parameter, rng: Callable[[], np.random.Generator]) -> Array:
    if isinstance(parameter.init, Initializer):
        return parameter.init.draw(rng(), parameter.shape)
    return np.broadcast_to(parameter.init, parameter.shape)
