"""Choose JAX's device."""

import jax

from twinrl.core.errors import RunError
from twinrl.core.execution.runtime import DeviceLike, parse_device


def find_device(device: DeviceLike) -> jax.Device:
    """Return JAX's device for `cpu`, `gpu`, `gpu:N` or `auto`."""
    kind, index = parse_device(device)
    gpus = [] if kind == "cpu" else [each for each in jax.local_devices() if each.platform == "gpu"]
    if kind == "gpu" and index >= len(gpus):
        raise RunError(f"device {device}: JAX sees {len(gpus)} GPUs. Use cpu, or auto to fall back to it.")
    return gpus[index] if gpus else jax.local_devices(backend="cpu")[0]


def device_name(device: jax.Device) -> str:
    """Return `cpu`, or a name such as `gpu:0`."""
    return "cpu" if device.platform == "cpu" else f"{device.platform}:{device.local_hardware_id}"
