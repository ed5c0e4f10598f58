"""One raw record's features as a vector, named as a log's reader names them."""

import datetime
import difflib
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from twinrl.core.errors import InputError
from twinrl.core.ops import Array
from twinrl.core.preprocessors.scale_features import MISSING
from twinrl.core.spaces.tree import MAX_DEPTH
from twinrl.records.log_schema import UNSEEN, Feature, Image, LogSchema, feature_path, name_key
from twinrl.records.printed_values import PRINTED_VALUE, parse_printed
from twinrl.records.text_values import KnownLabels, read_label, read_number


def is_blank(value: Any) -> bool:
    """Return whether `value` is how a record or a data frame leaves a cell empty."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (not is_sequence(value) and str(value) in ("nan", "<NA>", "NaT"))


def is_sequence(value: Any) -> bool:
    """Return whether `value` is a list, a tuple, or an array or tensor with at least one axis."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def index_columns(frame: Any) -> dict[Any, Any]:
    """Return the named levels of a pandas frame's index, as columns. A real column of the same name wins."""
    return {
        name: frame.index.get_level_values(level).to_series(index=frame.index)
        for level, name in enumerate(frame.index.names)
        if name is not None and name not in frame.columns
    }


def _parse_if_printed(text: str, what: str) -> Any:
    """Return the list or map that `text` spells out, or else the text itself."""
    if not re.match(PRINTED_VALUE, text.strip()):
        return text
    try:
        return parse_printed(text.strip())
    except ValueError:
        raise InputError(f"{what}: expected a list or a map, got {text!r:.60}.") from None


def _number(value: Any, decimal: str) -> float | None:
    """Return a single value as a number, or None if it is none. A duration is in seconds."""
    if isinstance(value, str):
        return read_number(value, decimal)
    if isinstance(value, np.timedelta64):
        return float(value / np.timedelta64(1, "s"))
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


@functools.lru_cache(maxsize=1024)
def _lookalikes(key: str, names: tuple[str, ...]) -> list[str]:
    """Return the `names` that `key` could be a misspelling of. Another number, as in `x2` for `x1`, is none."""
    written = name_key(key)
    stem = re.sub(r"\d+", "0", written)
    others = {name_key(name): name for name in names if re.sub(r"\d+", "0", name_key(name)) != stem}
    one_wrong_letter = 1 - 1 / max(len(written), 2)
    return [
        others[each]
        for each in difflib.get_close_matches(written, others, cutoff=min(one_wrong_letter - 0.01, 0.75))
    ]


class RecordReader:
    """Reads maps by name, and lists by name or else by position.

    Args:
        schema: the model's schema.
        features: the features of its states or of its actions, in the order of their vector.
        images: the images beside them.
        absent: the value of a number that a record leaves out.
    """

    def __init__(
        self,
        schema: LogSchema,
        features: Sequence[Feature],
        images: Sequence[Image] = (),
        absent: float = MISSING,
    ) -> None:
        self._schema = schema
        self.names = [feature.name for feature in features]
        self._images = {image.name: image for image in images}
        self._labels = [KnownLabels(feature.categories or ()) for feature in features]
        self.numeric = not any(labels.codes for labels in self._labels)
        self._absent = absent
        self._known = {*self.names, *self._images}
        self._by_key = {name_key(name): name for name in (*self.names, *self._images)}
        parents = {name[: dot.start()] for name in self._known for dot in re.finditer(r"\.", name)}
        self._containers = {"", *parents, *self._images} - set(self.names)
        """The names under which a record holds a list or a map."""

    def read(self, record: Any, what: str) -> tuple[Array, dict[str, Array]]:
        """Read one record.

        Args:
            record: A map, a list, an array or a single value. Maps and lists may nest.
            what: What an error calls the record.

        Returns:
            The features `[features]`, and each image `[height, width, channels]` by its key in an observation.
        """
        if self._is_feature_vector(record):
            if record.dtype.kind == "f":
                record = np.where(np.isnan(record), self._absent, record)
            return record, {}

        values = self._values_by_name(record, what)
        vector = [
            self._feature_value(values.get(name), labels, what, name)
            for name, labels in zip(self.names, self._labels, strict=True)
        ]
        images = {
            image.part: self._image(values.get(name), image, what) for name, image in self._images.items()
        }
        return np.array(vector, np.float32), images

    def _is_feature_vector(self, record: object) -> bool:
        """Return whether `record` is already an array with one number for each feature."""
        if not isinstance(record, np.ndarray) or record.shape != (len(self.names),):
            return False
        return self.numeric and not self._images and record.dtype.kind in "fiub"

    def _values_by_name(self, record: Any, what: str) -> dict[str, Any]:
        """Return a record's values under the names of the model's features and images."""
        values = dict(self._flatten(record, "", 0))
        if not isinstance(record, Mapping):
            if len(values) != len(self.names) + len(self._images):
                raise InputError(
                    f"{what}: expected the features {self._listing()}; got {len(values)} values."
                )
            if values.keys() != self._known:  # They are then taken by position.
                values = dict(zip([*self.names, *self._images], values.values(), strict=True))
        elif not self._known <= values.keys():
            values = self._respelled(values)
            self._refuse_misspellings(values, what)
            if values and self.names and self._known.isdisjoint(values):
                raise InputError(
                    f"{what}: has none of the features {self._listing()}; got {list(values)[:10]}."
                )
        return values

    def _respelled(self, values: dict[str, Any]) -> dict[str, Any]:
        """Add each value under the log's own spelling of its name, so that `Age` does not leave `age` missing."""
        others = {name: x for name, x in values.items() if name not in self._known}
        return {self._by_key.get(name_key(name), name): x for name, x in others.items()} | values

    def _refuse_misspellings(self, values: dict[str, Any], what: str) -> None:
        """Refuse a key that the model does not read, if it looks like a feature that the record leaves out."""
        for key in values.keys() - self._known:
            for name in _lookalikes(key, tuple(self.names)):
                if name not in values:
                    raise InputError(
                        f"{what}: there is no feature {key!r}. Did you mean {name!r}? "
                        "If that is missing, give it as None."
                    )

    def write(self, vector: Sequence[float]) -> dict[str, Any]:
        """Return the features `[features]` as a map: the inverse of `read`. A missing category is left out."""
        record: dict[str, Any] = {}
        for name, labels, value in zip(self.names, self._labels, vector, strict=True):
            if not labels.codes:
                record[name] = value
            elif value >= 0:
                record[name] = list(labels.codes)[int(value)]
        return record

    def _listing(self) -> str:
        names = [*self.names, *(name or "an image" for name in self._images)]
        return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")

    def _flatten(self, value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
        """Yield each single value or image inside `value`, with its dotted name."""
        if depth > MAX_DEPTH:
            raise InputError(f"the record is nested more than {MAX_DEPTH} levels deep, which is the limit.")
        if isinstance(value, str) and name in self._containers:
            is_lone_category = not name and len(self._known) == 1 and not self.numeric
            if not is_lone_category:
                value = _parse_if_printed(value, name or "obs")
        if isinstance(value, Mapping) or (is_sequence(value) and name not in self._images):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            for key, item in items:
                yield from self._flatten(item, feature_path(name, key), depth + 1)
        else:
            yield name, value

    def _feature_value(self, value: Any, labels: KnownLabels, what: str, name: str) -> float:
        """Return one feature as a number: its category's code if it has `labels`, or else its own value."""
        codes = labels.codes
        if is_blank(value):
            return MISSING if codes else self._absent
        if codes:
            return float(codes.get(labels.match(read_label(value, codes, self._schema)), UNSEEN))
        number = _number(value, self._schema.decimal)
        if number is None or abs(number) > -MISSING:
            raise InputError(f"{what}: {name}: expected a finite number, got {value!r:.60}.")
        return self._absent if math.isnan(number) else number

    def _image(self, value: Any, image: Image, what: str) -> Array:
        try:
            pixels = np.asarray(value, np.float32)
        except (TypeError, ValueError):
            pixels = np.zeros(0, np.float32)
        shape = (*pixels.shape, 1) if pixels.ndim < 3 else pixels.shape  # A grey image may lack its channel.
        if shape != image.shape:
            raise InputError(
                f"{what}: {image.part}: expected an image of shape {image.shape}, got {pixels.shape}."
            )
        return pixels.reshape(image.shape)
