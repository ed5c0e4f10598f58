"""The model of a run: its plan, from the config and the algorithm; and its first weights."""

from typing import Any

from twinrl import backends, models, storage
from twinrl.core.errors import SpecError, TwinRLError
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.model.plan import Plan
from twinrl.core.model.spec import ModelSpec
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.places import at, within
from twinrl.training.algorithm import Algorithm
from twinrl.training.config import RunConfig
from twinrl.training.config_files import Init
from twinrl.training.default_model import image_preprocessors


def plan_model(config: RunConfig, observation_space: Space, action_space: Space) -> Plan:
    """Return the plan of the model that acts. One that the algorithm cannot train is refused."""
    algorithm = config.algorithm
    with at("model"):
        spec = config.model or _default_spec(config, observation_space, action_space)
        _check_head(algorithm, spec)
        assert spec.head is not None
        head = spec.head.map_branches(lambda branch: algorithm.complete_head(branch, action_space))
        plan = Plan(spec.replace(head=head), observation_space, action_space)
    algorithm.check_model(plan)
    return plan


def _check_head(algorithm: Algorithm, spec: ModelSpec) -> None:
    found = "null" if spec.head is None else spec.head.branches()[0].type
    if spec.head is None or spec.head.kind() not in algorithm.heads:
        wanted = " or ".join(algorithm.heads)
        raise SpecError(f"{algorithm.type} needs a head of type {wanted}, and this one is {found}.")


def _default_spec(config: RunConfig, observation_space: Space, action_space: Space) -> ModelSpec:
    """Return the algorithm's default model, with whatever `init` takes from a saved one."""
    init = config.init
    if init is not None and init.only is None:
        return storage.describe(init.source).plan.spec

    plain = Plan({"head": None}, observation_space, action_space)
    assert plain.spec.encoder is not None
    spec: dict[str, Any] = {"preprocessors": image_preprocessors(plain.observations)}
    spec |= config.algorithm.default_model(plain.spec.encoder, action_space)
    if init is not None:
        saved = storage.describe(init.source).plan.spec
        keys = {part.partition(".")[0] for part in init.only or ()}
        spec |= {key: getattr(saved, key) for key in keys if key in ModelSpec.model_fields}
        if _takes_encoder(init):
            spec["preprocessors"] = saved.preprocessors
    return ModelSpec.read(spec)


def _takes_encoder(init: Init) -> bool:
    return any(within(part, "encoder") for part in init.only or ())


def start_from(model: BuiltModel, init: Init) -> None:
    """Give `model` the saved weights that `init` names."""
    try:
        is_native = bool(storage.describe(init.source).plan.native)
        backend = backends.runtime(model).name if is_native else backends.REFERENCE_BACKEND
        saved = storage.load(init.source, backend)
        weights = models.get_weights(saved)
        only = init.only
        if only and _takes_encoder(init) and saved.spec.preprocessors == model.spec.preprocessors:
            # An encoder's weights mean nothing without the statistics that its inputs were scaled by.
            only = (*only, *(name for name in weights if within(name, "preprocessors")))
        models.set_weights(model, weights, only)
    except TwinRLError as error:
        raise type(error)(f"init: {error}") from None
