"""What a model is made of: as a table, as JSON values and as a diagram."""

from typing import Any

from twinrl.core.graph.declarations import SummaryRow
from twinrl.core.model.diagram import draw_model
from twinrl.core.model.plan import Plan
from twinrl.core.spaces.tree import Space
from twinrl.core.text import printable, table

_HEADER = ("layer", "type", "activation", "output shape", "parameters")
_MAX_SPACE_LENGTH = 300


class Summary:
    """A model's layers, activations, shapes and parameter counts. Printed it is a table; in a notebook, a diagram."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def to_dict(self) -> dict[str, Any]:
        """Return `layers`, the counts of `parameters` and of `trainable` ones, and the whole `spec`."""
        return {
            "layers": [
                {
                    "name": row.name,
                    "type": row.kind,
                    "activation": row.activation,
                    "shape": row.shape,
                    "parameters": self._parameters_of(row),
                }
                for row in self._plan.summary
            ],
            "parameters": self._count(only_trainable=False),
            "trainable": self._count(only_trainable=True),
            "spec": self._plan.spec.to_dict(),
        }

    def _parameters_of(self, row: SummaryRow) -> int:
        primitive = self._plan.primitives.get(row.name)
        return 0 if primitive is None else sum(each.size for each in primitive.parameters.values())

    def _count(self, only_trainable: bool) -> int:
        return sum(
            each.size for each in self._plan.parameters.values() if each.trainable or not only_trainable
        )

    def _totals(self) -> str:
        native = f" Not counted: the native {', '.join(self._plan.native)}." if self._plan.native else ""
        total = self._count(only_trainable=False)
        return f"{total:,} parameters, of which {self._count(only_trainable=True):,} learn.{native}"

    def __repr__(self) -> str:
        plan = self._plan
        spaces = f"observations: {_brief(plan.observation_space)}\nactions: {_brief(plan.action_space)}"
        rows = [
            (row.name, row.kind, row.activation or "", row.shape, f"{self._parameters_of(row):,}")
            for row in plan.summary
        ]
        return printable(f"{spaces}\n\n{table(_HEADER, rows)}\n\n{self._totals()}")

    def _repr_svg_(self) -> str:
        return draw_model(self._plan, caption=self._totals())

    def _repr_html_(self) -> str:
        return f'<div style="overflow-x: auto">{self._repr_svg_()}</div>'


def _brief(space: Space) -> str:
    text = " ".join(str(space).split())
    return text if len(text) <= _MAX_SPACE_LENGTH else f"{text[: _MAX_SPACE_LENGTH - 3]}..."
