"""The `routed` head: one head for each task, chosen row by row from a tag in the observation."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from twinrl.core.errors import SpecError, UnsupportedError
from twinrl.core.graph.call import Call
from twinrl.core.graph.encoder import ObservationUse
from twinrl.core.graph.head import HEADS, Head, HeadContext, HeadForward, HeadInputs, HeadSpec
from twinrl.core.graph.reading import keep_or_fill
from twinrl.core.graph.scope import Scope
from twinrl.core.graph.transition import Transition
from twinrl.core.heads.building import build_head
from twinrl.core.ops import EXACT_UP_TO, Ops, Tensor
from twinrl.core.spaces import field as fields
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Key, Space
from twinrl.core.specs.options import Integer, Options, canonical_word
from twinrl.core.specs.places import at


class TagLocation(NamedTuple):
    """The field of the observation that holds the tag, and the tag's position in that field, flattened."""

    field: fields.Field
    position: int


class Tag(Options):
    """Where the observation says which route a row takes."""

    key: Key | None = None
    """The leaf that holds the tag. Left out, the observation is that leaf."""
    index: Integer | None = None
    """A position in the flattened leaf."""

    def locate(self, space: Space) -> TagLocation:
        """Return where the tag is in an observation of `space`."""
        path, leaf = ((), space) if self.key is None else tree.find(space, self.key)
        if tree.children(leaf) is not None:
            raise SpecError("needs a `key` that leads to one leaf of the observation.")
        field = fields.Field("obs", path, leaf)
        if self.index is None and field.size > 1:
            raise SpecError(f"{field.name} holds {field.size} values, so the tag needs an `index`.")
        index = self.index or 0
        if not -field.size <= index < field.size:
            raise SpecError(f"the index {index} is outside {field.name}, which holds {field.size} values.")
        return TagLocation(field, index % field.size)


def map_written_heads(head: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a head as a user wrote it, before it is validated; or to each of its routes.

    A run fills in what the user may leave out, such as the type, in this way.
    """
    keys = {canonical_word(key): key for key in head} if isinstance(head, Mapping) else {}
    if "type" not in keys or not HEADS.selects(head[keys["type"]], RoutedHead):
        return change(head)
    routes = head.get(keys.get("routes"))
    if isinstance(routes, Mapping):
        return {**head, keys["routes"]: {tag: change(route) for tag, route in routes.items()}}
    if isinstance(routes, list | tuple):
        return {**head, keys["routes"]: [change(route) for route in routes]}
    return head


def _by_tag(routes: object) -> object:
    """In a list of routes, the position of each is its tag."""
    if isinstance(routes, list | tuple):
        return dict(enumerate(routes))
    if isinstance(routes, Mapping) and len({str(tag) for tag in routes}) < len(routes):
        raise ValueError("a tag is given twice, once as a number and once as text.")
    return routes


@HEADS.register("routed")
class RoutedHead(Head):
    """Gives each row the outputs of the route that its tag names.

    Every route runs on every row, so that one graph serves any mix of tags.
    """

    tag: Tag
    routes: Annotated[dict[int, HeadSpec], BeforeValidator(_by_tag), Field(min_length=1)]

    @model_validator(mode="after")
    def _routes_share_one_type(self) -> Self:
        types = sorted({route.type for route in self.routes.values()})
        if len(types) > 1 or types == ["routed"]:
            raise ValueError(
                f"routes must share one type of head, other than routed; got {' and '.join(types)}."
            )
        return self

    def extra_inputs(self, action_space: Space) -> Mapping[str, Space]:
        return self.branches()[0].extra_inputs(action_space)

    def q_loss(self, ops: Ops, transition: Transition) -> Tensor | None:
        """The routes share every option that a loss depends on, so the first speaks for all."""
        return self.branches()[0].q_loss(ops, transition)

    def value_loss(self, ops: Ops, outputs: Mapping[str, Tensor], returns: Tensor) -> Tensor | None:
        return self.branches()[0].value_loss(ops, outputs, returns)

    def output_names(self) -> tuple[str, ...]:
        first, *others = (route.output_names() for route in self.routes.values())
        return tuple(name for name in first if all(name in names for names in others))

    def candidate_keys(self) -> dict[Key, Key]:
        return self.branches()[0].candidate_keys()

    def wants_bare_encoder(self) -> bool:
        return self.branches()[0].wants_bare_encoder()

    def has_value(self) -> bool:
        return any(route.has_value() for route in self.routes.values())

    def branches(self) -> tuple[Head, ...]:
        return tuple(self.routes.values())

    def map_branches(self, change: Callable[[Head], Head]) -> Head:
        return self.replace(routes={tag: change(route) for tag, route in self.routes.items()})

    def accepted_values(self, space: Space) -> dict[tuple[str, int], tuple[int, ...]]:
        field, position = self.tag.locate(space)
        return {(field.name, position): tuple(self.routes)}

    def declare_use(self, space: Space, actions: Layout, use: ObservationUse) -> None:
        with at("tag"):
            use.require(self.tag.locate(space).field.path, encoder_sees=True)
        for tag, route in self.routes.items():
            with at("routes", str(tag)):
                route.declare_use(space, actions, use)

    def resolve(self, space: Space, actions: Layout) -> Self:
        first_tag = min(self.routes)
        routes: dict[int, Head] = {}
        for tag in sorted(self.routes):
            with at("routes", str(tag)):
                routes[tag] = self.routes[tag].resolve(space, actions)
                options = routes[tag].shared_options()
                for name, value in routes[first_tag].shared_options().items():
                    if options.get(name) != value:
                        raise SpecError(
                            f"{name} differs from that of route {first_tag}, and all routes must share it."
                        )
        return self.replace(routes=routes)

    def build(self, scope: Scope, context: HeadContext) -> HeadForward:
        field, position = self.tag.locate(context.observation_space)
        routes = {}
        for tag, route in self.routes.items():
            with at("routes", str(tag)):
                routes[tag] = build_head(scope.child("routes", tag), route, context)
        largest_float_tag = 0 if field.discrete else max(map(abs, routes))
        expected = f"the tag of a route: {', '.join(map(str, routes))}"

        def forward(call: Call, inputs: HeadInputs) -> dict[str, Tensor]:
            ops = call.ops
            if largest_float_tag >= EXACT_UP_TO[ops.dtype]:
                raise UnsupportedError(
                    f"{field.name}: {ops.dtype} cannot tell tags near {largest_float_tag} apart. Use Discrete."
                )
            leaf = tree.get(inputs.obs, field.path)
            tags = ops.reshape(leaf, (-1, field.size))[:, position]
            rows_by_route = [tags == tag for tag in routes]
            has_route = ops.any(ops.stack(rows_by_route, axis=1), axis=1)
            bad = keep_or_fill(ops, ~has_route, call.valid, False)
            call.refuse(bad, tags, f"{field.name} (the tag)", expected)

            outputs_by_route = [route(call, inputs) for route in routes.values()]
            return _select_rows(ops, outputs_by_route, rows_by_route)

        return forward


def _select_rows(
    ops: Ops, outputs_by_route: list[dict[str, Tensor]], rows_by_route: list[Tensor]
) -> dict[str, Tensor]:
    """Take each row from the route whose booleans `[N]` in `rows_by_route` are true for it.

    An output that some route lacks is left out, as `value` is when only some Q heads are dueling.
    """
    selected = {
        key: x
        for key, x in outputs_by_route[0].items()
        if all(key in outputs for outputs in outputs_by_route)
    }
    for outputs, rows in zip(outputs_by_route[1:], rows_by_route[1:], strict=True):
        selected = {key: keep_or_fill(ops, outputs[key], rows, so_far) for key, so_far in selected.items()}
    return selected
