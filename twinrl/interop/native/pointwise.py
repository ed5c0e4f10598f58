"""Write an operation that works value by value as layers."""

from collections.abc import Mapping, Sequence

import numpy as np

from twinrl.core.foreign.graph import Node
from twinrl.core.graph.activations import ACTIVATIONS
from twinrl.core.graph.layer import Layer
from twinrl.core.layers.basic import Activate
from twinrl.core.layers.joins import Add, Apply, Multiply
from twinrl.core.layers.pointwise import Clip, Leaky, Rescale
from twinrl.core.ops import Array, Shape
from twinrl.interop.native.activations import shortest
from twinrl.interop.native.operands import common_rows, constant_step, number, one_row, squeezed
from twinrl.interop.native.steps import Step, Steps, rescale
from twinrl.interop.native.views import View, row_axes, row_sizes

CLIPS = ("clip", "maximum", "minimum")
_RENAMED = {"sub": "subtract", "div": "divide", "pow": "power"}


def pointwise(steps: Steps, node: Node, views: Mapping[Node, View], is_exact: bool) -> View:
    """Return the output of a `pointwise` node.

    Args:
        steps: Makes the steps.
        node: The operation.
        views: Those of the nodes before it.
        is_exact: Whether it must round as the source does. Otherwise its constants may be combined with others.
    """
    variables = [views[each] for each in node.variables()]
    rows = common_rows(node, variables)
    lead = next((view for view in variables if view.shape == node.shape), None)
    constants = [each for each in node.inputs if each.kind == "constant"]
    has_only_numbers = all(each.value.size == 1 for each in constants)
    if lead is not None and has_only_numbers and all(view.axes == lead.axes for view in variables):
        shape = lead.step.shape
        given = {each: steps.reshaped(views[each].step, shape) for each in node.variables()}
        values = {each: each.value.astype(np.float64).reshape(1) for each in constants}
        order = None
    else:
        order = row_axes(node.shape, rows) if lead is None else lead.own_order()
        shape = tuple(row_sizes(node.shape, rows)[axis] for axis in order) or (1,)
        given = {each: views[each].arranged(steps, order) for each in node.variables()}
        values = {
            each: squeezed(one_row(node, each, rows, order), each.settings["learned"]) for each in constants
        }

    layer = None
    if lead is not None and len(variables) == 1 and not any(each.settings["learned"] for each in constants):
        layer = _on_one_input(node, [values[each] for each in constants], shape, is_exact)
    if layer is not None:
        step = steps.add(layer, list(given.values()), shape, place=node.place)
    else:
        inputs = [given.get(each) or _operand(steps, each, values[each]) for each in node.inputs]
        step = steps.broadcast(_apply(steps, node, inputs), shape)
    return (
        lead._replace(step=step)
        if lead is not None and order is None
        else View.of(step, node.shape, rows, order)
    )


def _operand(steps: Steps, constant: Node, value: Array) -> Step | float:
    is_number = value.size == 1 and not constant.settings["learned"]
    return number(value.item()) if is_number else constant_step(steps, constant, value)


def _on_one_input(node: Node, constants: Sequence[Array], shape: Shape, is_exact: bool) -> Layer | None:
    """Return the layer of a stack that gives `node`, whose other inputs are the fixed `constants`, if there is one."""
    function = node.settings["function"]
    if function in ACTIVATIONS:
        return Activate(activation=function)
    if function == "leaky":
        return Leaky(slope=shortest(constants[0].item()))
    is_first = node.inputs[0].kind != "constant"
    if function in CLIPS and all(each.size == 1 for each in constants) and (is_first or function != "clip"):
        low, high = clip_bounds(node)
        return Clip(low=low, high=high) if low is None or high is None or low < high else None
    if function == "neg":
        return Rescale(factor=-1)
    if is_exact or len(constants) != 1:
        return None
    (other,), zero, one = constants, np.zeros(1), np.ones(1)
    if function == "add":
        return rescale(-other, one, shape)
    if function == "sub":
        return rescale(other, one if is_first else -one, shape)
    if function == "mul":
        return rescale(zero, other, shape)
    return rescale(zero, 1 / other, shape) if function == "div" and is_first and other.all() else None


def clip_bounds(node: Node) -> tuple[float | None, float | None]:
    """Return the bounds of a node whose function is one of `CLIPS`, and whose constants are each one number."""
    bounds = [each.value.flat[0] for each in node.inputs if each.kind == "constant"]
    numbers = [shortest(bound) if np.isfinite(bound) else None for bound in bounds]
    if node.settings["function"] == "clip":
        return numbers[0], numbers[1]
    return (numbers[0], None) if node.settings["function"] == "maximum" else (None, numbers[0])


def _apply(steps: Steps, node: Node, inputs: Sequence[Step | float]) -> Step:
    """Return the step that gives the function of `node`, of `inputs` that broadcast."""

    def join(layer: Layer, *operands: Step | float) -> Step:
        shape = np.broadcast_shapes(*(each.shape for each in operands if isinstance(each, Step)))
        return steps.add(layer, operands, shape, place=node.place)

    function = node.settings["function"]
    x = inputs[0]
    if function in ("add", "mul"):
        return join(Add() if function == "add" else Multiply(), *inputs)
    if function == "square":
        return join(Multiply(), x, x)
    if function == "rsqrt":
        return join(Apply(function="divide"), 1.0, join(Apply(function="sqrt"), x))
    if function == "erfc":
        return join(Rescale(center=1, factor=-1), join(Apply(function="erf"), x))
    if function == "clip":
        _, low, high = inputs
        if isinstance(x, Step) or isinstance(low, Step):
            return join(Apply(function="minimum"), join(Apply(function="maximum"), x, low), high)
        return join(Apply(function="minimum"), max(x, low), high)
    return join(Apply.read({"function": _RENAMED.get(function, function)}), *inputs)
