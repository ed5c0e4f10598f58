"""The models of a run: the one that acts, and those that only serve its learning."""

import zlib
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl import backends, models, storage
from twinrl.core.errors import SpecError, TwinRLError
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.runtime import Runtime
from twinrl.core.execution.workers import Workers
from twinrl.core.graph import primitives
from twinrl.core.learning.network import Network
from twinrl.core.model.observations import split_observation
from twinrl.core.model.plan import Plan
from twinrl.core.model.spec import ModelSpec
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.places import at, within
from twinrl.training import default_model
from twinrl.training.config import Init, RunConfig

_HEAD_TYPES = {"ppo": ("actor_critic",), "dqn": ("q", "parametric_q"), "sac": ("policy",)}
_DEFAULT_MLP: dict[str, dict[str, Any]] = {
    "ppo": {},
    "dqn": {"hidden": (128, 128), "activation": "relu", "init": "fan_in_uniform"},
    "sac": {"hidden": (256, 256), "activation": "relu", "init": "fan_in_uniform"},
}


def plan_model(
    config: RunConfig, observation_space: Space, action_space: Space, fit_to_spaces: bool = True
) -> Plan:
    """Return the plan of the model that acts. One that the algorithm cannot train is refused.

    Args:
        config: The run's config.
        observation_space: The environment's.
        action_space: The environment's.
        fit_to_spaces: Whether a default model gets what `default_model` adds. Runs of release 1.0 have none of it.
    """
    algorithm = config.algorithm.type
    with at("model"):
        spec = config.model or _default_spec(config, observation_space, action_space, fit_to_spaces)
        routes = getattr(spec.head, "routes", None)
        heads = list(routes.values()) if routes else [spec.head]
        if (found := heads[0].type if heads[0] else "null") not in _HEAD_TYPES[algorithm]:
            wanted = " or ".join(_HEAD_TYPES[algorithm])
            raise SpecError(f"{algorithm} needs a head of type {wanted}, and this one is {found}.")
        if algorithm == "sac":
            spec = spec.replace(head=_squashed(spec.head, action_space))
        return Plan(spec, observation_space, action_space)


def _default_spec(
    config: RunConfig, observation_space: Space, action_space: Space, fit_to_spaces: bool
) -> ModelSpec:
    saved = storage.describe(config.init.source).plan.spec if config.init else None
    if saved and config.init and config.init.only is None:
        return saved
    algorithm = config.algorithm
    plain = Plan({"head": None}, observation_space, action_space)
    encoder = plain.spec.encoder
    assert encoder is not None
    spec: dict[str, Any] = {"encoder": encoder, "head": {"type": algorithm.head}}
    if encoder.type == "mlp":
        spec["encoder"] = encoder.replace(**_DEFAULT_MLP[algorithm.type])
        spec["value_tower"] = "separate" if algorithm.type == "ppo" else "shared"
    if fit_to_spaces:
        spec["preprocessors"] = default_model.image_preprocessors(plain.observations)
        if algorithm.type == "ppo":
            spec["head"]["distribution"] = default_model.ppo_distribution(action_space)
    for part in (config.init and config.init.only) or ():
        if (name := part.partition(".")[0]) in ModelSpec.model_fields:
            spec[name] = getattr(saved, name)
    if saved and config.init and _takes_encoder(config.init):
        spec["preprocessors"] = saved.preprocessors
    return ModelSpec.read(spec)


def _takes_encoder(init: Init) -> bool:
    return any(within(part, "encoder") for part in init.only or ())


def _squashed(head: Any, action_space: Space) -> Any:
    """SAC's policy is a squashed Gaussian, unless the head says otherwise."""
    if head.type == "routed":
        return head.replace(
            routes={tag: _squashed(route, action_space) for tag, route in head.routes.items()}
        )
    if head.distribution is not None or head.box_distribution is not None:
        return head
    for path, leaf in tree.leaves(action_space):
        if not isinstance(leaf, spaces.Box):
            raise SpecError(
                f"sac needs continuous actions; for others use ppo or dqn. {tree.dotted('action', path)} "
                f"is a {leaf!s:.200}."
            )
    return head.replace(distribution=default_model.sac_distribution(action_space))


def start_from(model: Any, init: Init) -> None:
    """Give `model` the saved weights that `init` names."""
    runtime = backends.runtime(model)
    try:
        native = storage.describe(init.source).plan.native
        saved = storage.load(init.source, runtime.name if native else backends.REFERENCE_BACKEND)
        weights, only = models.get_weights(saved), init.only
        if only and _takes_encoder(init) and saved.spec.preprocessors == model.spec.preprocessors:
            # An encoder's weights mean nothing without the statistics that its inputs were scaled by.
            only = (*only, *(name for name in weights if within(name, "preprocessors")))
        models.set_weights(model, weights, only)
    except TwinRLError as error:
        raise type(error)(f"init: {error}") from None


def build_beside(model: Runtime, plan: Plan, seed: int, name: str) -> Runtime:
    """A further model on `model`'s backend and device, with initial weights of its own."""
    own_seed = int(np.random.SeedSequence([seed, zlib.crc32(name.encode())]).generate_state(1)[0])
    weights = plan.initial_weights(own_seed, model.dtype)
    return backends.runtime(backends.load(model.name).from_plan(plan, weights, model.dtype, model.device))


def plan_features(main: Plan, preprocessors: Any, encoder: Any, bare: bool = False) -> tuple[Plan, int]:
    """An encoder of what the main model's encoder sees, and its width. A `bare` default has no dense layers."""
    seen = split_observation(main.spec, main.observation_space, main.actions)[1].space
    spec = {"preprocessors": preprocessors, "encoder": encoder, "head": None}
    plan = Plan(spec, seen, main.action_space)
    if bare and encoder is None and plan.spec.encoder and plan.spec.encoder.type != "cnn":
        plan = Plan({**spec, "encoder": plan.spec.encoder.replace(hidden=())}, seen, main.action_space)
    shapes = {field.name: field.shape for field in main.observations.fields}
    for field in plan.observations.fields:
        if shapes.get(field.name) != field.shape:
            raise SpecError(f"encoder: its max_length for {field.name} must be that of the model's encoder.")
    return plan, plan.network.features


def vector_space(width: int) -> Space:
    return spaces.Box(-np.inf, np.inf, (width,), np.float32)


def make_learner(networks: list[Network], workers: Workers) -> Learner:
    """A learner on the networks' backend and device, holding their initial state."""
    runtimes = [model for network in networks for model in network.models.values()]
    layers = [leaf for model in runtimes for leaf in model.plan.primitives.values()]
    if workers.size > 1:
        _refuse_batch_statistics(runtimes)
    first, on_cpu = runtimes[0], "cpu" in runtimes[0].device.lower()
    slow = (primitives.Native, primitives.Conv) if on_cpu else (primitives.Native,)
    fuse = not any(isinstance(leaf, slow) for leaf in layers)
    learner: Learner = backends.load(first.name, "learner").Learner(first.ops, first.device, workers, fuse)
    for network in networks:
        learner.write(network.initial_state())
    return learner


def _refuse_batch_statistics(runtimes: list[Runtime]) -> None:
    for model in runtimes:
        unlearned = set(model.shapes()) - set(model.trainable())
        for name, leaf in model.plan.primitives.items():
            buffers = isinstance(leaf, primitives.Native) and any(
                key.startswith(f"{name}.") for key in unlearned
            )
            if not leaf.frozen and (isinstance(leaf, primitives.BatchNorm) or buffers):
                raise SpecError(
                    f"{name}: batch norm's statistics would differ from worker to worker. "
                    "Use layer_norm, freeze that part, or train in one process."
                )
