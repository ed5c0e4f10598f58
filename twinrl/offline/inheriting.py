"""Starting from saved weights, which must go on reading their inputs as they learned them."""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.model.spec import ModelSpec
from twinrl.core.preprocessors.scale_features import ScaleFeatures
from twinrl.core.specs.places import at, within
from twinrl.records.log_schema import LogSchema, category_text, schema_of
from twinrl.storage import Saved


def inherits_head(only: Sequence[str] | None) -> bool:
    """Whether `init.only` takes the earlier model's head, and with it its actions."""
    return only is None or any(within(part, "head") for part in only)


def inherit(
    given: Mapping[str, Any], schema: LogSchema, source: Saved, only: Sequence[str] | None
) -> tuple[dict[str, Any], LogSchema]:
    """The spec and schema for weights from `source`."""
    earlier, spec = schema_of(source.metadata) or _implied(source, schema), source.plan.spec.to_dict()
    names = [{feature.name for feature in each.features} for each in (earlier, schema)]
    if names[0] != names[1] or earlier.images != schema.images:
        differing = ", ".join(sorted(names[0] ^ names[1])[:10]) or "its images"
        raise SpecError(f"init: that model learned from other features than this log has: {differing}.")
    with_head = inherits_head(only)
    if with_head and _actions(earlier) != _actions(schema):
        raise SpecError(
            f"init: that model's actions are {list(earlier.actions or earlier.action_features)!s:.200}, and this "
            "log's differ. List the same under log.actions, or take `only: [encoder]`."
        )
    _check_preprocessors(given, source.plan.spec)
    merged = {"encoder": spec["encoder"], **({"head": spec["head"]} if with_head else {}), **given}
    if with_head and "candidate_encoder" in (spec["head"] or ()) and isinstance(merged["head"], Mapping):
        merged["head"] = {**merged["head"], "candidate_encoder": spec["head"]["candidate_encoder"]}
    return merged | {"preprocessors": spec["preprocessors"]}, schema.replace(features=earlier.features)


def _actions(schema: LogSchema) -> tuple[Any, ...]:
    return list(map(category_text, schema.actions)), schema.action_features


def _implied(source: Saved, schema: LogSchema) -> LogSchema:
    """The schema of a model that has none. Only images of bytes reach a model unchanged from a log."""
    unscaled = schema.images and not schema.features and all(i.dtype == "uint8" for i in schema.images)
    if not unscaled or source.plan.observation_space != schema.observation_space():
        raise SpecError(
            "init: that model did not learn from a log, so its weights do not fit the scaled features that a "
            "log gives. Leave init out, or name a model from twinrl offline train."
        )
    space = source.plan.action_space
    actions = range(space.start, space.start + space.n) if isinstance(space, spaces.Discrete) else ()
    return LogSchema(images=schema.images, actions=tuple(actions))


def _check_preprocessors(given: Mapping[str, Any], earlier: ModelSpec) -> None:
    if "preprocessors" not in given:
        return
    with at("model"):
        asked = ModelSpec.read({"preprocessors": given["preprocessors"]}).preprocessors
    unscaling = tuple(step for step in earlier.preprocessors if not isinstance(step, ScaleFeatures))
    if asked not in (earlier.preprocessors, unscaling):
        raise SpecError(
            "model.preprocessors: differ from those that init's weights learned with. Leave them out."
        )
