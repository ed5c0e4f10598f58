"""The model of a run: the one step that completes its spec, and its first weights."""

from collections.abc import Mapping
from typing import Any, TypeVar

from twinrl import backends, models, storage
from twinrl.core.errors import SpecError, TwinRLError
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.graph.head import HEADS, Head
from twinrl.core.heads.policy import PolicyHead
from twinrl.core.heads.routed import map_written_heads
from twinrl.core.model.plan import Plan
from twinrl.core.model.spec import ModelSpec
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.naming import PREFIX
from twinrl.core.specs.options import spelled, written_values
from twinrl.core.specs.places import at, within
from twinrl.training.additions.warm_start import only_serves_the_value
from twinrl.training.algorithm import Algorithm
from twinrl.training.config.reading import Init, validated_spec
from twinrl.training.setup.unsuited_spaces import image_preprocessors

A = TypeVar("A", bound=Algorithm)
_HEAD_TYPES = {"policy": "policy", "actor_critic": "actor_critic", "q": "q or parametric_q"}
"""For each kind of head, the built-in types that are of it."""


def settled(algorithm: A, init: Init | None, observation_space: Space, action_space: Space) -> A:
    """Return the algorithm with the defaults that follow from the spaces and from a warm start."""
    algorithm.check_spaces(observation_space, action_space)
    if init is not None and init.is_warm_start:
        algorithm = algorithm.for_warm_start()
    return algorithm.for_actions(action_space)


def plan_model(
    written: Mapping[str, Any] | ModelSpec,
    algorithm: Algorithm,
    observation_space: Space,
    action_space: Space,
) -> Plan:
    """Complete a spec, and return the plan of the model that acts. One that the algorithm cannot train is refused.

    Args:
        written: The keys that the config, the default model or the log has given. The algorithm supplies the head,
            or whatever the head leaves out.
    """
    spec = spec_with_head(written, algorithm)
    with at("model"):
        _check_head(algorithm, spec.head)
        assert spec.head is not None
        head = spec.head.map_branches(lambda branch: algorithm.complete_head(branch, action_space))
        plan = Plan(spec.replace(head=head), observation_space, action_space)
    algorithm.check_model(plan)
    return plan


def spec_with_head(written: Mapping[str, Any] | ModelSpec, algorithm: Algorithm) -> ModelSpec:
    """Return the validated spec, in which the algorithm's default head fills in what the written one leaves out."""
    given = written_values(written) if isinstance(written, ModelSpec) else dict(written)
    default = algorithm.default_head()
    given["head"] = map_written_heads(given.get("head", {}), lambda head: over_default_head(head, default))
    return validated_spec(given)


def over_default_head(head: Any, default: Mapping[str, Any]) -> Any:
    """Return a written head, spelled out. If it has the `default` head's type, or none, that fills in the rest.

    A `Head` is complete, and what is no head at all is left for validation to explain. Both are returned as they are.
    """
    filled = HEADS.spelled_out(default)
    entry = head if isinstance(head, Mapping) else {"type": head}
    try:
        given = HEADS.spelled_out({"type": filled["type"]} | spelled(entry, ["type"]))
    except SpecError:
        return head
    return filled | given if given["type"] is filled["type"] else given


def _check_head(algorithm: Algorithm, head: Head | None) -> None:
    wanted = algorithm.head_kind()
    if head is None or any(branch.kind() != wanted for branch in head.branches()):
        found = "null" if head is None else head.branches()[0].type
        raise SpecError(
            f"{algorithm.type} needs a head of type {_HEAD_TYPES[wanted]}, and this one is {found}."
        )


def default_spec(
    algorithm: Algorithm, init: Init | None, observation_space: Space, action_space: Space
) -> ModelSpec:
    """Return the algorithm's default model, with whatever `init` takes from a saved one."""
    algorithm.check_spaces(observation_space, action_space)
    if init is not None and init.only is None:
        return _with_head_for(algorithm, storage.describe(init.source).plan.spec)

    plain = Plan({"head": None}, observation_space, action_space)
    assert plain.spec.encoder is not None
    spec: dict[str, Any] = {"preprocessors": image_preprocessors(plain.observations)}
    spec |= algorithm.default_model(plain.spec.encoder, action_space)
    if init is not None:
        saved = storage.describe(init.source).plan.spec
        keys = {part.partition(".")[0] for part in init.only or ()}
        spec |= {key: getattr(saved, key) for key in keys if key in ModelSpec.model_fields}
        if _takes_encoder(init):
            spec["preprocessors"] = saved.preprocessors
    return ModelSpec.read(spec)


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
    return saved.replace(head=saved.head.map_branches(converted), value_tower=tower)


def _takes_encoder(init: Init) -> bool:
    return any(within(part, "encoder") for part in init.only or ())


def _kinds(spec: ModelSpec) -> set[str | None]:
    return set() if spec.head is None else {head.kind() for head in spec.head.branches()}


def start_from(model: BuiltModel, init: Init) -> None:
    """Give `model` the saved weights that `init` names."""
    try:
        is_native = bool(storage.describe(init.source).plan.native)
        backend = backends.runtime(model).name if is_native else backends.REFERENCE_BACKEND
        saved = storage.load(init.source, backend)
        weights = models.get_weights(saved)
        only = init.only
        if only is None and saved.spec.head and _kinds(saved.spec) != _kinds(model.spec):
            # One of the two has no value, so only the policy is taken.
            own = models.get_weights(model)
            weights = {name: x for name, x in weights.items() if not only_serves_the_value(name)}
            weights |= {name: x for name, x in own.items() if only_serves_the_value(name)}
        if only and _takes_encoder(init) and saved.spec.preprocessors == model.spec.preprocessors:
            # An encoder's weights mean nothing without the statistics that its inputs were scaled by.
            only = (*only, *(name for name in weights if within(name, "preprocessors")))
        models.set_weights(model, weights, only)
    except TwinRLError as error:
        raise type(error)(f"init: {error}") from None
