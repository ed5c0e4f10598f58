"""Data-parallel workers on `torch.distributed`, as `torchrun` starts them."""

import datetime
import os

import torch
from torch import distributed

from twinrl.core.errors import RunError
from twinrl.core.learning.workers import Workers
from twinrl.core.ops import Array, Tensor
from twinrl.core.runtime import parse_device


class Group(Workers):
    def __init__(self, owned: bool) -> None:
        super().__init__(distributed.get_rank(), distributed.get_world_size())
        self._owned = owned

    def sum(self, array: Array) -> Array:
        total: Array = self._add_up(torch.tensor(array)).numpy()
        return total

    def average(self, gradient: Tensor) -> Tensor:
        return self._add_up(gradient).div_(self.size)

    def device(self, name: str) -> str:
        """Workers on one machine each take the GPU of their local rank."""
        if ":" in name or parse_device(name)[0] == "cpu" or not torch.cuda.is_available():
            return name
        return f"gpu:{torch.cuda.current_device()}"

    def close(self) -> None:
        if self._owned:
            distributed.destroy_process_group()

    def _add_up(self, tensor: Tensor) -> Tensor:
        try:
            distributed.all_reduce(tensor)
        except RuntimeError as error:
            raise self.lost(error) from None
        return tensor


def join(timeout: float) -> Workers:
    """The group that this process belongs to: the caller's, the one that `torchrun` describes, or none."""
    if distributed.is_available() and distributed.is_initialized():
        return Group(owned=False)
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return Workers()
    try:
        engines = "gloo"
        if torch.cuda.is_available() and distributed.is_nccl_available():
            engines = "cpu:gloo,cuda:nccl"
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
        distributed.init_process_group(engines, timeout=datetime.timedelta(seconds=timeout))
    except (RuntimeError, ValueError) as error:
        raise RunError(f"WORLD_SIZE is set, but the workers did not meet: {error}") from None
    return Group(owned=True)
