"""See what a model is made of."""

from twinrl import backends
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.model.summary import Summary


def summary(model: BuiltModel) -> Summary:
    """Return a model's layers, activations, shapes and parameter counts, the same on every backend.

    Printed, the result is a table. In a notebook it is a diagram of the inputs, the towers and the outputs.

    Args:
        model: A built model.
    """
    return Summary(backends.runtime(model).plan)
