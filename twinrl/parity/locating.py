"""Find the first layer at which two networks differ, and say why if the cause is a known one.

Two networks lay their tensors out in their own ways, and need not have the same layers. So tensors are matched by
the values that they hold, in any order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.foreign.graph import Node, in_order
from twinrl.core.foreign.moves import origin
from twinrl.core.ops import Array
from twinrl.parity.comparing import VALUE_TOLERANCE, error, is_masked, largest_of_component, weight_scales

_TOLERANCE = VALUE_TOLERANCE["float32"]
_POOLS = ("max_pool", "avg_pool")
_NORMS = ("layer_norm", "rms_norm", "group_norm", "batch_norm")
_LAYERS = ("dense", "conv1d", "conv2d", "embedding", "lstm", "gru", *_NORMS, *_POOLS)
_ONES_IF_ABSENT = ("scale",)


class Difference(NamedTuple):
    """Where two networks part.

    Attributes:
        where: The layer, in each network's own names.
        cause: A sentence, or nothing if the cause is not a known one.
        error: That of the layer's output.
        is_certain: Whether the networks differ for sure, even if their outputs are close.
    """

    where: str
    cause: str
    error: float = 0.0
    is_certain: bool = False


def fingerprint(x: Array) -> tuple[Array, Array]:
    """Return the positive values of `x`, and the sizes of the negative ones, each from the largest down."""
    ordered = np.sort(x[~is_masked(x)].astype(np.float64))
    return ordered[ordered > 0][::-1], -ordered[ordered < 0]


def distance(first: tuple[Array, Array], second: tuple[Array, Array]) -> float:
    """Return the error between two fingerprints. It is blind to order, and to zeros such as those of padding."""
    sizes = [max(a.size, b.size) for a, b in zip(first, second, strict=True)]
    joined = [np.zeros(sum(sizes)) for _ in range(2)]
    for values, (positive, negative) in zip(joined, (first, second), strict=True):
        values[: positive.size] = positive
        values[sizes[0] : sizes[0] + negative.size] = negative
    return error(joined[0], joined[1], largest_of_component)


def _error_in_order(a: Node, b: Node) -> float:
    """Return the error between two nodes' values as they lie, with each unit or channel at its own scale."""
    if a.value.size != b.value.size or a.shape[-1:] != b.shape[-1:]:
        return np.inf
    rows = [node.value.reshape(-1, *node.shape[-1:]) for node in (a, b)]
    return error(rows[0], rows[1], largest_of_component)


class Run:
    """What one network computed.

    Args:
        name: What a report calls the network.
        nodes: Its operations, each after its inputs.
    """

    def __init__(self, name: str, nodes: Sequence[Node]) -> None:
        self.name = name
        self.nodes = nodes
        self.layers = [node for node in nodes if node.kind in _LAYERS]
        self.fingerprints: dict[Node, tuple[Array, Array]] = {}
        for node in nodes:
            same = self.fingerprints.get(node.inputs[0]) if node.kind in ("reshape", "transpose") else None
            self.fingerprints[node] = same or fingerprint(node.value)

    def holding(self, wanted: tuple[Array, Array]) -> list[Node]:
        """Return the nodes whose values have the fingerprint `wanted`."""
        largest = tuple(side[:8] for side in wanted)
        return [
            node
            for node, (positive, negative) in self.fingerprints.items()
            if distance((largest[0], largest[1]), (positive[:8], negative[:8])) <= _TOLERANCE
            and distance(wanted, (positive, negative)) <= _TOLERANCE
        ]

    def first_step_without_match(self, end: Node, other: "Run") -> Node | None:
        """Return the first operation, from the layer before `end` to `end`, whose values `other` never holds."""
        found = None
        node = end
        while node.variables() and not other.holding(self.fingerprints[node]):
            found = node
            unmatched = [each for each in node.variables() if not other.holding(self.fingerprints[each])]
            node = (unmatched or node.variables())[0]
            if node.kind in _LAYERS:
                break
        return found


def locate(a: Run, b: Run) -> Difference:
    """Return the first layer of `a` whose output `b` never holds, with its counterpart in `b`."""
    unpaired = list(b.layers)
    # Layers that give the same values on the whole, but not unit by unit. Their units may only be in another order.
    suspects: list[tuple[Node, Node]] = []
    for layer in a.layers:
        if agreeing := b.holding(a.fingerprints[layer]):
            paired = min(
                (node for node in agreeing if node in unpaired),
                key=lambda node: _error_in_order(layer, node),
                default=None,
            )
            unpaired = [node for node in unpaired if node is not paired]
            if suspects:  # If a layer that reads one agrees, then it was only the order.
                read = in_order([layer])
                suspects = [suspect for suspect in suspects if suspect[0] not in read]
            if paired and _differ_unit_by_unit(layer, paired):
                suspects.append((layer, paired))
            continue
        if suspects:
            break
        alike = sorted(
            (node for node in unpaired if node.kind == layer.kind),
            key=lambda node: (_weight_count(node) != _weight_count(layer), _weight_distance(layer, node)),
        )
        same_input = b.holding(a.fingerprints[layer.inputs[0]])
        for counterpart in alike:
            if counterpart.inputs[0] in same_input:
                return _within_layers(a, b, layer, counterpart)
        if not alike:
            other = unpaired[0] if unpaired else b.nodes[-1]
            return Difference(_names(a, b, layer, other), f"{b.name} has no {layer.kind} at this place.")
        return _between_layers(a, b, layer.inputs[0], alike[0].inputs[0])
    return _within_layers(a, b, *suspects[0]) if suspects else _between_layers(a, b, a.nodes[-1], b.nodes[-1])


def _differ_unit_by_unit(a: Node, b: Node) -> bool:
    """Return whether two layers are given the same values in the same order, and give others."""
    return _error_in_order(a.inputs[0], b.inputs[0]) <= _TOLERANCE < _error_in_order(a, b) < np.inf


def _names(a: Run, b: Run, in_a: Node, in_b: Node) -> str:
    return f"{in_a.name} in {a.name}, {in_b.name} in {b.name}"


def _weight_count(node: Node) -> int:
    return max((x.size for x in node.weights.values()), default=0)


def _weight_distance(first: Node, second: Node) -> float:
    """Return how far apart the values of the layers' largest weights are, in any order."""
    largest = [max(node.weights.values(), key=np.size, default=np.zeros(0)) for node in (first, second)]
    return distance(fingerprint(largest[0]), fingerprint(largest[1]))


def _between_layers(a: Run, b: Run, end_a: Node, end_b: Node) -> Difference:
    """The networks agree on every layer so far, and differ at the two ends: so in an activation or the like."""
    step_a = a.first_step_without_match(end_a, b)
    step_b = b.first_step_without_match(end_b, a)
    where = _names(a, b, step_a or origin(end_a), step_b or origin(end_b))
    largest_a, largest_b = (float(np.abs(node.value).max()) for node in (end_a, end_b))
    if largest_a > 0 and largest_b > 0:
        ratio = largest_a / largest_b
        is_scaled = (
            distance(fingerprint(end_a.value / largest_a), fingerprint(end_b.value / largest_b)) <= _TOLERANCE
        )
        if is_scaled and abs(ratio - 1) > _TOLERANCE:
            larger, ratio = (a.name, ratio) if ratio > 1 else (b.name, 1 / ratio)
            return Difference(
                where, f"The scaling differs: the values are {ratio:.4g} times as large in {larger}."
            )
    if step_a is None and step_b is None:
        return Difference(where, "")
    applied = [f"applies {step.operation}" if step else "does nothing" for step in (step_a, step_b)]
    if applied[0] == applied[1]:
        return Difference(where, f"Each {applied[0]} here, with other settings.")
    return Difference(where, f"Here {a.name} {applied[0]}, and {b.name} {applied[1]}.")


def _within_layers(a: Run, b: Run, layer_a: Node, layer_b: Node) -> Difference:
    """Two layers of one kind are given the same values, and give others."""
    where = _names(a, b, layer_a, layer_b)
    size = distance(a.fingerprints[layer_a], b.fingerprints[layer_b])
    for key in ("epsilon", "groups", "kernel", "stride", "dilation", "padding"):
        values: list[Any] = [layer.settings.get(key) for layer in (layer_a, layer_b)]
        if None not in values and not np.allclose(values[0], values[1], rtol=1e-6, atol=0):
            first, second = (_show_setting(key, value) for value in values)
            cause = f"The {key} differs: {first} in {a.name}, and {second} in {b.name}."
            return Difference(where, cause, size, is_certain=key == "epsilon")
    return Difference(where, _fault_in_weights(layer_a, layer_b), size)


def _show_setting(key: str, value: object) -> str:
    if key == "padding":
        return f"{np.array(value).tolist()} (before and after, on each axis)"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


_FLATTEN_ORDER = (
    "The flatten order differs: the layers are given the same values, but their weights do not meet them in the "
    "same order. torch flattens an image channels first; Keras and twinrl, channels last."
)


def _are_equal(first: Array, second: Array) -> bool:
    return error(first, second, weight_scales) <= _TOLERANCE


def _fault_in_weights(layer_a: Node, layer_b: Node) -> str:
    """Say what is wrong with the weights of two layers that have equal settings and are given the same values."""
    inputs_a, inputs_b = (layer.inputs[0].value.ravel() for layer in (layer_a, layer_b))
    is_reordered = (
        inputs_a.size == inputs_b.size and error(inputs_a, inputs_b, largest_of_component) > _TOLERANCE
    )
    for key in layer_a.weights | layer_b.weights:
        given = layer_a.weights.get(key, layer_b.weights.get(key))
        assert given is not None
        absent = np.full_like(given, key in _ONES_IF_ABSENT)
        first, second = (layer.weights.get(key, absent) for layer in (layer_a, layer_b))
        if _are_equal(first, second):
            continue
        if not _are_equal(np.sort(first, None), np.sort(second, None)):
            return f"The {key.replace('_', ' ')} holds other values."
        if layer_a.kind in ("lstm", "gru") and _are_equal(np.sort(first, -1), np.sort(second, -1)):
            return (
                "The gate order differs. torch's GRU has reset, update, new; Keras's has update, reset, new."
            )
        if first.ndim > 1 and _are_equal(first.swapaxes(0, 1), second):
            return f"The {key.replace('_', ' ')} is transposed."
        has_the_same_rows = _are_equal(np.sort(first, 0), np.sort(second, 0))
        if not (has_the_same_rows and layer_a.kind in ("dense", *_NORMS)):
            return f"The {key.replace('_', ' ')} holds the same values in another order, as after a reshape."
        is_reordered = True
    if not is_reordered:
        return ""
    if layer_a.kind in ("conv1d", "conv2d", *_POOLS):
        return "The layers are given the same values, with their axes in another order."
    return _FLATTEN_ORDER
