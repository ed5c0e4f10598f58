"""Choose how narrow each kernel of a quantised file can be, without a cost in return."""

from collections.abc import Callable, Mapping
from typing import get_args

from twinrl.core.errors import UnsupportedError
from twinrl.core.execution.backend import SMALLEST_QUANTIZED, Quantization

_NARROWEST_FIRST: tuple[Quantization, ...] = get_args(Quantization)[::-1]


def choose_widths(
    kernels: Mapping[str, int],
    wanted: Quantization,
    is_harmless: Callable[[Mapping[str, Quantization]], bool],
) -> dict[str, Quantization]:
    """Return the type of each kernel that is narrowed. The largest come first, since they save the most.

    Args:
        kernels: The number of entries of each kernel that can be narrowed, by name.
        wanted: The narrowest type to try.
        is_harmless: Tries a file in which some kernels have these types.

    Raises:
        UnsupportedError: If no kernel can be narrowed.
    """
    if not kernels:
        raise UnsupportedError(
            f"there is nothing to quantise: this model has no kernel of {SMALLEST_QUANTIZED:,} entries or more. "
            "Leave quantize out."
        )
    if is_harmless(all_narrow := dict.fromkeys(kernels, wanted)):
        return all_narrow
    widths: dict[str, Quantization] = {}
    for name in sorted(kernels, key=lambda name: -kernels[name]):
        for width in _NARROWEST_FIRST[_NARROWEST_FIRST.index(wanted) :]:
            trial = widths | {name: width}
            if trial != all_narrow and is_harmless(trial):
                widths = trial
                break
    if not widths:
        raise UnsupportedError(
            "quantising any one kernel makes this policy act worse, even to 16 bits. Nothing was written. "
            "Leave quantize out."
        )
    return widths
