"""The scale of a model's values: its layers give numbers near 1, and its outputs are in the units of the rewards."""

from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call
from twinrl.core.graph.head import HEADS, Head, HeadForward, HeadInputs
from twinrl.core.graph.scope import Scope
from twinrl.core.heads.q import QHead
from twinrl.core.ops import Tensor
from twinrl.core.specs.places import within

VALUE_SCALE = "head.value_scale"
"""The name of that statistic among a model's weights."""
_VALUES = ("value", "q_values", "quantiles", "action_values")


def gives_values(head: Head | None) -> bool:
    """Return whether any output of `head` is in the units of the rewards."""
    return head is not None and any(name in _VALUES for name in head.branches()[0].output_names())


def with_value_scale(scope: Scope, head: Head, forward: HeadForward) -> HeadForward:
    """Declare the scale on the head's `scope`, and return `forward` with its values multiplied by it."""
    if not gives_values(head):
        raise SpecError(f"scale_values is set, but this head gives none of {', '.join(_VALUES)}.")
    scale = scope.weight("value_scale", (), 1.0, statistic=True)

    def scaled_forward(call: Call, inputs: HeadInputs) -> dict[str, Tensor]:
        outputs = forward(call, inputs)
        return {name: x * scale(call) if name in _VALUES else x for name, x in outputs.items()}

    return scaled_forward


def has_units_of_its_own(head: Head) -> bool:
    """Return whether a Q head counts on the rewards' own units: by a written range of atoms, or by a user's loss."""

    def has_own(branch: Head) -> bool:
        if isinstance(branch, QHead) and branch.num_atoms > 1:
            return bool({"v_min", "v_max"} & branch.model_fields_set)
        return type(branch).q_loss not in (Head.q_loss, QHead.q_loss)

    return any(map(has_own, head.branches()))


def is_proportional_to(head: Head | None, weight: str) -> bool:
    """Return whether the named weight is in a last layer of `head`, whose values grow as that layer's weights do."""
    if head is None or not gives_values(head):
        return False
    for branch in head.branches():
        if not HEADS.is_builtin(type(branch)) or (isinstance(branch, QHead) and branch.num_atoms > 1):
            return False
    *_, stream, layer, _ = ["", "", *weight.split(".")]
    is_in_head = within(weight, "head") and not within(weight, "head.distribution")
    return is_in_head and layer == "output" and stream in ("value", "q", "critic")
