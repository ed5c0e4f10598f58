"""Follow a network from its input to an output, and write what it computes as the layers of a stack.

The source and the stack hold the same values in different orders. So each tensor of the source has a `layout`:
in its own shape, the position of each of its values in the stack's tensor, flattened with the batch axis. A
permute or a flatten changes only the layout, and the next layer's weights are put in order by it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.errors import SpecError, UnsupportedError
from twinrl.core.foreign.graph import ZERO, Node, gather, in_order
from twinrl.core.foreign.simplifying import unmoved
from twinrl.core.graph.layer import Layer
from twinrl.core.layers.basic import Dense, Dropout, Embedding
from twinrl.core.layers.images import AnyPadding, AvgPool, Conv, Margins, MaxPool, margins
from twinrl.core.layers.norms import BatchNorm, GroupNorm, LayerNorm, RmsNorm
from twinrl.core.layers.pointwise import Clip, Rescale
from twinrl.core.layers.series import Conv1d
from twinrl.core.layers.shapes import Flatten, Reshape
from twinrl.core.ops import Array, Pair, Shape
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.images import ChannelsAt, to_channels_last
from twinrl.core.spaces.layout import Layout
from twinrl.interop.native.activations import shortest
from twinrl.interop.native.steps import Step, block_of

GIVE_A_SPEC = "Give spec=, and only the weights are matched."
CLIPS = ("clip", "maximum", "minimum")
_READS_INDICES = ("embedding", "one_hot")
_NORMS = {"layer_norm": LayerNorm, "rms_norm": RmsNorm, "batch_norm": BatchNorm}


class Chain(NamedTuple):
    """A tensor of the source, as the output of a stack.

    Attributes:
        steps: The stack's layers.
        shape: The shape of one row of the stack's output.
        layout: In the tensor's shape, the position of each value in the stack's flattened output.
    """

    steps: tuple[Step, ...]
    shape: Shape
    layout: Array

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def then(self, step: Step) -> "Chain":
        """Return it with a further step that leaves every value in its place."""
        return self._replace(steps=(*self.steps, step))


def lacking(node: Node, what: str = "") -> UnsupportedError:
    """Return the error for an operation that twinrl does not have."""
    place = f"{node.place.name}: " if node.place.name else ""
    after = "" if node.place.name else node.name.removeprefix(node.operation)
    return UnsupportedError(f"{place}twinrl has no layer for {node.operation}{what}{after}.")


def _no_chain(node: Node, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{node.name} {reason}, so the network is no chain of layers. {GIVE_A_SPEC}")


class ChainReader:
    """Reads the chains of one graph.

    Args:
        observations: What the graph's inputs are.
        rows: The size of its batch.
        channels: The stack's option of that name, which decides the order in which it reads an image.
    """

    def __init__(self, observations: Layout, rows: int, channels: ChannelsAt | None) -> None:
        self._fields = observations.fields
        self._rows = rows
        self._channels = channels
        self._chains: dict[Node, Chain] = {}

    def read(self, output: Node) -> list[Step]:
        """Return the steps whose flattened output is that of the node `output`."""
        nodes = in_order([output], leaves=_READS_INDICES)
        for node in nodes:  # An operation that twinrl lacks says more than the branches before it.
            if node.kind == "unknown":
                raise lacking(node)
        for node in nodes:
            if node not in self._chains:
                try:
                    self._chains[node] = self._read_node(node)
                except SpecError as error:
                    raise UnsupportedError(f"{node.name}: {error}") from None
        chain = self._chains[output]
        columns = self._columns(chain.layout, chain.size, output)
        steps = list(chain.steps)
        if np.array_equal(columns, np.arange(chain.size)):
            return steps
        if (columns == ZERO).any():
            raise lacking(output, ", which pads the output,")
        if steps and steps[-1].is_dense("linear"):
            last = steps.pop()
        else:
            last = Step(Dense(units=chain.size, bias=False), {"kernel": np.eye(chain.size)})
        chosen = {key: x[..., columns] for key, x in last.weights.items()}
        return [*steps, Step(last.layer.replace(units=len(columns)), chosen, last.owner)]

    def _read_node(self, node: Node) -> Chain:
        if node.kind == "input":
            return self._input(node)
        if node.kind in _READS_INDICES:
            return self._indexed(node)
        if node.kind == "move":
            return self._move(node)
        if node.kind == "pointwise":
            return self._pointwise(node)
        if node.kind in ("lstm", "gru"):
            raise _no_chain(node, f"is a memory ({node.kind})")
        x = self._chains[node.inputs[0]]
        if node.kind == "dense":
            return self._dense(node, x)
        if (x.layout == ZERO).any():
            raise lacking(node, " over padding of zeros")
        if node.kind == "activation":
            return x if node.settings["layer"] is None else x.then(Step(node.settings["layer"]))
        if node.kind == "dropout":
            return x.then(Step(Dropout(rate=node.settings["rate"])))
        if node.kind in ("conv1d", "conv2d"):
            return self._conv(node, self._arranged(node, x))
        if node.kind in ("max_pool", "avg_pool"):
            return self._pool(node, self._arranged(node, x))
        if node.kind in ("mean", "max"):
            return self._global_pool(node, x)
        if node.kind in _NORMS:
            return self._norm(node, x)
        if node.kind == "group_norm":
            layer = GroupNorm(groups=node.settings["groups"], epsilon=shortest(node.settings["epsilon"]))
            return self._arranged(node, x).then(Step(layer, _norm_weights(node), node.place.owner))
        raise lacking(node)

    def _input(self, node: Node) -> Chain:
        field = self._fields[node.settings["position"]]
        if field.discrete:
            raise UnsupportedError(
                f"the network reads {field.name} as a number, but twinrl reads a discrete leaf one-hot or through "
                "an embedding. Give that part of the observation space as a Box."
            )
        if len(self._fields) > 1 or not field.shape:
            return self._among_fields(field, np.arange(field.size).reshape(field.shape))
        layout = np.arange(node.value.size).reshape(node.shape)
        if self._channels is None or not 2 <= len(field.shape) <= 4:
            return Chain((), field.shape, layout)
        axes, shape = to_channels_last(field.shape, self._channels)
        return Chain((), shape, np.argsort(layout.transpose(axes), axis=None).reshape(node.shape))

    def _among_fields(self, field: Field, columns: Array) -> Chain:
        """Return the chain of some `columns` of a field, where the stack reads all fields side by side."""
        width = sum(each.width for each in self._fields)
        first = sum(each.width for each in self._fields[: self._fields.index(field)])
        row_starts = (np.arange(self._rows) * width + first).reshape(-1, *[1] * columns.ndim)
        return Chain((), (width,), np.where(columns == ZERO, ZERO, row_starts + columns))

    def _indexed(self, node: Node) -> Chain:
        """Return the chain of an embedding or a one-hot encoding, which must read a whole field as it is."""
        source = node.inputs[0]
        while source.settings.get("function") == "trunc" or _keeps_order(source):
            source = source.inputs[0]
        field = self._fields[source.settings["position"]] if source.kind == "input" else None
        count = len(node.weights["table"]) if node.weights else node.shape[-1]
        if field is None or field.dtype.kind == "f" or field.low.min() < 0 or field.high.max() >= count:
            raise _no_chain(node, f"does not read a leaf of whole numbers from 0 to {count - 1} as it is")
        choices = [
            np.arange(low, high + 1) for low, high in zip(field.low.flat, field.high.flat, strict=True)
        ]
        if node.kind == "one_hot":
            if not field.discrete:
                raise _no_chain(node, "reads a leaf that is not discrete")
            columns = np.full((field.size, count), ZERO)
            components = np.repeat(np.arange(field.size), field.counts)
            columns[components, np.concatenate(choices)] = np.arange(field.width)
            chain = self._among_fields(field, columns)
            return chain._replace(layout=chain.layout.reshape(node.shape))
        if len(self._fields) > 1:
            raise _no_chain(node, "reads one of several parts of the observation")
        rows = np.concatenate(choices) if field.discrete else np.arange(field.low.min(), field.high.max() + 1)
        size = node.shape[-1]
        shape = (*field.shape[:2], field.shape[2] * size) if len(field.shape) == 3 else (*field.shape, size)
        step = Step(Embedding(size=size), {"table": node.weights["table"][rows]}, node.place.owner)
        return _fresh((step,), shape, node)

    def _move(self, node: Node) -> Chain:
        if len(node.variables()) < len(node.inputs):
            raise lacking(node, " of a constant")
        chains = [self._chains[each] for each in node.inputs]
        if any(chain.steps != chains[0].steps for chain in chains):
            raise _no_chain(node, "joins several branches")
        layout = gather([chain.layout for chain in chains], node.settings["index"], ZERO)
        return chains[0]._replace(layout=layout)

    def _columns(self, layout: Array, width: int, node: Node) -> Array:
        """Return which of the stack's columns each row of `layout` holds, if the stack's rows are `width` long."""
        rows = layout.reshape(self._rows, -1) if layout.size % self._rows == 0 else None
        columns = None if rows is None else _same_in_each_row(rows, width)
        if columns is None:
            raise _no_chain(node, "mixes the rows of a batch")
        return columns

    def _dense(self, node: Node, x: Chain) -> Chain:
        groups = x.layout.reshape(-1, x.layout.shape[-1])
        units = node.shape[-1]
        has_bias = "bias" in node.weights
        layer: Layer
        if len(groups) == self._rows:
            columns = self._columns(groups, x.size, node)
            layer = Dense(units=units, bias=has_bias)
            kernel = np.zeros((x.size, units))
            shape: Shape = (units,)
        else:  # It is applied to each pixel or step by itself.
            if x.layout.size == self._rows * x.size and groups.shape[-1] == x.shape[-1]:
                x = x._replace(layout=groups.reshape(self._rows, *x.shape))
            x = self._arranged(node, x)
            if len(x.shape) not in (2, 3):
                raise lacking(node, f" along the last axis of the shape {x.shape}")
            columns = np.arange(x.shape[-1])
            layer = (Conv if len(x.shape) == 3 else Conv1d).read(
                {"channels": units, "kernel": 1, "bias": has_bias}
            )
            kernel = np.zeros((*[1] * (len(x.shape) - 1), x.shape[-1], units))
            shape = (*x.shape[:-1], units)
        is_read = columns != ZERO
        np.add.at(kernel.reshape(-1, units), columns[is_read], node.weights["kernel"][is_read])
        step = Step(layer, node.weights | {"kernel": kernel}, node.place.owner)
        return _fresh((*x.steps, step), shape, node)

    def _arranged(self, node: Node, x: Chain) -> Chain:
        """Return `x` with the stack's tensor in the very shape and order of the source's."""
        if x.layout.shape[0] != self._rows or x.layout.size != self._rows * x.size:
            raise _no_chain(node, "reads only a part of the tensor before it, or several at once")
        wanted = x.layout.shape[1:]
        row = self._columns(x.layout, x.size, node).reshape(wanted)
        strides = [
            row.take(1, axis).flat[0] - row.flat[0] if size > 1 else 0 for axis, size in enumerate(wanted)
        ]
        order = np.argsort(np.negative(strides), kind="stable")
        in_order_already = np.array_equal(row.ravel(), np.arange(x.size))
        if in_order_already and wanted == x.shape:
            return x
        if in_order_already:
            layer = Reshape(shape=wanted)
        elif np.array_equal(row.transpose(order).ravel(), np.arange(x.size)):
            layer = Reshape(shape=row.transpose(order).shape, axes=np.argsort(order).tolist())
        else:
            raise _no_chain(node, "reads the values before it in an order that no transpose gives")
        return Chain((*x.steps, Step(layer)), wanted, np.arange(x.layout.size).reshape(x.layout.shape))

    def _conv(self, node: Node, x: Chain) -> Chain:
        kernel = node.weights["kernel"].shape[:-2]
        stride, padding = node.settings["stride"], node.settings["padding"]
        options: dict[str, Any] = {"channels": node.shape[-1], "bias": "bias" in node.weights}
        layer: Layer
        if node.kind == "conv2d":
            layer = Conv(
                kernel=kernel, stride=stride, padding=_padding(x.shape, kernel, stride, padding), **options
            )
        else:
            word = _padding((1, *x.shape), (1, kernel[0]), (1, stride[0]), ((0, 0), padding[0]))
            written = word if isinstance(word, str) else padding[0]
            layer = Conv1d(kernel=kernel[0], stride=stride[0], padding=written, **options)
        return _fresh((*x.steps, Step(layer, node.weights, node.place.owner)), node.shape[1:], node)

    def _pool(self, node: Node, x: Chain) -> Chain:
        if len(x.shape) != 3:
            raise lacking(node, f" over the shape {x.shape}")
        kernel, stride = node.settings["kernel"], node.settings["stride"]
        padding = _padding(x.shape, kernel, stride, node.settings["padding"])
        layer = (MaxPool if node.kind == "max_pool" else AvgPool)(
            kernel=kernel, stride=stride, padding=padding
        )
        return _fresh((*x.steps, Step(layer)), node.shape[1:], node)

    def _global_pool(self, node: Node, x: Chain) -> Chain:
        """Return the chain of a mean or a maximum of each channel, over all positions."""
        axes = node.settings["axes"]
        channels = x.shape[-1]
        reduced = np.moveaxis(x.layout, axes, range(-len(axes), 0)).reshape(node.value.size, -1)
        firsts = reduced.min(axis=1, keepdims=True)
        is_global = np.array_equal(np.sort(reduced - firsts)[0], np.arange(0, x.size, channels))
        if len(x.shape) not in (2, 3) or not is_global or (np.ptp(np.sort(reduced - firsts), axis=0)).any():
            raise _no_chain(node, "is not taken over all positions of each channel")
        image = x.shape if len(x.shape) == 3 else (1, *x.shape)
        steps = x.steps if image == x.shape else (*x.steps, Step(Reshape(shape=image)))
        layer = (MaxPool if node.kind == "max" else AvgPool)(kernel=(image[0], image[1]))
        layout = firsts // x.size * channels + firsts % channels
        return Chain((*steps, Step(layer)), (1, 1, channels), layout.reshape(node.shape))

    def _norm(self, node: Node, x: Chain) -> Chain:
        features = x.layout.shape[-1]
        if features == x.size and len(x.shape) > 1:
            x = x.then(Step(Flatten()))._replace(shape=(x.size,))
        groups = x.layout.reshape(-1, features)
        columns = groups[0] % features
        is_along_last_axis = (
            features == x.shape[-1]
            and np.array_equal(np.sort(columns), np.arange(features))
            and (groups - columns == (groups[:, :1] // features) * features).all()
        )
        if not is_along_last_axis:
            x = self._arranged(node, x)
            columns = np.arange(features)
        options = {"epsilon": shortest(node.settings["epsilon"])}
        if node.kind == "batch_norm":
            options["momentum"] = node.settings["momentum"]
        weights = {key: weight[np.argsort(columns)] for key, weight in _norm_weights(node).items()}
        return x.then(Step(_NORMS[node.kind](**options), weights, node.place.owner))

    def _pointwise(self, node: Node) -> Chain:
        function = node.settings["function"]
        chains = [self._chains[each] for each in node.variables()]
        if len(chains) == 2 and function == "add":
            return _residual(node, *sorted(chains, key=lambda chain: len(chain.steps)))
        if len(chains) > 1:
            raise _no_chain(node, "joins several branches")
        (x,) = chains
        if x.layout.size != node.value.size or (x.layout == ZERO).any():
            raise lacking(node, " that repeats or pads values")
        x = x._replace(layout=x.layout.reshape(node.shape))
        if function in CLIPS:
            return x.then(Step(clip_layer(node)))
        gain, shift = affine(node) or (None, None)
        if gain is None or shift is None:
            raise lacking(node)
        by_value = {"gain": np.ones(x.size), "shift": np.zeros(x.size)}
        for key, given in (("gain", gain), ("shift", shift)):
            by_value[key][x.layout % x.size] = given
            if not (by_value[key][x.layout % x.size] == given).all():
                raise _no_chain(node, "scales one value in several ways")
        return x.then(Step(Rescale(), {key: values.reshape(x.shape) for key, values in by_value.items()}))


def _keeps_order(node: Node) -> bool:
    source, index = unmoved(node)
    return source is not node and np.array_equal(index.ravel(), np.arange(source.value.size))


def _fresh(steps: tuple[Step, ...], shape: Shape, node: Node) -> Chain:
    """Return the chain of a layer whose output the stack holds in the source's own order."""
    return Chain(steps, shape, np.arange(node.value.size).reshape(node.shape))


def _same_in_each_row(rows: Array, width: int) -> Array | None:
    """Return the columns of which each row of positions `[B, N]` is made, or None if they differ by row."""
    columns = np.where(rows == ZERO, ZERO, rows - np.arange(len(rows))[:, None] * width)
    is_own_row = (rows == ZERO) | ((columns >= 0) & (columns < width))
    return columns[0] if is_own_row.all() and (columns == columns[0]).all() else None


def _padding(shape: Shape, kernel: Pair, stride: Pair, given: Margins) -> AnyPadding:
    """Return the word for the padding `given`, if there is one."""
    if not np.any(given):
        return "valid"
    return "same" if given == margins(shape, kernel, stride, "same") else given


def _norm_weights(node: Node) -> dict[str, Array]:
    """Return a norm's weights, with a scale of 1 and an offset of 0 if it has none."""
    size = node.shape[-1]
    offset = {} if node.kind == "rms_norm" else {"offset": np.zeros(size)}
    return {"scale": np.ones(size), **offset, **node.weights}


def _residual(node: Node, skipped: Chain, through: Chain) -> Chain:
    start = len(skipped.steps)
    is_block = through.steps[:start] == skipped.steps and through.shape == skipped.shape
    if not (is_block and through.steps[start:] and np.array_equal(through.layout, skipped.layout)):
        raise _no_chain(node, "adds two branches that are not a block and its own input")
    inner = through.steps[start:]
    return skipped.then(Step(block_of(inner), inner=inner))


def clip_layer(node: Node) -> Clip:
    """Return the layer for a node whose function is one of `CLIPS`."""
    bounds: Sequence[Array] = [each.value for each in node.inputs if each.kind == "constant"]
    if any(np.ptp(bound) > 0 for bound in bounds if bound.size > 1):
        raise lacking(node, " with a bound for each value")
    numbers = [shortest(bound.flat[0]) if np.isfinite(bound.flat[0]) else None for bound in bounds]
    if node.settings["function"] == "clip":
        return Clip(low=numbers[0], high=numbers[1])
    return Clip(low=numbers[0]) if node.settings["function"] == "maximum" else Clip(high=numbers[0])


def affine(node: Node) -> tuple[Array, Array] | None:
    """Return the gain and the shift of a node that is `x * gain + shift` with constants. None if it is not."""
    function = node.settings.get("function")
    if len(node.variables()) != 1 or function not in ("neg", "add", "sub", "mul", "div"):
        return None
    one, zero = np.ones(()), np.zeros(())
    if function == "neg":
        return -one, zero
    x_is_first = node.inputs[0].kind != "constant"
    other = node.inputs[1 if x_is_first else 0].value.astype(np.float64)
    if function == "add":
        return one, other
    if function == "sub":
        return (one, -other) if x_is_first else (-one, other)
    if function == "mul":
        return other, zero
    with np.errstate(divide="ignore"):
        return (1 / other, zero) if x_is_first else None
