"""Let preprocessors, such as the observation normaliser, see what a run observes."""

from collections.abc import Mapping

from twinrl.core.execution.engine import Arrays, Engine
from twinrl.core.execution.network import Network
from twinrl.core.graph.call import BoundLayers
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.core.specs.places import within
from twinrl.models import unrounded
from twinrl.numpy_backend.ops import NUMPY_OPS

_VALUES_AT_ONCE = 1 << 22


class Statistics:
    """Those of one network's preprocessors. They are worked out on the host, in float64.

    The network holds them in its own number type. Each update goes on from the float64 values of the last,
    because rounding errors would otherwise add up.
    """

    def __init__(self, network: Network, engine: Engine) -> None:
        self.network = network
        self._engine = engine
        self._exact: dict[str, dict[str, Array]] = {}

    def update(self, obs: Arrays) -> dict[str, Array]:
        """Learn from rows of observations. Returns the vector that changed, which the engine now holds."""
        network = self.network
        vectors = self._engine.read(network.weight_names)
        weights = network.weights(NUMPY_OPS, vectors)
        for part in network.observing_parts:
            own = {name: x for name, x in weights[part].items() if within(name, "preprocessors")}
            before = unrounded(own, self._exact.get(part, {}))
            self._exact[part] = _observe(network.models[part].plan, before, obs)
            for name, value in self._exact[part].items():
                own[name][...] = value
        changed = {network.fixed_name: vectors[network.fixed_name]}
        self._engine.write(changed)
        return changed

    def state(self) -> dict[str, dict[str, Array]]:
        """Return the float64 values, by part and by name, for a checkpoint."""
        return dict(self._exact)

    def restore(self, state: Mapping[str, dict[str, Array]]) -> None:
        self._exact = dict(state)


def _observe(plan: Plan, before: Arrays, obs: Arrays) -> dict[str, Array]:
    """Return the statistics after `obs`, which is taken in pieces since images grow eightfold in float64."""
    fields = {field.name: obs[field.name] for field in plan.observations.fields}
    if plan.has_memory:  # Each row is a sequence of one step.
        fields = {name: x[:, None] for name, x in fields.items()}
    count = len(next(iter(fields.values())))
    values = sum(x.size for x in fields.values())
    rows_at_once = max(1, count * _VALUES_AT_ONCE // values)
    changed: dict[str, Array] = {}
    for start in range(0, count, rows_at_once):
        layers = BoundLayers(NUMPY_OPS, {**before, **changed})
        plan.observe(NUMPY_OPS, layers, {name: x[start : start + rows_at_once] for name, x in fields.items()})
        changed |= layers.assigned
    return changed
