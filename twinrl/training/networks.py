"""Plans for the networks that only serve a run's learning, such as critics."""

import dataclasses
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from twinrl.core.errors import SpecError, suggest
from twinrl.core.execution.learner import POLICY
from twinrl.core.execution.network import SOLE_MODEL, Optimization
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.encoder import EncoderSpec
from twinrl.core.graph.head import Head
from twinrl.core.graph.preprocessor import PreprocessorSpec
from twinrl.core.learning.schedules import Scheduled
from twinrl.core.model.plan import Plan
from twinrl.core.model.spec import ModelSpec
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import Options, Sizes
from twinrl.core.specs.places import at
from twinrl.training.algorithm import Algorithm, CuriosityConfig

CURIOSITY = "curiosity"
"""The name of curiosity's network, which no algorithm may take."""


class Critic(Options):
    """The `critic` of an algorithm: `encoder` reads the observation, and `hidden` its features and any action."""

    preprocessors: tuple[PreprocessorSpec, ...] | None = None
    """Left out: those of the model."""
    encoder: EncoderSpec | None = None
    hidden: Sizes = (256, 256)
    activation: Activation = "relu"
    layer_norm: bool = False

    def spec(self, head_type: str | type[Head], **head_options: Any) -> dict[str, Any]:
        """Return the spec of a network with these layers, and a head of the given type."""
        layers = {"hidden": self.hidden, "activation": self.activation, "layer_norm": self.layer_norm}
        spec = {"encoder": self.encoder, "head": {"type": head_type, **layers, **head_options}}
        return spec if self.preprocessors is None else spec | {"preprocessors": self.preprocessors}


class PlannedNetwork(NamedTuple):
    """A network beside the model."""

    optimization: Optimization
    plans: Mapping[str, Plan]
    """Of the models that learn together, by their part. A scalar has none."""
    seed_prefix: str = ""
    """Each model's first weights follow from this, its part and the run's seed."""
    start: float = 0.0
    """A scalar's first value."""


class _OwnRate(Options):
    learning_rate: Scheduled


def optimization_of(settings: Algorithm | CuriosityConfig) -> Optimization:
    return Optimization(settings.optimizer.build(), settings.learning_rate, settings.max_grad_norm)


def plan_networks(algorithm: Algorithm, model: Plan) -> dict[str, PlannedNetwork]:
    """Return the algorithm's further networks, by name. A mistake in them is refused with its place."""
    declared = algorithm.networks(model)
    if not isinstance(declared, Mapping):
        raise SpecError(
            f"{algorithm.type}: `networks` must return a dict of specs by name, got {declared!r:.80}."
        )
    planned = {}
    for name, entry in declared.items():
        with at("algorithm", name):
            planned[name] = _read_entry(optimization_of(algorithm), model, name, entry)
    for name in algorithm.targets:
        if name not in (POLICY, *planned):
            hint = suggest(name, [POLICY, *planned])
            raise SpecError(f"{algorithm.type}: `targets` names {name!r}, which is not a network. {hint}")
    return planned


def _read_entry(optimization: Optimization, model: Plan, name: str, entry: Any) -> PlannedNetwork:
    if not (isinstance(name, str) and name.isidentifier()) or name in (POLICY, CURIOSITY):
        raise SpecError(f"a network's name must be one word, other than {POLICY} and {CURIOSITY}.")
    if isinstance(entry, Real):  # Clipping the gradient of one number would only change its learning rate.
        return PlannedNetwork(dataclasses.replace(optimization, max_grad_norm=None), {}, start=float(entry))
    if model.has_memory:
        raise SpecError("this network has no memory, so the model cannot have one either. Use frame_stack.")
    if isinstance(entry, Mapping) and entry and all(isinstance(part, Plan) for part in entry.values()):
        return PlannedNetwork(optimization, entry)
    if not isinstance(entry, Mapping | ModelSpec):
        raise SpecError(f"expected a spec, or a number for a scalar that learns; got {entry!r:.80}.")
    if isinstance(entry, Mapping) and "learning_rate" in entry:
        entry = dict(entry)
        learning_rate = _OwnRate(learning_rate=entry.pop("learning_rate")).learning_rate
        optimization = dataclasses.replace(optimization, learning_rate=learning_rate)
    return PlannedNetwork(optimization, {SOLE_MODEL: plan_network(model, entry)}, seed_prefix=f"{name}.")


def plan_network(main: Plan, spec: ModelSpec | Mapping[str, Any], space: Space | None = None) -> Plan:
    """Return the plan of a network that is trained beside the model that acts.

    If the spec leaves them out, it gets the model's preprocessors and the default encoder. Before a head with
    `hidden` layers, that encoder has no dense layers of its own.

    Args:
        main: The plan of the model that acts.
        spec: The network's.
        space: What it reads of the observation. Left out: what the model's encoder reads, and the privileged parts.
    """
    given = ModelSpec.read(spec)
    if given.memory is not None:
        raise SpecError("memory: only the model that acts can have one.")
    if "preprocessors" not in given.model_fields_set:
        given = given.replace(preprocessors=main.spec.preprocessors)
    space = main.critic_view.space if space is None else space

    plan = Plan(given, space, main.action_space)
    has_hidden = given.head is not None and all(getattr(head, "hidden", ()) for head in given.head.branches())
    if has_hidden and given.encoder is None and plan.spec.encoder and plan.spec.encoder.type != "cnn":
        plan = Plan(given.replace(encoder=plan.spec.encoder.replace(hidden=())), space, main.action_space)

    shapes = {field.name: field.shape for field in main.observations.fields}
    for field in plan.observations.fields:
        if shapes.get(field.name) != field.shape:
            raise SpecError(f"encoder: its max_length for {field.name} must be that of the model's encoder.")
    return plan
