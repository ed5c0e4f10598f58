"""All that a run learns, whether from environments or from a log."""

import functools
import math
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from twinrl import backends
from twinrl.core.errors import FormatError, SpecError, StepError
from twinrl.core.execution.engine import Arrays, Tensors
from twinrl.core.execution.network import POLICY, SOLE_MODEL, Network, Scalar, Trainable
from twinrl.core.execution.runtime import BuiltModel, Runtime
from twinrl.core.execution.updater import AlgorithmUpdate, Updater
from twinrl.core.execution.workers import Workers
from twinrl.core.graph import primitives
from twinrl.core.heads.value_scale import VALUE_SCALE
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Ops
from twinrl.core.specs.places import at
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.training.algorithm import Algorithm
from twinrl.training.compilation import settled_compilation
from twinrl.training.config.reading import TrainingConfig
from twinrl.training.experience.actor import Actor
from twinrl.training.experience.statistics import Statistics
from twinrl.training.networks import PlannedNetwork, optimization_of, plan_networks

MISMATCH = "the checkpoint does not fit the run's config: one of the two has been changed."


class TrainState:
    """The networks' weights, optimisers, targets and statistics, in an engine on the model's backend.

    Args:
        algorithm: It says which networks there are beside the model, and how they learn.
        model: The model that acts, with its first weights.
        config: The run's. Each further network's first weights follow from its seed and the network's name.
        workers: The processes that train together. Each holds the same state.
        added: The networks that the run's additions train, by name.

    Attributes:
        networks: All that an update sees, by name.
        policy: Among those, the network that acts.
        companions: Among those, the algorithm's further networks and scalars.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        model: BuiltModel,
        config: TrainingConfig,
        workers: Workers,
        added: Mapping[str, PlannedNetwork] | None = None,
    ) -> None:
        self._model = model
        self._runtime = backends.runtime(model)
        self._seed = config.seed
        self.plan = self._runtime.plan

        has_target = POLICY in algorithm.targets
        self.policy = Network(POLICY, {SOLE_MODEL: self._runtime}, optimization_of(algorithm), has_target)
        self.companions = [
            self._build(name, planned, name in algorithm.targets)
            for name, planned in plan_networks(algorithm, self.plan).items()
        ]
        of_additions = [self._build(name, planned) for name, planned in (added or {}).items()]
        self.networks = {each.name: each for each in (self.policy, *self.companions, *of_additions)}

        with_models = [network for network in self.networks.values() if isinstance(network, Network)]
        runtimes = [model for each in with_models for model in each.models.values()]
        for network in with_models if workers.size > 1 else ():
            for runtime in network.models.values() if network.optimization else ():
                _refuse_batch_statistics(runtime)
        self.plans = [runtime.plan for runtime in runtimes]
        """Those of all the networks' models."""
        main = self._runtime
        compilation = settled_compilation(runtimes, config, algorithm.batch_size, workers)
        self.engine = backends.load(main.name).make_engine(main.ops, main.device, workers, compilation)
        for trainable in self.networks.values():
            self.engine.write(trainable.initial_vectors())
        self.statistics = {
            each.name: Statistics(each, self.engine) for each in with_models if each.observing_parts
        }
        """Those of the networks whose preprocessors keep any."""
        self._actors: list[Actor] = []
        self._updaters: list[Updater] = []
        self._optimizer_steps = dict.fromkeys(self.networks, 0)
        self._value_scale = 1.0
        self._teachers = [each for each in with_models if each.optimization is None]

    @property
    def value_scale(self) -> float:
        """The reward that counts as 1 for these networks. A teacher's values follow it."""
        return self._value_scale

    @value_scale.setter
    def value_scale(self, scale: float) -> None:
        self._value_scale = scale
        for teacher in self._teachers:
            if (own := teacher.models[SOLE_MODEL].get_weights().get(VALUE_SCALE)) is not None:
                vectors = self.engine.read(teacher.weight_names)
                teacher.weights(NUMPY_OPS, vectors)[SOLE_MODEL][VALUE_SCALE][...] = own / scale
                self.engine.write(vectors)

    def _build(self, name: str, planned: PlannedNetwork, has_target: bool = False) -> Trainable:
        """Build a further network on the policy's backend and device. Each model has first weights of its own."""
        if not planned.plans:
            return Scalar(name, planned.start, planned.optimization, has_target)
        main = self._runtime
        if planned.teacher:
            with at("algorithm", name):
                return Network(name, {SOLE_MODEL: planned.teacher.build(main)}, None, has_target)
        models = {}
        for part, plan in planned.plans.items():
            entropy = [self._seed, zlib.crc32(f"{planned.seed_prefix}{part}".encode())]
            seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
            model = backends.load(main.name).new_model(plan, seed, main.dtype, main.device)
            models[part] = backends.runtime(model)
        return Network(name, models, planned.optimization, has_target)

    def actor(self, name: str, rows: int, act_on: str) -> Actor:
        """Return an `Actor` for the named network. It follows `observe` and `restore`, but not the updates."""
        network = self.networks[name]
        assert isinstance(network, Network)
        self._actors.append(Actor(network, self.engine, rows, act_on))
        return self._actors[-1]

    def _refresh_actors(self, vectors: Arrays) -> None:
        for actor in self._actors:
            actor.refresh(vectors)

    def updater(self, update: AlgorithmUpdate, fetch: tuple[str, ...] = ()) -> Updater:
        """Return an `Updater` that trains these networks. Its counts are saved with the state."""
        self._updaters.append(
            Updater(update, self.networks, self._optimizer_steps, self.engine, self.plan, fetch)
        )
        return self._updaters[-1]

    @property
    def updates(self) -> int:
        return max((updater.updates for updater in self._updaters), default=0)

    def observe(self, obs: Arrays, frozen: Collection[str]) -> None:
        """Update the preprocessors' statistics with rows of observations, except in the `frozen` networks."""
        for name, statistics in self.statistics.items():
            if name not in frozen:
                self._refresh_actors(statistics.update(obs))

    def preview(self, obs: Arrays, frozen: Collection[str]) -> None:
        """As `observe`, but only until that is next called."""
        for name, statistics in self.statistics.items():
            if name not in frozen:
                self._refresh_actors(statistics.preview(obs))

    def follow_batch(self, obs: Arrays, rng: np.random.Generator) -> None:
        """Let the policy's layers that keep statistics of their own, such as batch norm, see one minibatch."""

        def layer_noise(plan: Plan, inputs: Tensors) -> Tensors:
            rows = math.prod(obs[plan.observations.fields[0].name].shape[: 2 if plan.has_memory else 1])
            return {
                f"noise.{name}": self.engine.ops.asarray(x) for name, x in plan.draw_noise(rng, rows).items()
            }

        def in_training_mode(ops: Ops, vectors: Tensors, inputs: Tensors) -> Tensors:
            model = self.policy.bind(ops, vectors, noise=layer_noise)
            model(inputs)
            return self.policy.changed_statistics(ops, vectors, model)

        if self._policy_follows_batches:
            self._write(self.engine.run_eagerly(in_training_mode, obs))

    @functools.cached_property
    def _policy_follows_batches(self) -> bool:
        return bool(_keeping_batch_statistics(self._runtime))

    def _write(self, vectors: Arrays) -> None:
        self.engine.write(vectors)
        self._refresh_actors(vectors)

    def take_value_scale(self) -> None:
        """Move the model's scale into `value_scale`, so that it gives values in the run's units."""
        if not self.plan.spec.scale_values:
            return
        vectors = self.engine.read(self.policy.weight_names)
        scale = self.policy.weights(NUMPY_OPS, vectors)[SOLE_MODEL][VALUE_SCALE]
        self.value_scale = float(scale)
        scale[...] = 1.0
        self._write(vectors)

    def trained_networks(self) -> list[str]:
        """Return the names of those that have taken a step."""
        return [name for name, steps in self._optimizer_steps.items() if steps]

    def multiply_values(self, names: Collection[str], factor: float) -> list[str]:
        """Multiply the values of the named networks and their targets. Return the names of those that allow it."""
        changed = []
        for network in (self.networks[name] for name in names):
            if isinstance(network, Network) and (is_last := network.last_layers_of_values()).any():
                vectors = self.engine.read([name for name in (network.name, network.target_name) if name])
                self._write({name: np.where(is_last, x * factor, x) for name, x in vectors.items()})
                changed.append(network.name)
        return changed

    def copy_to_targets(self) -> None:
        for name, network in self.networks.items():
            if network.target_name:
                self.engine.write({network.target_name: self.engine.read([name])[name]})

    def model(self) -> BuiltModel:
        """Return the model that acts, on the run's backend, with the present weights."""
        self._runtime.set_weights(self._policy_weights())
        return self._model

    def numpy_model(self) -> BuiltModel:
        """Return a copy of that model on the NumPy backend."""
        numpy = backends.load(backends.REFERENCE_BACKEND)
        model = numpy.from_plan(self.plan, self._policy_weights(), self._runtime.dtype)
        backends.runtime(model).metadata.update(self._runtime.metadata)
        return model

    def _policy_weights(self) -> Arrays:
        weights = self.policy.weights(NUMPY_OPS, self.engine.read(self.policy.weight_names))[SOLE_MODEL]
        if self.plan.spec.scale_values:
            weights[VALUE_SCALE] *= self.value_scale
        return weights

    def snapshot(self, step: int) -> dict[str, Any]:
        """Return arrays and JSON values for a checkpoint. A state that has diverged is refused."""
        vectors = self.engine.read()
        for name, vector in vectors.items():
            if not np.isfinite(vector).all():
                raise StepError(f"step {step:,}: {name} holds a NaN or an infinity: training has diverged.")
        return {
            "vectors": vectors,
            "updates": self.updates,
            "optimizer_steps": dict(self._optimizer_steps),
            "statistics": {name: each.state() for name, each in self.statistics.items()},
        }

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Take up a `snapshot`."""
        if _shapes(snapshot["vectors"]) != _shapes(self.engine.read()):
            raise FormatError(MISMATCH)
        self._write(snapshot["vectors"])
        self._optimizer_steps.update(snapshot["optimizer_steps"])
        for updater in self._updaters:
            updater.updates = snapshot["updates"]
        for name, statistics in self.statistics.items():
            statistics.restore(snapshot["statistics"][name])


def _shapes(vectors: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: vector.shape for name, vector in vectors.items()}


def _refuse_batch_statistics(model: Runtime) -> None:
    for name in _keeping_batch_statistics(model):
        raise SpecError(
            f"{name}: batch norm's statistics would differ from worker to worker. "
            "Use layer_norm, freeze that part, or train in one process."
        )


def _keeping_batch_statistics(model: Runtime) -> list[str]:
    """Return the names of the layers that a call in training mode may change."""
    unlearned = set(model.shapes()) - set(model.trainable())
    names = []
    for name, primitive in model.plan.primitives.items():
        has_buffers = isinstance(primitive, primitives.Native) and any(
            k.startswith(f"{name}.") for k in unlearned
        )
        if not primitive.frozen and (isinstance(primitive, primitives.BatchNorm) or has_buffers):
            names.append(name)
    return names
