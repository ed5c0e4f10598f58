"""Soft actor-critic."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.distributions.bounded import can_squash
from twinrl.core.distributions.deterministic import Deterministic
from twinrl.core.distributions.gaussian import Gaussian
from twinrl.core.errors import SpecError
from twinrl.core.execution.learner import Arrays
from twinrl.core.execution.workers import Workers
from twinrl.core.learning.descent import Descent
from twinrl.core.learning.network import Network
from twinrl.core.learning.packing import grouped
from twinrl.core.learning.sac import TWINS, SacUpdate, action_scale, fixed_components
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.core.specs.places import at
from twinrl.envs import Environments
from twinrl.training.algorithms import Sac
from twinrl.training.batches import draw_layer_noise
from twinrl.training.building import build_beside, plan_features, vector_space
from twinrl.training.config import RunConfig
from twinrl.training.off_policy import OffPolicyTrainer
from twinrl.training.rollouts import sample_actions


class SacTrainer(OffPolicyTrainer):
    logged = (
        "critic_loss",
        "actor_loss",
        "critic_grad_norm",
        "actor_grad_norm",
        "entropy",
        "temperature",
        "q",
    )

    def __init__(self, config: RunConfig, envs: Environments, model: Any, workers: Workers) -> None:
        assert isinstance(config.algorithm, Sac)
        self.settings = settings = config.algorithm
        _check_policy(model.plan)
        super().__init__(config, envs, model, workers)
        self._centre, self._radius = action_scale(self.plan.actions)
        free_components = int(np.sum(~fixed_components(self.plan.actions)))
        entropy = -free_components if settings.target_entropy is None else settings.target_entropy
        temperature = Descent("log_temperature", settings.optimizer)
        self.learner.write(temperature.initial_state(np.array([math.log(settings.temperature)])))
        self.learner.write({"critics.target": self.learner.read(["critics"])["critics"]})
        target = entropy if settings.learn_temperature else None
        self.update = SacUpdate(
            self.learner, self.network, self._critics, temperature, target, settings.target_update_rate
        )

    def further_networks(self) -> list[Network]:
        settings, spec, model = self.settings, self.settings.critic, self.network.models["model"]
        preprocessors = self.plan.spec.preprocessors if spec.preprocessors is None else spec.preprocessors
        layers = {"hidden": spec.hidden, "activation": spec.activation, "layer_norm": spec.layer_norm}
        with at("algorithm", "critic"):
            encoder, width = plan_features(self.plan, preprocessors, spec.encoder, bare=True)
            head_spec = {"encoder": {"type": "mlp", "hidden": ()}, "head": {"type": "q", **layers}}
            head = Plan(head_spec, vector_space(width + self.plan.actions.width), spaces.Discrete(1))
        plans = {
            f"{twin}.{part}": plan for twin in TWINS for part, plan in (("encoder", encoder), ("head", head))
        }
        built = {name: build_beside(model, plan, self.config.seed, name) for name, plan in plans.items()}
        self._critics = Network("critics", built, settings.optimizer, settings.max_grad_norm)
        return [self._critics]

    def act(self) -> tuple[list[Array], Arrays]:
        rng, count, fields = self.acting_rng, self.settings.num_envs, self.plan.actions.fields
        if self.steps < self.settings.learning_starts:
            flat = self._centre + self._radius * rng.uniform(-1, 1, (count, len(self._radius)))
            actions = np.split(flat, np.cumsum([field.size for field in fields])[:-1], axis=1)
        else:
            noise = self.plan.draw_action_noise(rng, (count,))
            outputs = self.actor(sample_actions, {**self.collector.inputs(), "action_noise": noise})
            actions = [outputs[name] for name in self._action_names]
        return [
            field.member(x.reshape(count, *field.shape)) for field, x in zip(fields, actions, strict=True)
        ], {}

    def draw(self, count: int, beta: float) -> tuple[dict[str, Array], Array, Array]:
        rng, shape = self.learning_rng, (count, self.settings.batch_size)
        drawn = self.replay.sample(rng, shape, beta)
        batches = grouped("inputs", drawn.observation) | grouped("next", drawn.next_observation)
        actions = [drawn.step[name].reshape(*shape, -1) for name in self._action_names]
        batches["action"] = np.concatenate(actions, -1, dtype=self.learner.ops.dtype)
        batches["reward"], batches["discount"] = drawn.reward, drawn.discount
        batches["noise"], batches["next_noise"] = self.plan.draw_action_noise(rng, (2, *shape))
        for name in (f"{twin}.encoder" for twin in TWINS):
            batches |= grouped(
                name, draw_layer_noise(self._critics.models[name].plan, rng, *shape, self.workers)
            )
        return batches, drawn.weight, drawn.places


def _check_policy(plan: Plan) -> None:
    if plan.has_memory:
        raise SpecError(
            "model.memory: sac's critics have none, so it cannot train one. Use ppo, or frame_stack."
        )
    continuous = all(not (field.discrete or field.binary) for field in plan.actions.fields)
    if not (continuous and plan.acting_head().factors.reparameterized):
        raise SpecError(
            "model.head.distribution: sac needs continuous actions whose samples have gradients, "
            "as squashed_gaussian gives."
        )
    for factor in plan.acting_head().factors.factors:
        space: Any = factor.layout.space
        needs_squashing = factor.cls is Gaussian and space.is_bounded() and can_squash(space)
        if factor.cls is Deterministic or needs_squashing:
            raise SpecError(
                "model.head.distribution: sac rewards entropy, which a deterministic policy lacks and which a "
                "gaussian gains without end beyond the action's bounds. Use squashed_gaussian."
            )
