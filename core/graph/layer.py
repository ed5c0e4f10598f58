"""The layers of a `stack`."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from twinrl.core.errors import SpecError
from twinrl.core.graph.activations import ACTIVATIONS, SPELLINGS, activation_in
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Shape, Tensor
from twinrl.core.specs.options import Options, as_shape
from twinrl.core.specs.places import at
from twinrl.core.specs.registry import AsDict, Piece, Registry, check_built, chosen_by

Built = tuple[Forward, Shape]
LAYERS: Registry["Layer"] = Registry("layer", "register_layer", reserved=SPELLINGS, also_suggest=ACTIVATIONS)


class Layer(Piece):
    """A step of a `stack`. Its fields are its options in a spec."""

    registry = LAYERS
    spatial: ClassVar[bool] = False
    """Whether it needs images, which then reach it as `[N, height, width, channels]`."""

    def build(self, scope: Scope, shape: Shape) -> Built:
        """Return `forward(call, x)` for `x [N, *shape]`, and the shape that it gives."""
        raise SpecError(f"{self.__class__.__name__} has no `build` method.")

    def needs_image(self) -> bool:
        return self.spatial


LAYERS.base = Layer


def _choose_layer(value: Any) -> Any:
    """An activation's name is a layer too: `relu`, or `{type: relu}`."""
    if activation := activation_in(value):
        return Layer.choose({"type": "activation", "activation": activation})
    return Layer.choose(value)


LayerSpec = Annotated[Layer, chosen_by(_choose_layer), AsDict]


class _Listed(Options):
    layers: tuple[LayerSpec, ...]


def read_layers(layers: Sequence[Any]) -> tuple[Layer, ...]:
    return _Listed.read({"layers": layers}).layers


def build_stack(
    scope: Scope,
    layers: Sequence[Layer],
    shape: Shape,
    places: Sequence[Sequence[Any]] | None = None,
    first: int = 0,
) -> Built:
    """`places` says where the user wrote each layer, for errors. Layers before `first` are already built."""
    steps = []
    for index, layer in enumerate(layers[first:], first):
        inner = scope.child(index)
        with at(*(places[index] if places else (index,))):
            step, shape = check_built(layer, layer.build(inner, shape), "its output's shape", as_shape)
        if inner.name not in scope.tables.primitives:
            inner.note(layer.type, shape)
        steps.append((step, f"{inner.name} (output)", shape if layer.type not in LAYERS.builtin else None))

    def forward(call: Call, x: Tensor) -> Tensor:
        for step, name, promised in steps:
            x = step(call, x)
            if promised is not None:
                x = as_promised(call, x, promised, name)
            call.record(name, x)
        return x

    return forward, shape


def as_promised(call: Call, x: Tensor, promised: Shape, name: str) -> Tensor:
    """Hold a user's piece to the shape that its `build` returned, and to the model's float type."""
    given = tuple(x.shape)[1:]
    if len(given) != len(promised) or any(
        a is not None and a != b for a, b in zip(given, promised, strict=True)
    ):
        raise SpecError(f"{name}: `build` promised rows of shape {promised}, but `forward` gave {given}.")
    return call.ops.cast(x)


def flatten(call: Call, x: Tensor, shape: Shape) -> Tensor:
    return x if len(shape) == 1 else call.ops.reshape(x, (-1, math.prod(shape)))
