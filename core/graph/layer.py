"""The base class of the layers of a `stack`, and how a list of them is built."""

import inspect
import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, TypeAlias

from pydantic import AfterValidator, Field

from twinrl.core.errors import SpecError
from twinrl.core.graph.activations import ACTIVATIONS, SPELLINGS, activation_in
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.reading import shapes_match
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Shape, Tensor
from twinrl.core.specs.options import Options, as_shape
from twinrl.core.specs.places import Place, at
from twinrl.core.specs.registry import AsDict, Piece, Registry, check_built, chosen_by

BuiltLayer: TypeAlias = tuple[Forward, Shape]
"""`forward(call, x)`, and the shape of one row of its output."""
LAYERS: Registry["Layer"] = Registry("layer", "register_layer", reserved=SPELLINGS, also_suggest=ACTIVATIONS)
_USABLE_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,199}")


def _check_name(name: str) -> str:
    """A name must be one word of a weight's name in every framework, and must not pass for an index."""
    if not _USABLE_NAME.fullmatch(name):
        raise ValueError(
            f"{name!r:.80} cannot name a layer. A name starts with a letter, "
            "and has at most 200 ASCII letters, digits, underscores and hyphens."
        )
    return name


LayerName = Annotated[str, AfterValidator(_check_name)]


class Layer(Piece):
    """A step of a `stack`. Its fields are its options in a spec."""

    registry = LAYERS
    spatial: ClassVar[bool] = False
    """Whether it needs images, which then reach it as `[N, height, width, channels]`."""

    name: Annotated[LayerName | None, Field(exclude_if=lambda name: name is None, repr=False)] = None
    """Names the layer's weights, in place of its index."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" in vars(cls) and "name" not in inspect.get_annotations(cls):
            # A user's property or method, which pydantic would otherwise take for the field's default.
            cls.__annotations__["name"] = ClassVar

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        """Declare the layer's weights on `scope`, for inputs `[N, *shape]`.

        Returns:
            `forward(call, x)`, and the shape of one row of its output.
        """
        raise SpecError(f"{self.__class__.__name__} has no `build` method.")

    def needs_image(self) -> bool:
        """Return whether this layer, or one inside it, is `spatial`."""
        return self.spatial


LAYERS.base = Layer


def _choose_layer(entry: object) -> Layer:
    """An activation's name is a layer too: `relu`, or `{type: relu}`."""
    if activation := activation_in(entry):
        return Layer.choose({"type": "twinrl.activation", "activation": activation})
    return Layer.choose(entry)


LayerSpec = Annotated[Layer, chosen_by(_choose_layer), AsDict]


def given_name(layer: Layer) -> str | None:
    """Return the name of the layer's weights, if it has one. A `name` that a user's class declares is not that."""
    classes = [cls for cls in type(layer).__mro__ if cls is not Layer]
    is_redeclared = any("name" in inspect.get_annotations(cls) or "name" in vars(cls) for cls in classes)
    return None if is_redeclared else layer.name


def layer_keys(layers: Sequence[Layer]) -> list[str]:
    """Return the word that each layer adds to the names of its weights: its name, or else its index."""
    indices: dict[str, int] = {}
    for index, layer in enumerate(layers):
        key = given_name(layer) or str(index)
        if key in indices:
            raise SpecError(
                f"layers {indices[key]} and {index} are both called {key!r}. Give each its own name."
            )
        indices[key] = index
    return list(indices)


class _Step(NamedTuple):
    """A built layer. `promised_shape` is what a user's own layer is held to, and None for a built-in one."""

    forward: Forward
    path: tuple[str, ...]
    output_name: str
    promised_shape: Shape | None


def build_stack(
    scope: Scope, layers: Sequence[Layer], shape: Shape, places: Sequence[Place] | None = None, first: int = 0
) -> BuiltLayer:
    """Build `layers` in order, and return them as one function with the shape of its output.

    Args:
        scope: Each layer is named under it by its `name`, or else by its index.
        layers: The validated layers.
        shape: The shape of one row of the input.
        places: Where the user wrote each layer, for errors. Left out, a layer's place is its index.
        first: The index to start at. The caller has built the layers before it.
    """
    keys = layer_keys(layers)
    steps = []
    for index, layer in enumerate(layers[first:], first):
        layer_scope = scope.child(keys[index])
        place = places[index] if places else (index,)
        first_row = len(scope.declarations.summary)
        with at(*place):
            built = layer.build(layer_scope, shape)
            layer_forward, shape = check_built(layer, built, "its output's shape", as_shape)
        if all(row.name != layer_scope.name for row in scope.declarations.summary[first_row:]):
            layer_scope.add_to_summary(layer.type, shape)
        promised_shape = None if LAYERS.is_builtin(type(layer)) else shape
        steps.append(_Step(layer_forward, layer_scope.path, f"{layer_scope.name} (output)", promised_shape))

    def forward(call: Call, x: Tensor) -> Tensor:
        for layer_forward, path, output_name, promised_shape in steps:
            if promised_shape is None:
                x = layer_forward(call, x)
            else:
                x = check_output(call, layer_forward(call.for_part(path), x), promised_shape, output_name)
            if call.trace is not None:
                call.trace[output_name] = x
        return x

    return forward, shape


class _WrittenLayers(Options):
    layers: tuple[LayerSpec, ...]


def build_written_stack(scope: Scope, layers: Sequence[object], shape: Shape) -> BuiltLayer:
    """Validate and build `layers`, as a spec lists them, for inputs `[N, *shape]`."""
    return build_stack(scope, _WrittenLayers.read({"layers": layers}).layers, shape)


def check_output(call: Call, x: Tensor, promised: Shape, name: str) -> Tensor:
    """Return the output `x` of a user's part in the model's float type, if its rows have the `promised` shape."""
    given = tuple(x.shape)[1:]
    if not shapes_match(given, promised):
        raise SpecError(f"{name}: `build` promised rows of shape {promised}, but `forward` gave {given}.")
    return call.ops.cast(x)


def flatten(call: Call, x: Tensor, shape: Shape) -> Tensor:
    """Return `x [N, *shape]` as `[N, prod(shape)]`."""
    if len(shape) == 1:
        return x
    return call.ops.reshape(x, (-1, math.prod(shape)))
