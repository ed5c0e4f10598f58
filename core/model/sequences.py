"""Read the inputs that only a model with memory has: episode starts, lengths and the state."""

from collections.abc import Mapping

from twinrl.core.graph.call import Call
from twinrl.core.graph.timeline import Timeline
from twinrl.core.ops import Shape, Tensor, is_floating


def read_timeline(call: Call) -> Timeline:
    """Return the timeline that the call's `episode_start` and `lengths` describe. Either may be absent."""
    lengths = call.inputs.get("lengths")
    if lengths is not None:
        lengths = _read_lengths(call, lengths)
    start = call.inputs.get("episode_start")
    if start is not None:
        start = call.ops.cast(start, "bool")
    return Timeline(call.ops, call.batch_shape, start, lengths)


def _read_lengths(call: Call, given: Tensor) -> Tensor:
    """Return `given [B]` as ints from 0 to `T`. In a graph, `T` takes the place of a wrong one."""
    ops = call.ops
    steps = ops.asarray(call.batch_shape[1], "int")
    lengths = ops.cast(given, "int")
    bad = (lengths < 0) | (lengths > steps)
    if is_floating(given):
        bad = bad | (ops.floor(given) != given)
    call.refuse(
        ops.broadcast_to(bad[:, None], call.batch_shape),
        ops.broadcast_to(given[:, None], call.batch_shape),
        "lengths",
        "a whole number from 0 to the length of the time axis",
    )
    return ops.where(bad, steps, lengths)


def read_state(call: Call, shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
    """Return each entry of the memory's state as floats `[B, *shape]`: the caller's, or else zeros."""
    ops = call.ops
    batch = call.batch_shape[0]
    state = {}
    for key, shape in shapes.items():
        given = call.inputs.get(f"state.{key}")
        state[key] = ops.zeros((batch, *shape)) if given is None else ops.cast(given)
    if call.finite:
        one_row_per_sequence = call.with_rows((batch,), valid=None)
        for key, value in state.items():
            one_row_per_sequence.refuse_unless_finite(value, f"state[{key!r}]")
    return state
