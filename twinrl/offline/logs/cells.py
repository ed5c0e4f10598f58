"""One column of a log, with the means to say where a bad cell is."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from twinrl.core.errors import FormatError
from twinrl.core.ops import Array
from twinrl.core.spaces.written_numbers import BLANKS, TRUTHS

Locate = Callable[[int], str]
"""From a row's position to its place for a person, such as `log.csv: line 7`."""

LARGEST = 1e38
"""Models compute in float32, which holds little more."""
NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"


def is_text(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_map(kind: Any) -> bool:
    return bool(pa.types.is_struct(kind) or pa.types.is_map(kind))


def plain(values: Any) -> Any:
    """One contiguous array of an ordinary type: no dictionary, no extension, no view."""
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if isinstance(values, pa.FixedShapeTensorArray):
        return from_numpy(values.to_numpy_ndarray())
    if isinstance(values, pa.ExtensionArray):
        return plain(values.storage)
    if pa.types.is_dictionary(values.type):
        return plain(values.dictionary_decode())
    return values.cast(pa.string()) if pa.types.is_string_view(values.type) else values


def from_numpy(array: Array) -> Any:
    """An array of any rank as nested lists, without a copy."""
    values = pa.array(array.reshape(-1), from_pandas=True)
    for size in reversed(array.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def to_mask(values: Any) -> Array:
    return np.asarray(values.fill_null(False).to_numpy(zero_copy_only=False))


@dataclass(frozen=True)
class Cells:
    values: Any
    name: str
    locate: Locate

    def error(self, row: int, cause: str) -> FormatError:
        return FormatError(f"{self.locate(int(row))}: {self.name}: {cause}")

    def refuse(self, bad: Array, cause: str) -> None:
        """Raise at the first row that is `bad`. A `{}` in `cause` stands for its value."""
        if bad.any():
            row, others = int(bad.argmax()), int(bad.sum()) - 1
            value = self.values[row].as_py()
            shown = "no value" if value is None else f"{value!r:.80}"
            more = f" ({others:,} more like it.)" if others else ""
            raise self.error(row, cause.replace("{}", shown, 1) + more)

    def having(self, values: Any, name: str | None = None) -> Self:
        return replace(self, values=plain(values), name=name or self.name)

    def text(self) -> Any:
        """The cells as trimmed text; an empty one is null."""
        if pa.types.is_nested(self.values.type):
            self.refuse(to_mask(self.values.is_valid()), "expected a single value, got {}.")
            return pa.nulls(len(self.values), pa.string())
        values = self.values
        if pa.types.is_floating(values.type):
            values = pc.if_else(pc.is_nan(values), None, values)
        try:
            trimmed = pc.utf8_trim_whitespace(values.cast(pa.string()))
        except pa.ArrowException:
            raise self.error(
                0, f"values of the type {values.type} cannot be read. Ignore the column."
            ) from None
        return pc.if_else(pc.equal(trimmed, ""), None, trimmed)

    def present(self) -> Array:
        values = self.text() if is_text(self.values.type) else self.values
        return ~to_mask(values.is_null(nan_is_null=True))

    def parse(self) -> tuple[Array, Array]:
        """The cells as floats, NaN where there is no number; and which of them hold something else."""
        values, none = self.values, np.zeros(len(self.values), bool)
        if pa.types.is_temporal(values.type):
            return self._seconds(), none
        if not (is_text(values.type) or pa.types.is_nested(values.type) or pa.types.is_binary(values.type)):
            return _floats(values), none
        text = self.text()
        try:
            return _floats(text), none
        except pa.ArrowInvalid:
            text = pc.utf8_lower(text)
        for word, number in TRUTHS.items():
            text = pc.if_else(pc.equal(text, word), str(number), text)
        numeric = pc.match_substring_regex(text, NUMBER)
        other = to_mask(pc.invert(numeric)) & ~to_mask(pc.is_in(text, pa.array(BLANKS)))
        return _floats(pc.if_else(numeric, text, None)), other

    def numbers(self, required: Array | bool = False) -> Array:
        """Finite floats, or NaN in the empty cells that are not `required`."""
        numbers, other = self.parse()
        self.refuse(other | np.isinf(numbers) | (np.isnan(numbers) & required), "expected a number, got {}.")
        self.refuse(np.abs(numbers) > LARGEST, "{} is over the limit of 1e38.")
        return numbers

    def flags(self) -> Array:
        """True where a cell says so. An empty one does not."""
        numbers, other = self.parse()
        valid = np.isnan(numbers) | (numbers == 0) | (numbers == 1)
        self.refuse(other | ~valid, "expected true or false, got {}.")
        return np.asarray(numbers == 1)

    def items(self) -> tuple["Cells", Array]:
        """The entries of every list, end to end, and each list's length; -1 where there is no list."""
        if not is_list(self.values.type):
            self.refuse(self.present(), "expected a list, got {}.")
            return self.having(pa.nulls(0)), np.full(len(self.values), -1)
        lengths = pc.list_value_length(self.values).fill_null(-1).to_numpy()

        def locate(item: int) -> str:
            return self.locate(int(np.searchsorted(np.maximum(lengths, 0).cumsum(), item, side="right")))

        return Cells(plain(self.values.flatten()), self.name, locate), lengths

    def _seconds(self) -> Array:
        values = self.values
        if pa.types.is_date(values.type):
            values = values.cast(pa.timestamp("s"))
        ticks = values.cast(pa.int64() if values.type.bit_width == 64 else pa.int32())
        return _floats(ticks) / {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[values.type.unit]


def _floats(values: Any) -> Array:
    return np.asarray(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
