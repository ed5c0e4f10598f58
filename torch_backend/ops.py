"""`Ops` in torch."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch.nn import functional

from twinrl.core.ops import Array, Axis, Carry, Kind, Ops, Pair, Tensor, dilated, same_padding
from twinrl.torch_backend import compat

FLOATS = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}


def channels_first(x: Tensor) -> Tensor:
    """View `[B, H, W, C]` as `[B, C, H, W]`. The memory stays channels-last, which torch's kernels run fastest."""
    return x.permute(0, 3, 1, 2)


def channels_last(x: Tensor) -> Tensor:
    """View `[B, C, H, W]` as `[B, H, W, C]`."""
    return x.permute(0, 2, 3, 1)


class TorchOps(Ops):
    def __init__(self, dtype: str = "float32", device: str | torch.device = "cpu") -> None:
        super().__init__(dtype)
        self.device = torch.device(device) if isinstance(device, str) else device
        self._types = {"float": FLOATS[dtype], "int": torch.int64, "bool": torch.bool}

    def tensor(self, value: Any) -> Tensor:
        # Some accelerators have no float64, so it is narrowed before it leaves the host.
        narrow = self.device.type != "cpu" and self.dtype != "float64"
        if isinstance(value, torch.Tensor):
            return (value.float() if narrow and value.dtype == torch.float64 else value).to(self.device)
        value = np.asarray(value)
        if not self.tracing():
            if narrow and value.dtype == np.float64:
                value = value.astype(np.float32)
            if value.dtype.kind == "u" and value.itemsize > 1:  # torch has few kernels for these.
                value = value.astype(np.int64)
            elif not value.flags.writeable or min(value.strides, default=0) < 0:
                value = value.copy()
            if self.device.type == "cpu":
                return torch.from_numpy(value)
        return torch.as_tensor(value, device=self.device)

    def cast(self, x: Tensor, kind: Kind = "float") -> Tensor:
        dtype = self._types[kind]
        return x if x.dtype == dtype else x.to(dtype)

    def to_numpy(self, x: Tensor) -> Array:
        array: Array = (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
        return array

    def tracing(self) -> bool:
        return bool(torch.compiler.is_compiling() or torch.jit.is_tracing())

    def has_values(self) -> bool:
        return not (self.tracing() or compat.in_func_transform() or self.device.type == "meta")

    def shape(self, x: Tensor) -> tuple[Any, ...]:
        return tuple(x.shape)

    def zeros(self, shape: Sequence[Any], kind: Kind = "float") -> Tensor:
        return torch.zeros(tuple(shape), dtype=self._types[kind], device=self.device)

    def arange(self, count: Any) -> Tensor:
        return torch.arange(count, device=self.device)

    def random(self, kind: Literal["normal", "uniform"], shape: Sequence[Any]) -> Tensor:
        draw = torch.randn if kind == "normal" else torch.rand
        return draw(tuple(shape), dtype=self._types["float"], device=self.device)

    def stop_gradient(self, x: Tensor) -> Tensor:
        return x.detach()

    def reshape(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        return x.reshape(tuple(shape))

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute(tuple(axes))

    def broadcast_to(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        return x.expand(tuple(shape))

    def concat(self, xs: Sequence[Tensor], axis: int = -1) -> Tensor:
        return xs[0] if len(xs) == 1 else torch.cat(tuple(xs), axis)

    def stack(self, xs: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.stack(tuple(xs), axis)

    def split(self, x: Tensor, sizes: Sequence[int], axis: int = -1) -> list[Tensor]:
        return [x] if len(sizes) == 1 else list(x.split_with_sizes(list(sizes), axis))

    def take(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        axis %= x.ndim
        taken = x.index_select(axis, indices.reshape(-1))
        return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return torch.where(condition, a, b)

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.maximum(a, b if isinstance(b, torch.Tensor) else a.new_full((), b))

    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.minimum(a, b if isinstance(b, torch.Tensor) else a.new_full((), b))

    def abs(self, x: Tensor) -> Tensor:
        return x.abs()

    def floor(self, x: Tensor) -> Tensor:
        return x.floor()

    def exp(self, x: Tensor) -> Tensor:
        return x.exp()

    def log(self, x: Tensor) -> Tensor:
        return x.log()

    def sqrt(self, x: Tensor) -> Tensor:
        return x.sqrt()

    def sin(self, x: Tensor) -> Tensor:
        return x.sin()

    def cos(self, x: Tensor) -> Tensor:
        return x.cos()

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def relu(self, x: Tensor) -> Tensor:
        return x.relu()

    def softplus(self, x: Tensor) -> Tensor:
        # The default threshold of 20 is 2e-9 off in float64.
        return functional.softplus(x, threshold=40)

    def erf(self, x: Tensor) -> Tensor:
        return x.erf()

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def lgamma(self, x: Tensor) -> Tensor:
        return x.lgamma()

    def digamma(self, x: Tensor) -> Tensor:
        return x.digamma()

    def sum(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return x if axis == () else x.sum(axis, keepdim=keepdims)

    def mean(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return x if axis == () else x.mean(axis, keepdim=keepdims)

    def max(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return x if axis == () else x.amax(() if axis is None else axis, keepdim=keepdims)

    def any(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return x if axis == () else x.any(tuple(range(x.ndim)) if axis is None else axis, keepdim=keepdims)

    def argmax(self, x: Tensor, axis: int = -1) -> Tensor:
        return x.argmax(axis)

    def cumsum(self, x: Tensor, axis: int = -1) -> Tensor:
        return x.cumsum(axis)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def log_softmax(self, x: Tensor) -> Tensor:
        return x.log_softmax(-1)

    def linear(self, x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is None:
            return x @ kernel
        return torch.addmm(bias, x, kernel) if x.ndim == 2 else functional.linear(x, kernel.t(), bias)

    def solve_triangular(self, lower: Tensor, b: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(lower, b[..., None], upper=False)[..., 0]

    def pad_image(self, x: Tensor, rows: Pair, columns: Pair, value: float = 0.0) -> Tensor:
        return functional.pad(x, (0, 0, *columns, *rows), value=value)

    def conv2d(
        self,
        x: Tensor,
        kernel: Tensor,
        bias: Tensor | None,
        stride: Pair,
        same: bool,
        dilation: Pair = (1, 1),
        groups: int = 1,
    ) -> Tensor:
        padding = (0, 0)
        if same:
            rows = same_padding(x.shape[1], dilated(kernel.shape[0], dilation[0]), stride[0])
            columns = same_padding(x.shape[2], dilated(kernel.shape[1], dilation[1]), stride[1])
            if rows[0] == rows[1] and columns[0] == columns[1]:
                padding = (rows[0], columns[0])
            else:  # torch pads both ends alike.
                x = self.pad_image(x, rows, columns)
        weight = kernel.permute(3, 2, 0, 1).contiguous()
        return channels_last(
            functional.conv2d(channels_first(x), weight, bias, stride, padding, dilation, groups)
        )

    def max_pool(self, x: Tensor, size: Pair, stride: Pair) -> Tensor:
        return channels_last(functional.max_pool2d(channels_first(x), size, stride))

    def avg_pool(self, x: Tensor, size: Pair, stride: Pair) -> Tensor:
        return channels_last(functional.avg_pool2d(channels_first(x), size, stride))

    def layer_norm(self, x: Tensor, scale: Tensor, offset: Tensor, epsilon: float) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], scale, offset, epsilon)

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        if torch.is_grad_enabled() or not self.has_values():  # The fused kernel has no second derivative.
            return super().attention(queries, keys, values, scale)
        return functional.scaled_dot_product_attention(queries, keys, values, scale=scale)

    def scan(
        self, step: Callable[[Carry, Carry], tuple[Carry, Tensor]], carry: Carry, xs: Carry
    ) -> tuple[Carry, Tensor]:
        # The gradient of each slice would be as large as the whole sequence; that of `unbind` is one stack.
        ys = []
        for step_inputs in zip(*(x.unbind(1) for x in xs), strict=True):
            carry, y = step(carry, step_inputs)
            ys.append(y)
        return carry, torch.stack(ys, 1)
