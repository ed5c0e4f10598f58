"""Data-parallel workers on `torch.distributed`, as `torchrun` starts them."""

import datetime
import ipaddress
import os
import socket
from typing import Any

import torch
from torch import distributed

from twinrl.core.errors import RunError
from twinrl.core.execution.runtime import parse_device
from twinrl.core.execution.workers import Workers
from twinrl.core.ops import Array, Tensor


class TorchWorkers(Workers):
    """The processes of torch's default process group.

    Gloo, torch's communication library for the CPU, runs background threads for each process group. They can abort
    the process if they are still at work when Python exits, and they stop only once the group is freed.

    torch may never free its default group. So twinrl sends CPU tensors through a second group, which `close` frees.
    The exception is a group that the caller made and that takes CPU tensors: it is used directly, to keep its timeout.

    Args:
        owned: Whether twinrl made that group, and so must end it.
        timeout: How long an exchange may take.
    """

    def __init__(self, owned: bool, timeout: datetime.timedelta) -> None:
        super().__init__(distributed.get_rank(), distributed.get_world_size())
        self._owned = owned
        # The communication library for each type of device, such as `cuda:nccl`.
        self._libraries = dict(entry.split(":") for entry in distributed.get_backend_config().split(","))
        self._cpu_group: distributed.ProcessGroup | None = None
        if owned or "cpu" not in self._libraries:
            _stay_on_loopback()
            self._cpu_group = distributed.new_group(backend="gloo", timeout=timeout)

    def sum(self, array: Array) -> Array:
        total: Array = self._add_up(torch.tensor(array, device="cpu")).numpy()
        return total

    def average(self, gradient: Tensor) -> Tensor:
        """Return the mean of `gradient` over the workers. It is overwritten."""
        return self._add_up(gradient).div_(self.size)

    def device(self, name: str) -> str:
        """Workers on one machine each take the GPU of their local rank, unless `name` gives an index."""
        kind, index = parse_device(name)
        gpu_count = 0 if kind == "cpu" else torch.cuda.device_count()
        if gpu_count and ":" not in name:
            index = _local_rank() % gpu_count if self._owned else torch.cuda.current_device()
        on_gpu = index < gpu_count
        if self._libraries.get("cuda") == "nccl":
            self._refuse_shared_gpu(str(torch.cuda.get_device_properties(index).uuid) if on_gpu else "")
        return f"gpu:{index}" if on_gpu else name

    def _refuse_shared_gpu(self, uuid: str) -> None:
        """NCCL would fail at the first gradient, with an error that reads like a lost connection."""
        gpus = self.exchange(uuid.encode())
        for rank, gpu in enumerate(gpus):
            if gpu and gpus.index(gpu) < rank:
                raise RunError(
                    f"the workers {gpus.index(gpu)} and {rank} would share one GPU, which NCCL does not allow. "
                    "Start one worker for each GPU, or use device: cpu."
                )

    def close(self) -> None:
        if self._cpu_group is not None:
            distributed.destroy_process_group(self._cpu_group)
            self._cpu_group = None  # Frees the group, which waits for its threads to stop.
        if self._owned:
            distributed.destroy_process_group()

    def _add_up(self, tensor: Tensor) -> Tensor:
        try:
            distributed.all_reduce(tensor, group=self._cpu_group if tensor.is_cpu else None)
        except RuntimeError as error:
            # The traceback's frames refer to the group, and would keep it past `close`.
            raise self.lost(error.with_traceback(None)) from None
        return tensor


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def _meet_on_loopback() -> bool:
    address = os.environ.get("MASTER_ADDR", "")
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _stay_on_loopback() -> None:
    """If all workers are on this machine, let Gloo and NCCL listen only there, unless the user names an interface."""
    is_all_here = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE", "")
    if is_all_here or _meet_on_loopback():
        for name in {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def _loopback_store(timeout: datetime.timedelta) -> dict[str, Any]:
    """Return the arguments with which workers meet at a store that listens only on loopback, as torch's own does not.

    They are empty if the workers meet elsewhere, or if `torchrun` holds the store.
    """
    if not _meet_on_loopback() or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return {}
    address = os.environ["MASTER_ADDR"]
    port, rank, size = (int(os.environ[name]) for name in ("MASTER_PORT", "RANK", "WORLD_SIZE"))
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family).detach() if rank == 0 else None
    store = distributed.TCPStore(address, port, size, rank == 0, timeout, master_listen_fd=listener)
    return {"store": store, "rank": rank, "world_size": size}


def join(timeout: float, device: str = "auto") -> Workers:
    """Return the group that this process belongs to: the caller's, the one that `torchrun` describes, or none.

    Args:
        timeout: How many seconds an exchange may take.
        device: Where the run trains. Workers on the CPU leave the GPUs alone.
    """
    duration = datetime.timedelta(seconds=timeout)
    if distributed.is_available() and distributed.is_initialized():
        return TorchWorkers(owned=False, timeout=duration)
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return Workers()
    on_gpu = parse_device(device)[0] != "cpu" and torch.cuda.is_available()
    libraries = "cpu:gloo,cuda:nccl" if on_gpu and distributed.is_nccl_available() else "gloo"
    try:
        _stay_on_loopback()
        distributed.init_process_group(libraries, timeout=duration, **_loopback_store(duration))
        return TorchWorkers(owned=True, timeout=duration)
    except (RuntimeError, ValueError, KeyError, OSError) as error:
        raise RunError(f"WORLD_SIZE is set, but the workers did not meet: {error}") from None
