"""Let preprocessors, such as the observation normaliser, see what a run observes."""

from collections.abc import Mapping

from twinrl.core.execution.learner import Arrays, Learner
from twinrl.core.graph.call import BoundLayers, Call
from twinrl.core.learning.network import Network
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

    def __init__(self, network: Network, learner: Learner) -> None:
        self._network, self._learner = network, learner
        self.parts = [part for part, model in network.models.items() if _keeps_statistics(model.plan)]
        self._exact: dict[str, dict[str, Array]] = {}

    def update(self, seen: Arrays) -> dict[str, Array]:
        """Learn from rows of observations. Returns the vector that changed, which the learner now holds."""
        network = self._network
        vectors = self._learner.read(network.vectors)
        weights = network.weights(NUMPY_OPS, vectors)
        for part in self.parts:
            own = {name: x for name, x in weights[part].items() if within(name, "preprocessors")}
            before = unrounded(own, self._exact.get(part, {}))
            self._exact[part] = _observe(network.models[part].plan, before, seen)
            for name, value in self._exact[part].items():
                own[name][...] = value
        changed = {network.fixed_name: vectors[network.fixed_name]}
        self._learner.write(changed)
        return changed

    def state(self) -> dict[str, dict[str, Array]]:
        """Return the float64 values, by part and by name, for a checkpoint."""
        return dict(self._exact)

    def restore(self, state: Mapping[str, dict[str, Array]]) -> None:
        self._exact = dict(state)


def _keeps_statistics(plan: Plan) -> bool:
    steps = (
        primitive
        for name, primitive in plan.primitives.items()
        if within(name, "preprocessors") and not primitive.frozen
    )
    return any(parameter.statistic for primitive in steps for parameter in primitive.parameters.values())


def _observe(plan: Plan, before: Arrays, seen: Arrays) -> dict[str, Array]:
    """The statistics after `seen`, which is taken in pieces since images grow eightfold in float64."""
    fields = {field.name: seen[field.name] for field in plan.observations.fields}
    count, values = len(next(iter(fields.values()))), sum(x.size for x in fields.values())
    size = max(1, count * _VALUES_AT_ONCE // values)
    changed: dict[str, Array] = {}
    for start in range(0, count, size):
        rows = {name: x[start : start + size] for name, x in fields.items()}
        layers = BoundLayers(NUMPY_OPS, {**before, **changed})
        call = Call(
            NUMPY_OPS, layers, inputs={k: x[:, None] for k, x in rows.items()} if plan.has_memory else rows
        )
        plan.network.observe(call)
        changed |= layers.assigned
    return changed
