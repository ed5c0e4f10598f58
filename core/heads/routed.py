"""One head for each task, chosen row by row from a tag in the observation."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from twinrl.core.errors import SpecError, UnsupportedError
from twinrl.core.graph.call import Call
from twinrl.core.graph.encoder import Survey
from twinrl.core.graph.head import HEADS, Head, HeadSpec, Score, Site, Trunk
from twinrl.core.graph.preprocessor import Key
from twinrl.core.graph.reading import masked_fill
from twinrl.core.graph.scope import Scope
from twinrl.core.heads.actions import Actions
from twinrl.core.ops import EXACT_UP_TO, Tensor
from twinrl.core.spaces import field as fields
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path, Space
from twinrl.core.specs.options import Integer, Options, canonical_word
from twinrl.core.specs.places import at
from twinrl.core.specs.registry import loose


class Tag(Options):
    key: Key | None = None
    index: Integer | None = None
    """A position in the flattened leaf."""

    def locate(self, space: Space) -> tuple[fields.Field, int]:
        path, leaf = ((), space) if self.key is None else tree.find(space, self.key)
        if tree.children(leaf) is not None:
            raise SpecError("needs a `key` that leads to one leaf of the observation.")
        field = fields.Field("obs", path, leaf)
        if self.index is None and field.size > 1:
            raise SpecError(f"{field.name} holds {field.size} values, so the tag needs an `index`.")
        if not -field.size <= (self.index or 0) < field.size:
            raise SpecError(
                f"the index {self.index} is outside {field.name}, which holds {field.size} values."
            )
        return field, (self.index or 0) % field.size


def map_written_heads(head: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a head as a user wrote it, before it is validated; or to each of its routes.

    A run fills in what the user may leave out, such as the type, in this way.
    """
    keys = {canonical_word(key): key for key in head} if isinstance(head, Mapping) else {}
    if "type" not in keys or loose(str(head[keys["type"]])) != "routed":
        return change(head)
    routes = head.get(keys.get("routes"))
    if isinstance(routes, Mapping):
        return {**head, keys["routes"]: {tag: change(route) for tag, route in routes.items()}}
    if isinstance(routes, list | tuple):
        return {**head, keys["routes"]: [change(route) for route in routes]}
    return head


def _by_tag(routes: Any) -> Any:
    if isinstance(routes, list | tuple):
        return dict(enumerate(routes))
    if isinstance(routes, Mapping) and len({str(tag) for tag in routes}) < len(routes):
        raise ValueError("a tag is given twice, once as a number and once as text.")
    return routes


@HEADS.register("routed")
class RoutedHead(Head):
    """Every route runs on every row and the tag selects, so that one graph serves any mix of tags."""

    tag: Tag
    routes: Annotated[dict[int, HeadSpec], BeforeValidator(_by_tag), Field(min_length=1)]

    @model_validator(mode="after")
    def _one_type(self) -> Self:
        types = sorted({route.type for route in self.routes.values()})
        if len(types) > 1 or types == ["routed"]:
            raise ValueError(
                f"routes must share one type of head, other than routed; got {' and '.join(types)}."
            )
        return self

    def has_value(self) -> bool:
        return any(route.has_value() for route in self.routes.values())

    def branches(self) -> tuple[Head, ...]:
        return tuple(self.routes.values())

    def map_branches(self, change: Callable[[Head], Head]) -> Head:
        return self.replace(routes={tag: change(route) for tag, route in self.routes.items()})

    def accepted_values(self, space: Space) -> dict[tuple[str, int], tuple[int, ...]]:
        field, position = self.tag.locate(space)
        return {(field.name, position): tuple(self.routes)}

    def survey(self, space: Space, actions: Layout, found: Survey) -> dict[Path, bool]:
        with at("tag"):
            reads = {self.tag.locate(space)[0].path: True}
        for tag, route in self.routes.items():
            with at("routes", str(tag)):
                reads |= route.survey(space, actions, found)
        return reads

    def resolve(self, space: Space, actions: Layout) -> Self:
        routes: dict[int, Head] = {}
        for tag in sorted(self.routes):
            with at("routes", str(tag)):
                routes[tag] = self.routes[tag].resolve(space, actions)
                first = min(routes)
                for name, value in routes[first].shared().items():
                    if routes[tag].shared().get(name) != value:
                        raise SpecError(
                            f"{name} differs from that of route {first}, and all routes must share it."
                        )
        return self.replace(routes=routes)

    def plan_actions(self, scope: Scope, actions: Layout) -> Actions:
        return next(iter(self.routes.values())).plan_actions(scope, actions)

    def build(self, scope: Scope, site: Site) -> Score:
        field, position = self.tag.locate(site.space)
        routes = {}
        for tag, route in self.routes.items():
            with at("routes", str(tag)):
                routes[tag] = route.build(scope.child("routes", tag), site)
        largest = 0 if field.discrete else max(map(abs, routes))
        expected = f"the tag of a route: {', '.join(map(str, routes))}"

        def forward(call: Call, trunk: Trunk) -> dict[str, Tensor]:
            ops = call.ops
            if largest >= EXACT_UP_TO[ops.dtype]:
                raise UnsupportedError(
                    f"{field.name}: {ops.dtype} cannot tell tags near {largest} apart. Use Discrete."
                )
            tags = ops.reshape(tree.get(trunk.obs, field.path), (-1, field.size))[:, position]
            chosen = [tags == tag for tag in routes]
            known = ops.any(ops.stack(chosen, 1), 1)
            call.refuse(
                masked_fill(ops, ~known, call.valid, False), tags, f"{field.name} (the tag)", expected
            )
            results = [route(call, trunk) for route in routes.values()]
            # Only some routes of a Q head may be dueling; then there is no value to give for all rows.
            outputs = {key: x for key, x in results[0].items() if all(key in result for result in results)}
            for rows, result in zip(chosen[1:], results[1:], strict=True):
                outputs = {key: masked_fill(ops, result[key], rows, x) for key, x in outputs.items()}
            return outputs

        return forward
