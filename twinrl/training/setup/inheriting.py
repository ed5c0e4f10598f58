"""What a run takes from a saved model: the parts of its spec that the config leaves out, and its first weights."""

from collections.abc import Sequence
from typing import Any

from twinrl import backends, models, storage
from twinrl.core.errors import SpecError, TwinRLError
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.graph.head import Head
from twinrl.core.heads.policy import PolicyHead
from twinrl.core.heads.value_scale import VALUE_SCALE
from twinrl.core.model.plan import Plan
from twinrl.core.model.spec import ModelSpec
from twinrl.core.spaces.layout import Layout
from twinrl.core.specs.naming import PREFIX
from twinrl.core.specs.places import within
from twinrl.training.additions.warm_start import only_serves_the_value
from twinrl.training.algorithm import Algorithm
from twinrl.training.config.reading import Init


def inherited_keys(algorithm: Algorithm, init: Init | None) -> dict[str, Any]:
    """Return the keys of the saved spec that go with the weights which `init` takes, suited to the algorithm."""
    if init is None:
        return {}
    saved = storage.describe(init.source).plan.spec
    if init.only is None:
        inherited = dict(_with_head_for(algorithm, saved))
    else:
        keys = {part.partition(".")[0] for part in init.only} & ModelSpec.model_fields.keys()
        keys |= {"preprocessors"} if "encoder" in keys else set()
        keys |= {"normalize_extras", "scale_values"} if "head" in keys else set()
        inherited = {key: getattr(saved, key) for key in keys}
    # A run adds either of these to a model that lacks it.
    return {key: x for key, x in inherited.items() if x or key not in ("scale_values", "mask_key")}


def _with_head_for(algorithm: Algorithm, saved: ModelSpec) -> ModelSpec:
    """Return a saved spec whose policy has gained the value that the algorithm needs, or lost one that it does not."""
    wanted = algorithm.head_kind()
    branches = () if saved.head is None else saved.head.branches()
    kinds = {wanted, *(head.type for head in branches if isinstance(head, PolicyHead))}
    if saved.head is None or kinds != {"policy", "actor_critic"}:
        return saved

    def converted(head: Head) -> Head:
        return Head.choose(
            {"type": PREFIX + wanted, **{name: getattr(head, name) for name in PolicyHead.model_fields}}
        )

    # In a tower of its own, a new value learns without disturbing the policy's features.
    tower = "separate" if wanted == "actor_critic" else "shared"
    return saved.replace(head=saved.head.map_branches(converted), value_tower=tower, scale_values=False)


def start_from(model: BuiltModel, init: Init) -> None:
    """Give `model` the saved weights that `init` names."""
    try:
        saved_plan = storage.describe(init.source).plan
        _require_same_parts(saved_plan, model.plan, init)
        backend = backends.runtime(model).name if saved_plan.native else backends.REFERENCE_BACKEND
        saved = storage.load(init.source, backend)
        weights, own = models.get_weights(saved), models.get_weights(model)
        only = init.only
        if only is None and saved.spec.head and _kinds(saved.spec) != _kinds(model.spec):
            # One of the two has no value, so only the policy is taken.
            weights = {name: x for name, x in weights.items() if not only_serves_the_value(name)}
            weights |= {name: x for name, x in own.items() if only_serves_the_value(name)}
        if VALUE_SCALE in own:
            weights.setdefault(VALUE_SCALE, own[VALUE_SCALE])
        if only:
            only = (
                *only,
                *(name for name in weights if name in own and _goes_with(name, only, saved, model)),
            )
        models.set_weights(model, weights, only)
    except TwinRLError as error:
        raise type(error)(f"init: {error}") from None


def _goes_with(name: str, parts: Sequence[str], saved: BuiltModel, model: BuiltModel) -> bool:
    """Return whether the named weight scales the inputs of these parts, whose weights mean nothing without it."""
    keys = {part.partition(".")[0] for part in parts}
    if within(name, "preprocessors.extras"):
        return bool(keys & {"head", "memory"})
    is_same_scaling = saved.spec.preprocessors == model.spec.preprocessors
    return within(name, "preprocessors") and "encoder" in keys and is_same_scaling


def _kinds(spec: ModelSpec) -> set[str | None]:
    return set() if spec.head is None else {head.kind() for head in spec.head.branches()}


def _require_same_parts(saved: Plan, new: Plan, init: Init) -> None:
    """Refuse weights whose rows or columns would come to stand for other parts of the observation or the action."""
    taken = init.only or ("encoder", "value_tower", "head")
    if "encoder" in taken:
        _require_same_names(saved.encoded, new.encoded, "reads")
    if "value_tower" in taken and _kinds(saved.spec) == _kinds(new.spec):
        _require_same_names(saved.critic_view, new.critic_view, "reads")
    if "head" in taken:
        _require_same_names(saved.actions, new.actions, "gives")


def _require_same_names(saved: Layout, new: Layout, verb: str) -> None:
    saved_names, new_names = ([field.name for field in layout.fields] for layout in (saved, new))
    if saved_names == new_names or len(saved_names) == len(new_names) == 1:
        return
    raise SpecError(
        f"the saved model {verb} {', '.join(saved_names):.200}, but this one {verb} {', '.join(new_names):.200}. "
        "Weights go with the names of the parts, in that order. Give the environment the saved model's names, "
        "or take only the weights that fit, with `only`."
    )
