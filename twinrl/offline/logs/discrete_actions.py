"""Actions from a fixed set: indices, names or one-hot vectors; offered as lists or as masks."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from twinrl.core.errors import FormatError
from twinrl.core.ops import Array
from twinrl.core.spaces.written_numbers import BLANKS
from twinrl.core.specs.log_schema import ActionName, category_text, name_key
from twinrl.offline.logs.cells import Cells, is_list, is_text
from twinrl.offline.logs.features import natural_key
from twinrl.offline.logs.log import Choices
from twinrl.offline.logs.options import LogOptions

MAX_ACTIONS = 100_000
_WHOLE = re.compile(r"[-+]?\d{1,30}(\.0*)?")


@dataclass(frozen=True)
class _Labels:
    """A column of actions as its distinct texts, and each row's place among them; -1 for no action."""

    cells: Cells
    texts: list[str]
    codes: Array

    def indices(self, index: dict[str, int]) -> Array:
        found = np.array([*(index.get(text, -2) for text in self.texts), -1], np.int32)[self.codes]
        self.cells.refuse(found == -2, f"{{}} is not among the actions: {', '.join(list(index)[:20])}.")
        return np.asarray(found)


def read_discrete(
    taken: list[Cells], offered: list[Cells], typed: bool, options: LogOptions
) -> tuple[Choices, dict[str, Any]]:
    lists = [cells.items() for cells in offered]
    as_mask = _are_masks(lists)
    labels = [_labels(cells, typed) for cells in taken]
    listed = [] if as_mask else [_labels(items, typed) for items, _ in lists]
    one_hot = is_list(taken[0].values.type)
    width = (
        max(int(n.max()) for _, n in (lists if as_mask else [taken[0].items()])) if as_mask or one_hot else 0
    )
    numeric = not (typed and is_text(taken[0].values.type))
    names: list[ActionName] = list(options.actions or _names([*labels, *listed], width))
    names = _as_values(names) if numeric else names
    if width and width != len(names):
        raise taken[0].error(
            0, f"the masks or one-hot vectors have {width} places, for {len(names)} actions."
        )
    index = {category_text(name): place for place, name in enumerate(names)}
    if len(index) < len(names):
        raise FormatError("log.actions: an action is given twice.")
    # An index or a one-hot vector stands for the name at that place.
    positional = {str(place): place for place in range(len(names))}
    if one_hot:
        index |= positional
    elif numeric and not any(map(_WHOLE.fullmatch, index)):
        index = positional | index
    chosen = [label.indices(index) for label in labels]
    masks = None
    if offered:
        entries = (
            [items.flags() for items, _ in lists] if as_mask else [each.indices(index) for each in listed]
        )
        sets = [
            _masks(e, lengths, len(names), as_mask) for e, (_, lengths) in zip(entries, lists, strict=True)
        ]
        for cells, actions, allowed in zip(taken, chosen, sets, strict=True):
            # An empty set marks an episode's end; whether it may stand there is checked with the episodes.
            wrong = (actions >= 0) & ~allowed[np.arange(len(actions)), actions] & allowed.any(axis=1)
            cells.refuse(wrong, "{} is not among the possible actions.")
        masks = np.concatenate(sets)
    return Choices(np.concatenate(chosen), masks), {"actions": names, "possible_as_mask": as_mask}


def _labels(cells: Cells, typed: bool) -> _Labels:
    if is_list(cells.values.type):
        items, lengths = cells.items()
        size, codes = max(int(lengths.max(initial=1)), 1), np.full(len(lengths), -1)
        cells.refuse((lengths > 0) & (lengths != size), f"expected a one-hot vector of {size}, got {{}}.")
        rows = items.flags().reshape(-1, size)
        codes[lengths > 0] = np.where(rows.any(axis=1), rows.argmax(axis=1), -1)
        return _Labels(cells, list(map(str, range(size))), codes)
    direct = pa.types.is_integer(cells.values.type)
    encoded = (cells.values if direct else cells.text()).dictionary_encode()
    if len(encoded.dictionary) > MAX_ACTIONS:
        raise cells.error(
            0, f"over the limit of {MAX_ACTIONS:,} discrete actions. Describe them by features."
        )
    texts, codes = (
        list(map(category_text, encoded.dictionary.to_pylist())),
        encoded.indices.fill_null(-1).to_numpy(),
    )
    whole = np.array([bool(_WHOLE.fullmatch(text)) for text in texts], bool)
    if not typed and whole[codes[codes >= 0]].sum() * 10 > 9 * (codes >= 0).sum():
        blank = np.array([*(text.lower() in BLANKS for text in texts), True])
        cells.refuse(
            ~np.append(whole, True)[codes] & ~blank[codes], "expected a number as in other rows, got {}."
        )
        texts = [str(int(text.partition(".")[0])) for text in np.array(texts)[whole]]
        codes = np.where(blank[codes], -1, (whole.cumsum() - 1)[codes])
    return _Labels(cells, texts, codes)


def _are_masks(lists: list[tuple[Cells, Array]]) -> bool:
    """Lists of 0 and 1 are masks when an entry repeats, since a list of actions names each once."""
    lists = [(items, lengths) for items, lengths in lists if len(items.values)]
    if not lists or any(pa.types.is_nested(items.values.type) for items, _ in lists):
        return False
    values = [items.having(items.values.unique()).parse()[0] for items, _ in lists]
    if not np.isin(np.concatenate(values), (0, 1)).all():
        return False
    size = max(int(lengths.max()) for _, lengths in lists)
    declared = any(pa.types.is_boolean(i.values.type) or name_key(i.name).endswith("mask") for i, _ in lists)
    if not (declared or size > 2):
        pairs = [(i.flags(), np.maximum(n, 0).cumsum()[n == 2]) for i, n in lists]
        if not any((flags[ends - 1] == flags[ends - 2]).any() for flags, ends in pairs):
            return False
    for items, lengths in lists:
        if (uneven := (lengths > 0) & (lengths != size)).any():
            first = np.maximum(lengths, 0)[: uneven.argmax()].sum()
            raise items.error(first, f"a mask of {lengths[uneven][0]} places, but others have {size}.")
    return True


def _are_whole(texts: list[str]) -> bool:
    return all(re.fullmatch(r"0|-?[1-9]\d{0,30}", text) for text in texts)


def _as_values(names: list[ActionName]) -> list[ActionName]:
    """As whole numbers or truth values, if they all are, so that a model answers as the log is read."""
    texts = list(map(category_text, names))
    if _are_whole(texts):
        return list(map(int, texts))
    return [text == "true" for text in texts] if set(texts) <= {"true", "false"} else names


def _names(labels: list[_Labels], width: int) -> list[str]:
    texts = sorted({text for label in labels for text in label.texts}, key=natural_key)
    if _are_whole(texts):
        return list(map(str, range(width))) if width else sorted(texts, key=int)
    first = labels[0]
    if width:
        raise first.cells.error(
            0, "masks do not say which name has which place. List the names with --actions."
        )
    _refuse_lookalikes(texts, labels)
    return texts


def _refuse_lookalikes(texts: list[str], labels: list[_Labels]) -> None:
    """`Send`, `send` and `send.` are more likely one action typed three ways than three actions."""
    seen: dict[str, str] = {}
    for text in texts:
        if (
            other := seen.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)
        ) != text:
            uses = [
                (label.codes == label.texts.index(spelling), label.cells)
                for label in labels
                for spelling in (text, other)
                if spelling in label.texts
            ]
            rows, cells = min(uses, key=lambda use: use[0].sum())
            cells.refuse(rows, f"{text!r} and {other!r} look alike. Mend one, or list both with --actions.")


def _masks(entries: Array, lengths: Array, count: int, as_mask: bool) -> Array:
    """A row with no list allows every action; an empty list allows none."""
    masks = np.zeros((len(lengths), count), bool)
    if as_mask:
        masks[lengths > 0] = entries.reshape(-1, count)
    else:
        rows = np.repeat(np.arange(len(lengths), dtype=np.int32), np.maximum(lengths, 0))
        masks[rows[entries >= 0], entries[entries >= 0]] = True
    masks[lengths < 0] = True
    return masks
