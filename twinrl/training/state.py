"""All that a run learns, whether from environments or from a log."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from twinrl import backends
from twinrl.core.errors import FormatError, SpecError, StepError
from twinrl.core.execution.compiling import warn_of_plain_updates
from twinrl.core.execution.engine import Arrays, Compilation, Engine
from twinrl.core.execution.learner import POLICY, Learner
from twinrl.core.execution.network import SOLE_MODEL, Network, Optimization, Scalar, Trainable
from twinrl.core.execution.runtime import BuiltModel, Runtime
from twinrl.core.execution.updater import Updater
from twinrl.core.execution.workers import Workers
from twinrl.core.graph import primitives
from twinrl.core.learning.batches import Batch
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.training import curiosity
from twinrl.training.algorithm import Algorithm, CuriosityConfig
from twinrl.training.config_files import TrainingConfig
from twinrl.training.networks import plan_networks
from twinrl.training.statistics import Statistics
from twinrl.training.warm_start import hold_policy, is_warm_start

MISMATCH = "the checkpoint does not fit the run's config: one of the two has been changed."


class TrainState:
    """The networks' weights, optimisers, targets and statistics, in an engine on the model's backend.

    Args:
        algorithm: It says which networks there are beside the model, and how they learn.
        model: The model that acts, with its first weights.
        config: The run's. Each further network's first weights follow from its seed and the network's name.
        workers: The processes that train together. Each holds the same state.
    """

    def __init__(
        self, algorithm: Algorithm, model: BuiltModel, config: TrainingConfig, workers: Workers
    ) -> None:
        self._model = model
        self._runtime = backends.runtime(model)
        self._seed = config.seed
        self.plan = self._runtime.plan

        optimization = _optimization(algorithm)
        self.policy = Network(POLICY, {SOLE_MODEL: self._runtime}, optimization, POLICY in algorithm.targets)
        self.networks: dict[str, Trainable] = {POLICY: self.policy}
        for name, planned in plan_networks(algorithm, self.plan).items():
            own = dataclasses.replace(optimization, learning_rate=planned.learning_rate)
            has_target = name in algorithm.targets
            if planned.plans:
                seed_prefix = f"{name}." if SOLE_MODEL in planned.plans else ""
                self.networks[name] = Network(name, self._build(planned.plans, seed_prefix), own, has_target)
            else:  # Clipping the gradient of one number would only change its learning rate.
                unclipped = dataclasses.replace(own, max_grad_norm=None)
                self.networks[name] = Scalar(name, planned.start, unclipped, has_target)
        init = config.init
        self.is_warm_start = is_warm_start(init)
        if init is not None and self.is_warm_start:
            updates = algorithm.critic_updates() if init.critic_updates is None else init.critic_updates
            hold_policy(
                self.policy, [each for each in self.networks.values() if each is not self.policy], updates
            )
        if algorithm.curiosity:
            models = self._build(curiosity.plans(algorithm.curiosity, self.plan), f"{curiosity.NETWORK}.")
            self.networks[curiosity.NETWORK] = Network(
                curiosity.NETWORK, models, _optimization(algorithm.curiosity)
            )

        with_models = [network for network in self.networks.values() if isinstance(network, Network)]
        runtimes = [model for each in with_models for model in each.models.values()]
        self.engine = make_engine(runtimes, workers, config.compile)
        for network in self.networks.values():
            self.engine.write(network.initial_vectors())
        self.statistics = {
            each.name: Statistics(each, self.engine) for each in with_models if each.observing_parts
        }
        """Those of the networks whose preprocessors keep any."""
        self._updaters: list[Updater] = []
        self._optimizer_steps = dict.fromkeys(self.networks, 0)

    def _build(self, plans: Mapping[str, Plan], prefix: str = "") -> dict[str, Runtime]:
        """Build further models on the policy's backend and device, each with first weights of its own."""
        main = self._runtime
        built = {}
        for name, plan in plans.items():
            entropy = [self._seed, zlib.crc32(f"{prefix}{name}".encode())]
            seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
            model = backends.load(main.name).new_model(plan, seed, main.dtype, main.device)
            built[name] = backends.runtime(model)
        return built

    def updater(self, update: Callable[[Learner, Batch], None], fetch: tuple[str, ...] = ()) -> Updater:
        """Return an `Updater` that trains these networks. Its counts are saved with the state."""
        self._updaters.append(
            Updater(update, self.networks, self._optimizer_steps, self.engine, self.plan, fetch)
        )
        return self._updaters[-1]

    @property
    def updates(self) -> int:
        return self._updaters[0].updates

    def observe(self, obs: Arrays) -> dict[str, Array]:
        """Update the preprocessors' statistics with rows of observations. Return the vectors that changed."""
        changed: dict[str, Array] = {}
        for statistics in self.statistics.values():
            hold = statistics.network.hold
            if hold is None or not hold.applies_to(
                self.updates
            ):  # New statistics would move a held policy too.
                changed |= statistics.update(obs)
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
        return self.policy.weights(NUMPY_OPS, self.engine.read(self.policy.weight_names))[SOLE_MODEL]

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
        self.engine.write(snapshot["vectors"])
        self._optimizer_steps.update(snapshot["optimizer_steps"])
        for updater in self._updaters:
            updater.updates = snapshot["updates"]
        for name, statistics in self.statistics.items():
            statistics.restore(snapshot["statistics"][name])


def _optimization(settings: Algorithm | CuriosityConfig) -> Optimization:
    return Optimization(settings.optimizer.build(), settings.learning_rate, settings.max_grad_norm)


def _shapes(vectors: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: vector.shape for name, vector in vectors.items()}


def make_engine(models: list[Runtime], workers: Workers, wants_native_code: bool) -> Engine:
    """Return an empty engine on the models' backend and device. `wants_native_code` is the config's `compile`."""
    if workers.size > 1:
        for model in models:
            _refuse_batch_statistics(model)
    first = models[0]
    on_cpu = "cpu" in first.device.lower()
    unfusable = (primitives.Native, primitives.Conv) if on_cpu else (primitives.Native,)
    fuse = not any(isinstance(each, unfusable) for model in models for each in model.plan.primitives.values())
    compilation = Compilation(fuse, wants_native_code and _can_be_native_code(models, workers))
    return backends.load(first.name).make_engine(first.ops, first.device, workers, compilation)


def _can_be_native_code(models: list[Runtime], workers: Workers) -> bool:
    """Return whether the updates can be traced as a whole, and warn if not."""
    pieces = [name for model in models for name in model.plan.native]
    if pieces:
        warn_of_plain_updates(f"{pieces[0]} is a native piece, whose Python would run only once")
    elif workers.size > 1:
        warn_of_plain_updates("several workers exchange gradients in the middle of it")
    return not pieces and workers.size == 1


def _refuse_batch_statistics(model: Runtime) -> None:
    unlearned = set(model.shapes()) - set(model.trainable())
    for name, primitive in model.plan.primitives.items():
        has_buffers = isinstance(primitive, primitives.Native) and any(
            k.startswith(f"{name}.") for k in unlearned
        )
        if not primitive.frozen and (isinstance(primitive, primitives.BatchNorm) or has_buffers):
            raise SpecError(
                f"{name}: batch norm's statistics would differ from worker to worker. "
                "Use layer_norm, freeze that part, or train in one process."
            )
