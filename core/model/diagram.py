"""A model as a diagram: its inputs, its towers, its head and its outputs, from top to bottom."""

from collections.abc import Iterable

from twinrl.core.model.plan import Plan
from twinrl.core.spaces.field import Field
from twinrl.core.specs.places import within
from twinrl.core.svg import Box, draw_levels

_INPUT, _TOWER, _HEAD, _OUTPUT = "#e3f0fb", "#f3f3f3", "#fdf0dc", "#e4f5e4"
_MAX_LINES = 40


def draw_model(plan: Plan, caption: str) -> str:
    """Return an SVG image of the model, with `caption` under it."""
    encoded = {field.name for field in plan.encoded.fields}
    seen_by_critic = {field.name for field in plan.critic_view.fields}
    fields = plan.observations.fields
    observation = _inputs("observation", (field for field in fields if field.name in encoded))
    privileged = _inputs("privileged", (field for field in fields if field.name in seen_by_critic - encoded))
    head_fields = [field for field in fields if field.name not in seen_by_critic | encoded]
    head_fields += [field for layout in plan.extra_inputs.values() for field in layout.fields]
    head_inputs = _inputs("read by the head", head_fields)

    seen = observation
    preprocessors = []
    if plan.spec.preprocessors:
        steps = [step.type for step in plan.spec.preprocessors]
        seen = preprocessors = [Box("preprocessors", steps, _TOWER, observation)]
        for box in privileged:
            box.title += ", preprocessed likewise"

    value_tower = []
    if plan.spec.value_tower != "shared":
        value_tower = [Box("value tower", _layers(plan, "value_tower"), _TOWER, seen + privileged)]
    is_critic = plan.spec.head is not None and plan.head is None
    tower = Box("tower", _layers(plan, "encoder", "memory"), _TOWER, seen + privileged if is_critic else seen)

    heads = _heads(plan, tower, value_tower + head_inputs)
    levels = [
        observation if preprocessors else [],
        seen + privileged,
        [tower, *value_tower, *head_inputs],
        [box for box, _ in heads],
        [Box("outputs", names, _OUTPUT, [box]) for box, names in heads],
    ]
    return draw_levels([level for level in levels if level], caption)


def _heads(plan: Plan, tower: Box, further_sources: list[Box]) -> list[tuple[Box, list[str]]]:
    """Return the boxes of the further outputs and of the head, each with the names of what it gives."""
    head = plan.spec.head
    names = ["features"] if head is None else list(head.output_names())
    if plan.has_memory:
        names.append("state")
    title = "no head" if head is None else f"head: {head.type}"
    heads = [(Box(title, _layers(plan, "head"), _HEAD, [tower, *further_sources]), names)]
    if plan.spec.aux:
        heads.insert(0, (Box("aux", _layers(plan, "aux"), _HEAD, [tower]), list(plan.spec.aux)))
    return heads


def _inputs(title: str, fields: Iterable[Field]) -> list[Box]:
    """Return one box that lists `fields`, or none if there are none."""
    lines = [f"{field.name}  {type(field.space).__name__} {field.shape}" for field in fields]
    return [Box(title, _shortened(lines), _INPUT, [])] if lines else []


def _layers(plan: Plan, *places: str) -> list[str]:
    """Return a line for each layer at `places`, in aligned columns."""
    rows = [row for place in places for row in plan.summary if within(row.name, place)]
    names = [row.name.removeprefix("value_tower.") for row in rows]
    kinds = [f"{row.kind}, {row.activation}" if row.activation else row.kind for row in rows]
    name_width = max(map(len, names), default=0)
    kind_width = max(map(len, kinds), default=0)
    columns = zip(names, kinds, rows, strict=True)
    return _shortened(
        [f"{name:{name_width}}  {kind:{kind_width}}  {row.shape}" for name, kind, row in columns]
    )


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= _MAX_LINES:
        return lines
    return [*lines[: _MAX_LINES - 2], f"... {len(lines) - _MAX_LINES + 1} more ...", lines[-1]]
