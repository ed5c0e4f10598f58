"""Tell which column plays which part."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from twinrl.core.errors import FormatError, suggest
from twinrl.core.specs.log_schema import name_key
from twinrl.offline.logs.options import LogOptions

# The first of a field's names that a log has is the one used.
USUAL_NAMES = {
    "mdp_id": "mdp_id episode_id episode episode_index trajectory_id trajectory traj_id",
    "sequence_number": "sequence_number sequence seq step step_id step_index timestep time_step t timestamp",
    "state_features": "state_features state states observation observations obs context features",
    "action": "action actions action_id action_name action_features arm item_id",
    "reward": "reward rewards click",
    "propensity": "action_probability propensity propensities propensity_score action_prob pscore "
    "probability prob",
    "possible_actions": "possible_actions available_actions legal_actions candidates "
    "possible_actions_mask action_mask",
    "time_diff": "time_diff",
    "terminal": "terminal terminals terminated terminations is_terminal done dones not_terminal",
    "truncated": "truncated truncations timeout timeouts",
    "next_state_features": "next_state_features next_state next_states next_observation next_observations "
    "next_obs new_obs",
    "next_action": "next_action next_actions next_action_features",
    "possible_next_actions": "possible_next_actions next_possible_actions next_available_actions "
    "next_legal_actions next_candidates possible_next_actions_mask next_action_mask",
}
_BOOKKEEPING = re.compile(
    r"|ds|date|datetime|metrics.*|index|unnamed\d+|indexlevel\d+|infos?|sequencenumberordinal"
)


_KEYS = {field: [name_key(name) for name in names.split()] for field, names in USUAL_NAMES.items()}


def field_of(name: str, options: LogOptions) -> str | None:
    """The field that a column of this name would be."""
    given = {name_key(column): field for field, column in options.fields if column is not None}
    return given.get(name_key(name)) or next(
        (field for field, keys in _KEYS.items() if name_key(name) in keys), None
    )


@dataclass(frozen=True)
class StateColumn:
    name: str
    """What the names of its features start with: nothing, for a column that holds the whole state."""
    column: str
    next_column: str | None


@dataclass(frozen=True)
class Roles:
    fields: dict[str, str]
    state: list[StateColumn]
    unused: list[str]


def assign(file: str, columns: Sequence[str], nested: set[str], options: LogOptions) -> Roles:
    """The part that each of a file's columns plays. `nested` are those that hold lists or maps."""
    ignored = {name_key(name) for name in options.ignore}
    usable = [column for column in columns if name_key(column) not in ignored]
    fields = _fields(file, usable, options)
    state = _state(file, usable, nested, fields, options)
    if "mdp_id" not in fields and options.fields.sequence_number is None:
        fields.pop("sequence_number", None)
    used = {*fields.values(), *(s.column for s in state), *(s.next_column for s in state)}
    return Roles(fields, state, [column for column in columns if column not in used and column.strip()])


def _find(file: str, name: str, columns: Sequence[str]) -> str | None:
    if name in columns:
        return name
    found = [column for column in columns if name_key(column) == name_key(name)]
    if len(found) > 1:
        raise FormatError(f"{file}: {found[0]!r} and {found[1]!r} both look like {name!r}. Use one spelling.")
    return found[0] if found else None


def _require(file: str, name: str, columns: Sequence[str], purpose: str) -> str:
    if (column := _find(file, name, columns)) is None:
        raise FormatError(
            f"{file}: there is no column {name!r} to use as {purpose}. {suggest(name, columns)}"
        )
    return column


def _fields(file: str, columns: Sequence[str], options: LogOptions) -> dict[str, str]:
    fields = {
        field: _require(file, name, columns, field) for field, name in options.fields if name is not None
    }
    claimed = {name_key(name) for name in (*fields.values(), *(options.features or ()))}
    for field, keys in _KEYS.items():
        if field not in fields:
            for usual in keys:
                found = [column for column in columns if name_key(column) == usual and usual not in claimed]
                if len(found) > 1:
                    raise FormatError(
                        f"{file}: {found[0]!r} and {found[1]!r} both look like {field}. Keep one."
                    )
                if found:
                    fields[field] = found[0]
                    break
    for field in ("action", "reward"):
        if field not in fields:
            raise FormatError(
                f"{file}: no column is called {field}. Name it with --field {field}=COLUMN, or under "
                f"log.fields in a config. {suggest(field, filter(None, columns))}"
            )
    return fields


def _state(
    file: str, columns: Sequence[str], nested: set[str], fields: dict[str, str], options: LogOptions
) -> list[StateColumn]:
    whole, following = fields.get("state_features"), fields.get("next_state_features")
    if options.features is None and whole is not None and (whole in nested or options.fields.state_features):
        return [StateColumn("" if whole in nested else whole, whole, following)]

    by_key = {name_key(column): column for column in columns}

    def after(column: str) -> str | None:
        if column == whole and following is not None:
            return following
        return by_key.get(f"next{name_key(column)}") or by_key.get(f"{name_key(column)}next")

    if options.features is not None:
        chosen = [_require(file, name, columns, "a feature") for name in options.features]
    else:
        taken = {*fields.values(), *map(after, filter(name_key, columns))} - {whole}
        chosen = [c for c in columns if c not in taken and not _BOOKKEEPING.fullmatch(name_key(c))]
        chosen = [c for c in chosen if field_of(c, options) in (None, "state_features") or _is_feature(c)]
        if any(map(after, chosen)):
            chosen = list(filter(after, chosen))
    state = [StateColumn(column, column, after(column)) for column in chosen]
    if lacking := [s.column for s in state if s.next_column is None and any(t.next_column for t in state)]:
        raise FormatError(f"{file}: other features have a next_ column, but {lacking[0]!r} has none.")
    return state


def _is_feature(column: str) -> bool:
    """Whether a column that lost its field to a better name is known before the decision is made."""
    return name_key(column) in ("t", "step", "timestep", "itemid")
