"""The `graph` encoder: named layers with branches and joins."""

import graphlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, NamedTuple, Self, TypeAlias

from pydantic import Field

from twinrl.core.encoders.stack_inputs import (
    float_input,
    image_input,
    indexed_input,
    only_field,
    reads_indices,
)
from twinrl.core.encoders.stacks import Channels
from twinrl.core.errors import SpecError, suggest
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.encoder import ENCODERS, BuiltEncoder, Encoder
from twinrl.core.graph.layer import (
    BuiltLayer,
    Join,
    Layer,
    LayerSpec,
    build_layer,
    flatten,
    given_inputs,
    layer_keys,
)
from twinrl.core.graph.ordering import inputs_first
from twinrl.core.graph.scope import Scope
from twinrl.core.layers.attention import DotProductAttention, MultiHeadAttention
from twinrl.core.layers.basic import Constant, Embedding
from twinrl.core.layers.joins import JUMPS, Apply
from twinrl.core.layers.reductions import Reduce
from twinrl.core.layers.shapes import Reshape, Transpose
from twinrl.core.ops import Nest, Shape, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.images import ChannelsAt, guess_channels, is_image
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path, Space
from twinrl.core.specs.options import expecting
from twinrl.core.specs.places import at, within

OBS = "obs"
Source: TypeAlias = str | float
"""What a layer reads: another layer's key, a part of the observation such as `obs.camera`, or a number."""


class _Node(NamedTuple):
    """A layer, its place in the list for errors, and what it reads."""

    layer: Layer
    place: str | int
    sources: tuple[Source, ...]


class _Step(NamedTuple):
    """A built layer. With no `sources`, its function takes the whole observation."""

    key: str
    forward: Forward
    sources: tuple[Source, ...]
    output_name: str | None


def _is_part(source: Source) -> bool:
    return isinstance(source, str) and within(source, OBS)


@ENCODERS.register("graph")
class Graph(Encoder):
    """Layers that each name their `input`. The last one's output, flattened, is the features."""

    layers: Annotated[tuple[LayerSpec, ...], Field(min_length=1)]
    channels: Annotated[
        Channels | dict[str, Channels] | None, expecting("first or last, or one of them for each image")
    ] = None
    """Where images have their channels, for all or by input. Left out, it is guessed for those that need it."""
    scale_images: bool = True
    """Whether a `uint8` image is scaled from its bounds to [0, 1]."""

    def resolve(self, space: Space) -> Self:
        if isinstance(self.channels, dict):
            return self
        channels = {}
        for name, place in _read_as_images(_wire(self.layers)).items():
            with at("layers", place, "input"):
                field = only_field(_find_part(space, name)[1])
            if field is not None and is_image(field.space):
                channels[name] = self.channels or guess_channels(field.shape)
        return self.replace(channels=channels)

    def build(self, scope: Scope, space: Space) -> BuiltEncoder:
        assert isinstance(self.channels, dict)
        nodes = _wire(self.layers)
        parts = [source for node in nodes.values() for source in node.sources if _is_part(source)]
        for name in self.channels:
            if name not in parts:
                raise SpecError(f"channels: no layer reads {name!r}. {suggest(name, map(str, parts))}")

        shapes: dict[Source, Shape] = {}
        steps = []
        for key, node in nodes.items():
            layer_scope = scope.child("layers", key)
            sources = node.sources
            with at("layers", node.place):
                if isinstance(node.layer, Constant):
                    forward, shapes[key] = _build_constant(layer_scope, node.layer, space)
                elif reads_indices(node.layer) and len(sources) == 1 and _is_part(sources[0]):
                    forward, shapes[key] = self._read_part(space, str(sources[0]), layer_scope, node.layer)
                    sources = ()
                else:
                    for name in map(str, filter(_is_part, sources)):
                        if name not in shapes:
                            read, shapes[name] = self._read_part(space, name, layer_scope)
                            steps.append(_Step(name, read, (), None))
                    given = [shapes.get(source, ()) for source in sources]
                    forward, shapes[key] = build_layer(layer_scope, node.layer, given)
            steps.append(_Step(key, forward, sources, f"{layer_scope.name} (output)"))

        run = _in_turn(steps)
        output_shape = shapes[steps[-1].key]
        return lambda call, obs: flatten(call, run(call, obs), output_shape), math.prod(output_shape)

    def _read_part(self, space: Space, name: str, scope: Scope, layer: Layer | None = None) -> BuiltLayer:
        """Return the function of the whole observation that gives its part `name`, or what `layer` makes of that."""
        assert isinstance(self.channels, dict)
        channels: ChannelsAt | None = self.channels.get(name)
        with at("input"):
            path, part = _find_part(space, name)
            if layer is not None:
                read, shape = indexed_input(scope, layer, part, channels)
            elif channels is not None:
                read, shape = image_input(part, self.scale_images, channels)
            else:
                read, shape = float_input(part, self.scale_images)
        return lambda call, obs: read(call, tree.get(obs, path)), shape


def _wire(layers: Sequence[Layer]) -> dict[str, _Node]:
    """Return the layers by their keys, each after those that it reads. Refuse what is no graph with one output."""
    with at("layers"):
        keys = layer_keys(layers)
    names = {key for key in keys if not key.isdecimal()}
    nodes = {}
    for index, (key, layer) in enumerate(zip(keys, layers, strict=True)):
        place = key if key in names else index
        with at("layers", place):
            if key == OBS:
                raise SpecError("`obs` is the observation. Give the layer another name.")
            nodes[key] = _Node(layer, place, _sources(layer, keys[index - 1] if index else OBS, names))

    read = {
        key: [source for source in node.sources if isinstance(source, str) and source in nodes]
        for key, node in nodes.items()
    }
    try:
        graphlib.TopologicalSorter(read).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        with at("layers", nodes[cycle[0]].place):
            raise SpecError(
                f"it is part of a cycle, {' -> '.join(cycle):.300}, and so would need its own output."
            ) from None
    used = {source for sources in read.values() for source in sources}
    for key in keys[:-1]:
        if key not in used:
            with at("layers", nodes[key].place):
                raise SpecError(
                    "no layer reads it, and only the last one gives the features. Join it in, or remove it."
                )

    return {key: nodes[key] for key in inputs_first(keys, read.__getitem__)}


def _sources(layer: Layer, previous: str, names: set[str]) -> tuple[Source, ...]:
    """Return what `layer` reads, given the key of the layer before it and the `names` of all."""
    given = given_inputs(layer)
    if isinstance(layer, Constant):
        if given:
            raise SpecError("a constant reads no input.")
        return ()
    if given is None:
        return (previous,)
    written = [source for source in given if isinstance(source, str)]
    for name in written:
        if name not in names and not _is_part(name):
            raise SpecError(f"unknown input {name!r:.80}. {suggest(name, [*sorted(names), OBS])}")
    if not written:
        raise SpecError("its `input` must name a layer, or a part of the observation as in obs.camera.")
    if len(written) < len(given) and not (isinstance(layer, Join) and layer.takes_numbers):
        raise SpecError(f"{layer.type} takes no number as an input. Layers go by their `name`.")
    return given


def _find_part(space: Space, name: str) -> tuple[Path, Space]:
    """Return the path and the space of the part that `name`, such as `obs.arm.angles`, stands for."""
    path: Path = ()
    for word in name.split(".")[1:]:
        escaped = {tree.segment(key): key for key, _ in tree.children(space) or ()}
        try:
            key, space = tree.find_child(space, escaped.get(word, word))
        except SpecError as error:
            raise SpecError(
                f"{error} An encoder never sees the action mask, which a run finds by its name: if this part is "
                "none, write mask_key: null. Nor does it see privileged parts."
            ) from None
        path = (*path, key)
    if not any(tree.leaves(space)):
        raise SpecError(
            f"the encoder does not see {name}: it is empty, a mask, the candidates or privileged."
        )
    return path, space


def _read_as_images(nodes: Mapping[str, _Node]) -> dict[str, str | int]:
    """Return the parts that reach a layer for images with their axes as they are, and the place of a reader of each."""
    wanted: set[Source] = set()
    parts: dict[str, str | int] = {}
    for key, node in reversed(list(nodes.items())):
        if node.layer.needs_image() or (key in wanted and not isinstance(node.layer, Reshape | Transpose)):
            wanted.update(node.sources)
            parts |= {str(source): node.place for source in node.sources if _is_part(source)}
    return parts


def parts_read_exactly(layers: Sequence[Layer]) -> set[str]:
    """Return the parts that `layers` use as masks or indices, or compare. Scaled, they would mean something else."""
    exact: set[Source] = set()
    for key, node in reversed(list(_wire(layers).items())):
        layer, sources = node.layer, node.sources
        if isinstance(layer, Reduce | MultiHeadAttention):
            exact.update(sources[1:][-1:])
        elif isinstance(layer, Apply) and layer.function == "where":
            exact.add(sources[0])
        elif isinstance(layer, DotProductAttention):
            exact.update(sources[3:])
        is_discrete = isinstance(layer, Embedding) or (isinstance(layer, Apply) and layer.function in JUMPS)
        if is_discrete or (key in exact and "init" not in type(layer).model_fields):  # Weights end the trail.
            exact.update(sources)
    return {str(source) for source in exact if _is_part(source)}


def _build_constant(scope: Scope, layer: Constant, space: Space) -> BuiltLayer:
    """A constant is repeated for each row, and any array of the observation tells how many there are."""
    field = Layout(space).fields[0]
    forward, shape = build_layer(scope, layer, [field.shape])
    return lambda call, obs: forward(call, tree.get(obs, field.path)), shape


def _in_turn(steps: Sequence[_Step]) -> Callable[[Call, Nest], Tensor]:
    """Return the function that runs `steps`, and keeps each tensor only until its last reader has run."""
    last_readers = {source: step.key for step in steps for source in step.sources if isinstance(source, str)}
    spent_after = [
        {x for x in step.sources if isinstance(x, str) and last_readers[x] == step.key} for step in steps
    ]
    schedule = [(*step, sorted(spent)) for step, spent in zip(steps, spent_after, strict=True)]
    output = steps[-1].key

    def forward(call: Call, obs: Nest) -> Tensor:
        tensors: dict[str, Tensor] = {}
        for key, run, sources, output_name, spent in schedule:
            inputs = [tensors[source] if isinstance(source, str) else source for source in sources] or [obs]
            tensors[key] = run(call, inputs if len(inputs) > 1 else inputs[0])
            for source in spent:
                del tensors[source]
            if output_name is not None:
                call.record(output_name, tensors[key])
        return tensors[output]

    return forward
