"""Q-learning from a log, in the pieces that a run's loop drives."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from twinrl import backends
from twinrl.core.errors import FormatError, RunError
from twinrl.core.execution.workers import Workers
from twinrl.core.learning.network import Network
from twinrl.core.learning.q_learning import QUpdate
from twinrl.core.ops import Array
from twinrl.logs.log import Log
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.offline.batches import Batches
from twinrl.offline.config import OfflineConfig
from twinrl.offline.evaluation.estimation import estimate
from twinrl.offline.evaluation.support import missing_estimators
from twinrl.offline.evaluation.targets import ModelTarget
from twinrl.records.log_schema import LogSchema
from twinrl.training.building import make_learner
from twinrl.training.loop import Trainer
from twinrl.training.statistics import Statistics
from twinrl.training.tally import Tally

_UPDATES_AT_ONCE = 50
_VALUES_AT_ONCE = 1 << 23
_STATISTICS_ROWS = 20_000
_PENALTY = 2.0
_BANDIT_PENALTY = 0.1


class OfflineTrainer(Trainer):
    """Learns from `log`, and estimates the policy's value on `held_out`. A step is one minibatch."""

    label, unit = "offline", "updates"

    def __init__(
        self,
        config: OfflineConfig,
        log: Log,
        held_out: Log | None,
        schema: LogSchema,
        model: Any,
        workers: Workers,
    ) -> None:
        self._config, self._log, self._held_out = config, log, held_out
        self._model, self._workers = model, workers
        self._runtime = backends.runtime(model)
        self.batches = Batches(log, schema, self._runtime.plan, config, workers)
        self._network = Network("model", {"model": self._runtime}, config.optimizer, config.max_grad_norm)
        self._learner = make_learner([self._network], workers)
        self._learner.write({"model.target": self._learner.read(["model"])["model"]})
        self._update = QUpdate(self._learner, self._network, config.double, config.loss, self._penalty())
        self._tally = Tally()
        self._observe_states()
        self._row_values = sum(math.prod(field.shape) for field in self._runtime.plan.observations.fields)
        values = config.batch_size * self._row_values
        intervals = (config.log_every, config.checkpoint_every, config.evaluate_every or _UPDATES_AT_ONCE)
        self._at_once = min(_UPDATES_AT_ONCE, max(1, _VALUES_AT_ONCE // values), *intervals)
        self._target = None if held_out is None else ModelTarget(held_out, model, config.temperature)
        if held_out is not None:
            self.score = "estimate_fqe" if "wdr" in missing_estimators(held_out) else "estimate_wdr"
        self.shown = ("loss", "estimate_logged", self.score or "")

    def _penalty(self) -> float:
        """With nothing to bootstrap, errors do not compound, and a heavy penalty only imitates the log."""
        if self._config.conservative_weight is not None:
            return self._config.conservative_weight
        if not self._log.decisions.terminal.all():
            return _PENALTY
        return _BANDIT_PENALTY * float(self._log.decisions.reward.std()) * self._config.reward_scale

    def _observe_states(self) -> None:
        """Give the spec's own preprocessors their statistics, once."""
        if (statistics := Statistics(self._network, self._learner)).parts:
            states = self._log.decisions.state
            seen = self.batches.observations(states[None, :: len(states) // _STATISTICS_ROWS + 1], True)
            statistics.update({name: rows[0] for name, rows in seen.items()})

    def advance(self) -> None:
        config, first = self._config, self.steps
        count = min(self._at_once - first % self._at_once, config.steps - first)
        batches = self.batches.draw(first, count)
        rate = config.learning_rate.at(first - first % self._at_once, config.steps)
        batches["coefficients"] = config.optimizer.coefficients(rate, first, count)
        results = self._learner.run(self._update, batches)
        self.steps += count
        names = [name for name in ("loss", "q", "penalty", "grad_norm") if name in results]
        with np.errstate(invalid="ignore"):  # The tally reports a run that has diverged.
            means = self._workers.sum(np.array([results[name].mean(dtype=np.float64) for name in names]))
        self._tally.add(dict(zip(names, (means / self._workers.size).tolist(), strict=True)), self.steps)

    def report(self) -> dict[str, float]:
        return self._tally.report()

    def evaluate(self) -> dict[str, float]:
        assert self._held_out is not None and self._target is not None
        found = estimate(self._held_out, self._target(self.model()), self._config.gamma, resamples=100)
        metrics = {f"estimate_{name}": each.value for name, each in found.items()}
        size = found.effective_sample_size
        return metrics if size is None else metrics | {"effective_sample_size": size}

    def reward_error(self, log: Log) -> float:
        """The mean squared error of the logged actions' values as a guess of their rewards, on a sample of `log`."""
        rows = np.arange(len(log.decisions.reward))
        rows = rows[:: len(rows) * self._row_values // _VALUES_AT_ONCE + 1]
        runtime = backends.runtime(self.model())
        blocks = np.array_split(
            log.decisions.state[rows], len(rows) * len(log.actions) // _VALUES_AT_ONCE + 1
        )

        def logged_values(states: Array) -> Array:
            # The parts of one log share their states.
            inputs = {name: x[0] for name, x in self.batches.inputs(states[None], True).items()}
            q_values = runtime.predict(inputs)["q_values"]
            return np.asarray(q_values[np.arange(len(states)), log.choices.taken[states]])

        values = np.concatenate([logged_values(states) for states in blocks])
        return float(np.mean((values / self._config.reward_scale - log.decisions.reward[rows]) ** 2))

    def model(self) -> Any:
        weights = self._network.weights(NUMPY_OPS, self._learner.read(self._network.vectors))
        self._runtime.set_weights(weights["model"])
        return self._model

    def state(self) -> dict[str, Any]:
        vectors = self._learner.read()
        if not all(np.isfinite(vector).all() for vector in vectors.values()):
            raise RunError(
                f"step {self.steps:,}: the weights hold a NaN or an infinity: training has diverged."
            )
        return {"vectors": vectors, "tally": self._tally.state()}

    def restore(self, state: Mapping[str, Any], note: Callable[[str], None]) -> None:
        own = self._learner.read()
        if {name: x.shape for name, x in state["vectors"].items()} != {
            name: x.shape for name, x in own.items()
        }:
            raise FormatError(
                "the checkpoint does not fit the run's config: one of the two has been changed."
            )
        self._learner.write(state["vectors"])
        self._tally.restore(state["tally"])
