"""One raw record's features as a vector, named as a log's reader names them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from twinrl.core.errors import InputError
from twinrl.core.ops import Array
from twinrl.core.spaces.tree import MAX_DEPTH
from twinrl.core.spaces.written_numbers import BLANKS, TRUTHS, standard
from twinrl.core.specs.log_schema import (
    MISSING,
    UNSEEN,
    Feature,
    Image,
    category_text,
    feature_path,
    name_key,
)


def is_blank(value: Any) -> bool:
    """Whether `value` is how a record or a data frame leaves a cell empty."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (not is_sequence(value) and str(value) in ("nan", "<NA>", "NaT"))


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


class RecordReader:
    """Reads maps by name, and lists by name or else by position. `absent` is a number that is left out."""

    def __init__(
        self,
        features: Sequence[Feature],
        images: Sequence[Image] = (),
        absent: float = MISSING,
        decimal: str = ".",
    ) -> None:
        self.names = [feature.name for feature in features]
        self._images = {image.name: image for image in images}
        self._codes = [
            f.categories and {text: code for code, text in enumerate(f.categories)} for f in features
        ]
        self.numeric = not any(self._codes)
        self._absent, self._decimal = absent, decimal
        self._known = {*self.names, *self._images}
        self._by_key = {name_key(name): name for name in (*self.names, *self._images)}

    def read(self, record: Any, what: str) -> tuple[Array, dict[str, Array]]:
        """The features, and the images by their keys in an observation."""
        if isinstance(record, np.ndarray) and record.shape == (len(self.names),) and self.plain(record):
            return self.numbers(record), {}
        values = dict(self._leaves(record, "", 0))
        if not isinstance(record, Mapping):
            if len(values) != len(self.names) + len(self._images):
                raise InputError(
                    f"{what}: expected the features {self._listing()}; got {len(values)} values."
                )
            if values.keys() != self._known:
                values = dict(zip([*self.names, *self._images], values.values(), strict=True))
        elif not self._known <= values.keys():
            values = self._respelled(values)
            if values and self.names and self._known.isdisjoint(values):
                raise InputError(
                    f"{what}: has none of the features {self._listing()}; got {list(values)[:10]}."
                )
        vector = [
            self._value(values.get(n), codes, what, n)
            for n, codes in zip(self.names, self._codes, strict=True)
        ]
        images = {
            image.part: self._image(values.get(name), image, what) for name, image in self._images.items()
        }
        return np.array(vector, np.float32), images

    def _respelled(self, values: dict[str, Any]) -> dict[str, Any]:
        """Under the log's own spelling of each name, so that `Age` does not leave `age` missing."""
        others = {name: x for name, x in values.items() if name not in self._known}
        return {self._by_key.get(name_key(name), name): x for name, x in others.items()} | values

    def plain(self, array: Array) -> bool:
        """Whether `array` needs no more than `numbers`."""
        return self.numeric and not self._images and array.dtype.kind in "fiub"

    def numbers(self, array: Array) -> Array:
        return np.where(np.isnan(array), self._absent, array) if array.dtype.kind == "f" else array

    def write(self, vector: Sequence[float]) -> dict[str, Any]:
        """The inverse of `read`, as a map."""
        entries = zip(self.names, self._codes, vector, strict=True)
        return {
            name: list(codes)[int(x)] if codes else x for name, codes, x in entries if not codes or x >= 0
        }

    def _listing(self) -> str:
        names = [*self.names, *(name or "an image" for name in self._images)]
        return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")

    def _leaves(self, value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
        if depth > MAX_DEPTH:
            raise InputError(f"the record is nested more than {MAX_DEPTH} levels deep, which is the limit.")
        if isinstance(value, Mapping) or (is_sequence(value) and name not in self._images):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._leaves(item, feature_path(name, key), depth + 1)
        else:
            yield name, value

    def _value(self, value: Any, codes: Any, what: str, name: str) -> float:
        if is_blank(value):
            return MISSING if codes else self._absent
        text = category_text(value)
        if isinstance(value, str) and not (codes and text in codes):
            text = value = category_text(standard(text, self._decimal))
        if codes:
            return float(codes.get(text, UNSEEN))
        if text.lower() in BLANKS:
            return self._absent
        try:
            number = TRUTHS[text.lower()] if text.lower() in TRUTHS else float(value)
        except (TypeError, ValueError, OverflowError):
            number = np.nan
        if not abs(number) <= -MISSING:
            raise InputError(f"{what}: {name}: expected a finite number, got {value!r:.60}.")
        return number

    def _image(self, value: Any, image: Image, what: str) -> Array:
        try:
            pixels = np.asarray(value, np.float32)
        except (TypeError, ValueError):
            pixels = np.zeros(0, np.float32)
        if (*pixels.shape, 1)[: max(pixels.ndim, 3)] != image.shape:
            raise InputError(
                f"{what}: {image.part}: expected an image of shape {image.shape}, got {pixels.shape}."
            )
        return pixels.reshape(image.shape)
