"""Run one step of a user's memory along sequences, with their episode starts, padding and noise."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call, count_rows
from twinrl.core.graph.layer import check_output
from twinrl.core.graph.primitives import Native
from twinrl.core.graph.reading import keep_or_fill
from twinrl.core.graph.scope import Scope
from twinrl.core.graph.timeline import Timeline
from twinrl.core.ops import Carry, Shape, Tensor
from twinrl.core.specs.options import as_shape
from twinrl.core.specs.places import within
from twinrl.core.specs.registry import Piece, check_built

State: TypeAlias = dict[str, Tensor]
Step: TypeAlias = Callable[[Call, Tensor, State], tuple[Tensor, State]]
"""`step(call, x, state)`: the output `[B, size]` and the next state, for one step `x [B, inputs]`."""
# An alias, because torch.compile cannot evaluate a subscript in the annotation of an inner function.
_Scanned: TypeAlias = tuple[Carry, Tensor]

_STATE_NAME = re.compile("[a-z][a-z0-9]*(_[a-z0-9]+)*")
_HISTORY_NAMES = ("started", "actions", "rewards")
"""The entries in which the previous actions and rewards are kept."""


class ScannedStep:
    """A memory over whole sequences, made from its single step.

    Args:
        scope: The memory's place, where it has declared its layers.
        memory: The memory, for errors.
        built: What its `build` returned.
        size: The width of its output.
    """

    def __init__(self, scope: Scope, memory: Piece, built: object, size: int) -> None:
        description = "the shape of each entry of its state, by name"
        self._step, self._shapes = check_built(memory, built, description, _as_shapes)
        _check_state(self._shapes)
        _check_layers(scope)
        self._name = scope.name
        self._path = scope.path
        self._size = size
        self._state_keys = [scope.state(name, shape) for name, shape in self._shapes.items()]
        self._noise = {
            f"noise.{name}": entry
            for name, entry in scope.declarations.noise.items()
            if within(name, scope.name)
        }
        scope.child("output").add_to_summary(memory.type, (size,))

    def __call__(self, call: Call, x: Tensor, timeline: Timeline) -> Tensor:
        """Return `[B, T, size]` for `x [B, T, inputs]`, and put the last state in `call.state`."""
        ops = call.ops
        call = call.for_part(self._path)
        noise_of_call, noise_by_step = self._draw_noise(call)
        sequences = {"x": x, **noise_by_step}
        if timeline.start is not None:
            sequences["start"] = timeline.start
        if timeline.valid is not None:
            sequences["valid"] = timeline.valid

        def advance(carry: Carry, slices: Carry) -> _Scanned:
            now = dict(zip(sequences, slices, strict=True))
            goes_on = ~now["start"] if "start" in now else None
            valid = now.get("valid")
            step_call = call.with_rows((timeline.batch,), valid)
            step_call.inputs = {**noise_of_call, **{key: now[key] for key in noise_by_step}}

            before = [keep_or_fill(ops, entry, goes_on, 0.0) for entry in carry]
            y, after = self._checked_step(step_call, now["x"], before)
            return tuple(keep_or_fill(ops, new, valid, old) for new, old in zip(after, carry, strict=True)), y

        first_state = tuple(call.state[key] for key in self._state_keys)
        last_state, y = ops.scan(advance, first_state, tuple(sequences.values()))
        call.state.update(dict(zip(self._state_keys, last_state, strict=True)))
        return ops.reshape(y, (*call.batch_shape, self._size))

    def _draw_noise(self, call: Call) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the step's random inputs: those that all steps share, and those `[B, T, ...]` of each step."""
        ops = call.ops
        of_call = {}
        by_step = {}
        for key, entry in self._noise.items():
            noise = call.inputs.get(key)
            if noise is None and call.training:
                rows = (count_rows(call.batch_shape),) if entry.per_row else ()
                noise = ops.random(entry.kind, (*rows, *entry.shape))
            if noise is None:
                continue
            if entry.per_row:
                by_step[key] = ops.reshape(noise, (*call.batch_shape, *entry.shape))
            else:
                of_call[key] = noise
        return of_call, by_step

    def _checked_step(self, call: Call, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Run the user's step, and hold its output and its state to the shapes that it promised."""
        result = self._step(call, x, dict(zip(self._shapes, state, strict=True)))
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not (is_pair and isinstance(result[1], Mapping) and set(result[1]) == set(self._shapes)):
            raise SpecError(
                f"{self._name}: a step must return its output, and a dict of the next state with the keys "
                f"{list(self._shapes)}."
            )
        y, next_state = result
        y = check_output(call, y, (self._size,), f"{self._name} (output, of width `size`)")
        return y, [
            check_output(call, next_state[name], shape, f"{self._name} (state[{name!r}])")
            for name, shape in self._shapes.items()
        ]


def _as_shapes(shapes: Any) -> dict[str, Shape]:
    if not isinstance(shapes, Mapping):
        raise TypeError
    return {name: as_shape(shape) for name, shape in shapes.items()}


def _check_state(shapes: Mapping[str, Shape]) -> None:
    if not shapes:
        raise SpecError("a memory needs at least one entry in its state. With none, write it as a layer.")
    for name, shape in shapes.items():
        if not (isinstance(name, str) and _STATE_NAME.fullmatch(name)):
            raise SpecError(
                f"the state's entry {name!r} also names a tensor of an exported file, so it must be words of "
                "lower-case letters and digits, joined by underscores."
            )
        if name in _HISTORY_NAMES:
            raise SpecError(f"twinrl keeps an entry {name!r} in the state itself. Rename yours.")
        if any(size < 1 for size in shape):
            raise SpecError(f"the state's entry {name!r} would have the shape {shape}, which holds nothing.")


def _check_layers(scope: Scope) -> None:
    """Refuse layers that change as they run: a graph's loop over time cannot hand such changes on."""
    for name, primitive in scope.declarations.primitives.items():
        if not within(name, scope.name):
            continue
        if isinstance(primitive, Native):
            raise SpecError(
                f"{name} is a native piece, which a step cannot run: it may keep statistics or random state of "
                "its own. Move it to the encoder, or write it against twinrl.Ops."
            )
        if not primitive.frozen and any(weight.statistic for weight in primitive.parameters.values()):
            raise SpecError(
                f"{name} keeps running statistics, which a step cannot update. Use layer_norm in place of "
                "batch_norm, move it to the encoder, or `freeze` it."
            )
