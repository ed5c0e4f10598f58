"""Choose torch's device."""

import contextlib
from collections.abc import Iterator

import torch

from twinrl.core.errors import RunError
from twinrl.core.execution.runtime import DeviceLike, parse_device


def find_device(device: DeviceLike) -> str:
    """Return torch's name for `cpu`, `gpu`, `gpu:N` or `auto`."""
    kind, index = parse_device(device)
    gpu_count = 0 if kind == "cpu" else torch.cuda.device_count()
    if kind == "gpu" and index >= gpu_count:
        raise RunError(f"device {device}: torch sees {gpu_count} GPUs. Use cpu, or auto to fall back to it.")
    return f"cuda:{index}" if gpu_count else "cpu"


@contextlib.contextmanager
def seeded_on(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore them afterwards."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        yield
