"""Read actions, and the sets that they were chosen from."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from twinrl.core.specs.log_schema import MISSING
from twinrl.offline.logs.cells import Cells, is_list, is_map, is_text
from twinrl.offline.logs.discrete_actions import read_discrete
from twinrl.offline.logs.features import FeatureReader
from twinrl.offline.logs.log import Choices
from twinrl.offline.logs.options import LogOptions


def read_actions(
    fields: Mapping[str, Cells], paired: bool, typed: bool, options: LogOptions
) -> tuple[Choices, dict[str, Any]]:
    """The choices in every state, and their part of the schema. `paired` rows have a next state each."""
    action = fields["action"]
    nothing = action.having(pa.nulls(len(action.values)))
    taken = [action, *([fields.get("next_action", nothing)] * paired)]
    offered = [
        fields.get(name, nothing) for name in ("possible_actions", "possible_next_actions")[: 1 + paired]
    ]
    if not any(len(cells.items()[0].values) for cells in offered):
        offered = []
    if not action.present().any():
        raise action.error(0, "no row has an action.")
    form = _form(action, offered, options)
    if form in ("name", "one_hot"):
        choices, schema = read_discrete(taken, offered, typed, options)
    else:
        choices, schema = _read_parametric(taken, offered, options)
    if (choices.taken[: len(action.values)] < 0).all():  # Empty lists and maps are no actions either.
        raise action.error(0, "no row has an action.")
    return choices, {"action_form": form, **schema}


def _form(action: Cells, offered: list[Cells], options: LogOptions) -> str:
    kind = action.values.type
    if is_map(kind):
        return "map"
    if is_list(kind):
        sets = [items for cells in offered if is_list((items := cells.items()[0]).values.type)]
        return "one_hot" if not options.continuous and all(map(_is_one_hot, [action, *sets])) else "list"
    if options.continuous is not None or options.actions is not None:
        return "number" if options.continuous else "name"
    if not (is_text(kind) or pa.types.is_floating(kind)):
        return "name"
    numbers, other = action.having(action.values.unique()).parse() if is_text(kind) else action.parse()
    whole = np.isnan(numbers) | (numbers == np.round(numbers))
    return "name" if other.sum() * 2 >= len(other) or whole.all() else "number"


def _is_one_hot(cells: Cells) -> bool:
    items, lengths = cells.items()
    sizes = np.unique(lengths[lengths > 0])
    if pa.types.is_nested(items.values.type) or len(sizes) != 1 or sizes[0] < 2:
        return False
    rows = items.parse()[0].reshape(-1, sizes[0])
    return bool(((rows == 0) | (rows == 1)).all() and (rows.sum(axis=1) == 1).all())


def _read_parametric(
    taken: list[Cells], offered: list[Cells], options: LogOptions
) -> tuple[Choices, dict[str, Any]]:
    lists = [cells.items() for cells in offered]
    reader = FeatureReader(options.categorical, options.ignore)
    parts = [*taken, *(items for items, _ in lists)]
    features, matrix, images = reader.finish(
        [reader.read([("", cells)], len(cells.values)) for cells in parts]
    )
    if images or not features:
        raise taken[0].error(0, "an action is a name, a number, a list of numbers or a map of features.")
    rows = len(taken[0].values)
    states = rows * len(taken)
    acted = ~np.isnan(matrix[:states]).all(axis=1)
    numeric = [feature.categories is None for feature in features]
    matrix[np.isnan(matrix) & numeric] = 0.0  # A sparse map leaves its zeros out.
    matrix[np.isnan(matrix)] = MISSING  # Unlike a NaN it equals itself, so an action matches its candidate.
    vectors, schema = matrix[:states], {"action_features": features}
    if not offered:
        return Choices(np.where(acted, 0, -1), vectors=vectors), schema
    counts = np.concatenate([np.maximum(lengths, 0) for _, lengths in lists])
    choices = Choices(
        np.where(acted, 0, -1), None, vectors, matrix, states + counts.cumsum() - counts, counts
    )
    listed = np.flatnonzero(acted & (counts > 0))
    choices.taken[listed] = choices.places(listed)
    for cells, missing in zip(taken, np.split(acted & (choices.taken < 0), len(taken)), strict=True):
        cells.refuse(missing, "{} is not among the possible actions.")
    if len(lists) > 1:
        unlisted = np.flatnonzero(lists[1][1] < 0)
        choices.borrow(unlisted + rows, unlisted)
    return choices, schema
