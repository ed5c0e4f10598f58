"""Starting from saved weights, which must go on reading their inputs as they learned them."""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.model.spec import ModelSpec
from twinrl.core.preprocessors.scale_features import ScaleFeatures
from twinrl.core.specs.places import within
from twinrl.records.log_schema import Feature, LogSchema, category_text, schema_of
from twinrl.storage import Saved
from twinrl.training.config.reading import validated_spec


def inherits_head(only: Sequence[str] | None) -> bool:
    """Return whether `init.only` takes the earlier model's head, and with it that model's actions."""
    return only is None or any(within(part, "head") for part in only)


def inherit(
    given: Mapping[str, Any], schema: LogSchema, source: Saved, only: Sequence[str] | None
) -> tuple[dict[str, Any], LogSchema]:
    """Return the spec and the schema of a model that starts from saved weights.

    Args:
        given: The model spec in the run's config. What it leaves out comes from the saved model.
        schema: The schema of the run's log.
        source: The saved model.
        only: The parts whose weights are taken, or None for all.

    Raises:
        SpecError: If the log's features, or the actions of an inherited head, differ from the saved model's.
    """
    saved_schema = schema_of(source.metadata) or _implied_schema(source, schema)
    saved_spec = source.plan.spec.to_dict()
    with_head = inherits_head(only)
    _check_features(saved_schema, schema)
    if with_head and _actions(saved_schema) != _actions(schema):
        actions = list(saved_schema.actions or saved_schema.action_features)
        raise SpecError(
            f"init: that model's actions are {actions!s:.200}, and this "
            "log's differ. List the same under log.actions, or take `only: [encoder]`."
        )
    _check_preprocessors(given, source.plan.spec)

    spec = {"encoder": saved_spec["encoder"]}
    if with_head:
        spec["head"] = saved_spec["head"]
    spec |= given
    # The candidates' encoder holds their scaling, which the inherited weights depend on.
    if with_head and "candidate_encoder" in (saved_spec["head"] or ()) and isinstance(spec["head"], Mapping):
        spec["head"] = {**spec["head"], "candidate_encoder": saved_spec["head"]["candidate_encoder"]}
    spec["preprocessors"] = saved_spec["preprocessors"]
    if with_head and saved_schema.action_low and schema.action_low:
        schema = schema.replace(action_low=saved_schema.action_low, action_high=saved_schema.action_high)
    return spec, schema.replace(features=saved_schema.features)


def _check_features(saved: LogSchema, schema: LogSchema) -> None:
    differing = {feature.name for feature in saved.features} ^ {feature.name for feature in schema.features}
    if differing or saved.images != schema.images:
        listing = ", ".join(sorted(differing)[:10]) or "its images"
        raise SpecError(f"init: that model learned from other features than this log has: {listing}.")


def _actions(schema: LogSchema) -> tuple[list[str], tuple[Feature, ...]]:
    return list(map(category_text, schema.actions)), schema.action_features


def _implied_schema(source: Saved, schema: LogSchema) -> LogSchema:
    """Return the schema of a model that has none. Only images of bytes reach such a model unchanged from a log."""
    only_byte_images = (
        schema.images and not schema.features and all(image.dtype == "uint8" for image in schema.images)
    )
    if not only_byte_images or source.plan.observation_space != schema.observation_space():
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
    asked = validated_spec({"preprocessors": given["preprocessors"]}).preprocessors
    without_scaling = tuple(step for step in earlier.preprocessors if not isinstance(step, ScaleFeatures))
    if asked not in (earlier.preprocessors, without_scaling):
        raise SpecError(
            "model.preprocessors: differ from those that init's weights learned with. Leave them out."
        )
