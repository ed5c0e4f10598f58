"""Tell from their names which columns are a log's fields, and which make up its state."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from twinrl.core.errors import FormatError, suggest
from twinrl.logs.context import ReadContext
from twinrl.records.log_schema import name_key

# The first of a field's names that a log has is the one used.
USUAL_NAMES = {
    "mdp_id": "mdp_id episode_id episode episode_index trajectory_id trajectory traj_id eps_id ep_id",
    "sequence_number": "sequence_number sequence seq step step_id step_index timestep time_step t timestamp",
    "state_features": "state_features state states observation observations obs context features",
    "action": "action actions action_id action_name action_features arm item_id",
    "reward": "reward rewards click",
    "propensity": "action_probability propensity propensities propensity_score action_prob pscore "
    "probability prob",
    "possible_actions": "possible_actions available_actions legal_actions candidates "
    "possible_actions_mask action_mask",
    "time_diff": "time_diff",
    "terminal": "terminal terminals terminated terminations is_terminal terminateds is_terminated "
    "done dones not_terminal",
    "truncated": "truncated truncations timeout timeouts truncateds is_truncated",
    "next_state_features": "next_state_features next_state next_states next_observation next_observations "
    "next_obs new_obs",
    "next_action": "next_action next_actions next_action_features",
    "possible_next_actions": "possible_next_actions next_possible_actions next_available_actions "
    "next_legal_actions next_candidates possible_next_actions_mask next_action_mask",
}
STATE_FIELDS = ("state_features", "next_state_features")
LABEL_FIELDS = ("mdp_id", "action", "next_action")
POSSIBLE_FIELDS = ("possible_actions", "possible_next_actions")

# Names are compared by their `name_key`.
_USUAL_KEYS = {field: [name_key(name) for name in names.split()] for field, names in USUAL_NAMES.items()}
_EPISODE_FIELDS = ("mdp_id", "terminal", "truncated")
_KNOWN_BEFORE_THE_DECISION = ("t", "step", "timestep", "itemid")
"""A column of such a name is a feature if another column has taken its field."""
_BOOKKEEPING = re.compile(
    r"|ds|date|datetime|metrics.*|index|unnamed\d+|indexlevel\d+|infos?|sequencenumberordinal"
)


def is_bookkeeping(column: str) -> bool:
    """Whether a column of this name is no feature unless the options ask for it."""
    return bool(_BOOKKEEPING.fullmatch(name_key(column)))


@dataclass(frozen=True)
class StateColumn:
    """A column of the state, and the column that holds the same for the next state."""

    prefix: str
    """What the names of its features start with. Empty for a column that holds the whole state."""
    column: str
    next_column: str | None


@dataclass(frozen=True)
class ColumnRoles:
    """What each column of one file is used for."""

    fields: dict[str, str]
    """The column of each field."""
    state: list[StateColumn]
    unused: list[str]

    @property
    def state_field(self) -> str | None:
        """The column that holds the whole state as a list or a map, if there is one."""
        return self.state[0].column if len(self.state) == 1 and not self.state[0].prefix else None


class FieldNames:
    """Matches column names to fields, by the options and then by the usual names."""

    def __init__(self, context: ReadContext) -> None:
        self._context = context
        self._options = context.options
        # A column that the model reads as a feature stays one, though its name could mark episodes.
        self._features = {
            key for field in _EPISODE_FIELDS for key in _USUAL_KEYS[field]
        } & context.model_feature_keys
        self._field_of_key = {
            key: field for field, keys in _USUAL_KEYS.items() for key in keys if key not in self._features
        }
        self._field_of_key |= {
            name_key(name): field for field, name in self._options.fields if name is not None
        }

    def field_of(self, column: str) -> str | None:
        """Return the field that a column of this name would be."""
        return self._field_of_key.get(name_key(column))

    def assign(self, file: str, columns: Sequence[str], nested: set[str]) -> ColumnRoles:
        """Give each of a file's `columns` its role. `nested` are those that hold lists or maps."""
        usable = [column for column in columns if not self._context.is_ignored(column)]
        fields = self._fields(file, usable)
        state = self._state(file, usable, nested, fields)
        if "mdp_id" not in fields and self._options.fields.sequence_number is None:
            fields.pop("sequence_number", None)
        used = {*fields.values(), *(part.column for part in state), *(part.next_column for part in state)}
        unused = [column.strip() or "one with no name" for column in columns if column not in used]
        return ColumnRoles(fields, state, unused)

    def _fields(self, file: str, columns: Sequence[str]) -> dict[str, str]:
        given = {field: name for field, name in self._options.fields if name is not None}
        fields = {field: _require(file, name, columns, field) for field, name in given.items()}
        claimed = {name_key(name) for name in (*fields.values(), *(self._options.features or ()))}
        by_key: dict[str, list[str]] = {}
        for column in columns:
            by_key.setdefault(name_key(column), []).append(column)
        available = by_key.keys() - claimed - self._features

        for field, keys in _USUAL_KEYS.items():
            found = next((by_key[key] for key in keys if key in available), None)
            if field in fields or found is None:
                continue
            if len(found) > 1:
                raise FormatError(f"{file}: {found[0]!r} and {found[1]!r} both look like {field}. Keep one.")
            fields[field] = found[0]
        for field in ("action", "reward"):
            if field not in fields:
                raise FormatError(
                    f"{file}: no column is called {field}. Name it with --field {field}=COLUMN, or under "
                    f"log.fields in a config. {suggest(field, filter(None, columns))}"
                )
        return fields

    def _state(
        self, file: str, columns: Sequence[str], nested: set[str], fields: dict[str, str]
    ) -> list[StateColumn]:
        whole = fields.get("state_features")
        next_whole = fields.get("next_state_features")
        if self._options.features is None and whole is not None:
            if whole in nested:
                return [StateColumn("", whole, next_whole)]
            if self._options.fields.state_features:
                return [StateColumn(whole, whole, next_whole)]

        next_columns = self._next_columns(columns)
        if whole is not None and next_whole is not None:
            next_columns[whole] = next_whole
        if self._options.features is not None:
            chosen = [_require(file, name, columns, "a feature") for name in self._options.features]
        else:
            taken = {*fields.values(), *next_columns.values()} - {whole}
            chosen = [column for column in columns if column not in taken and self._may_be_feature(column)]
            # In a log of transitions, a column with no next value is not part of the state.
            chosen = [column for column in chosen if column in next_columns] or chosen

        unpaired = [column for column in chosen if column not in next_columns]
        if 0 < len(unpaired) < len(chosen):
            raise FormatError(f"{file}: other features have a next_ column, but {unpaired[0]!r} has none.")
        return [StateColumn(column, column, next_columns.get(column)) for column in chosen]

    def _next_columns(self, columns: Sequence[str]) -> dict[str, str]:
        """Pair each column `X` with `next_X` or `X_next`, and `obs_0` also with `new_obs_0`."""
        by_key = {name_key(column): column for column in columns}
        pairs = {}
        for column in columns:
            key = name_key(column)
            spellings = [f"next{key}", f"{key}next"]
            is_own_feature = f"new{key}" in self._context.model_feature_keys
            if key.startswith("obs") and not is_own_feature:
                spellings.append(f"new{key}")
            if key and (found := [by_key[spelling] for spelling in spellings if spelling in by_key]):
                pairs[column] = found[0]
        return pairs

    def _may_be_feature(self, column: str) -> bool:
        if is_bookkeeping(column):
            return False
        return (
            self.field_of(column) in (None, "state_features")
            or name_key(column) in _KNOWN_BEFORE_THE_DECISION
        )


def _require(file: str, name: str, columns: Sequence[str], purpose: str) -> str:
    """Return the column called `name`, whatever its letter case and punctuation."""
    if name in columns:
        return name
    found = [column for column in columns if name_key(column) == name_key(name)]
    if not found:
        raise FormatError(
            f"{file}: there is no column {name!r} to use as {purpose}. {suggest(name, columns)}"
        )
    if len(found) > 1:
        raise FormatError(f"{file}: {found[0]!r} and {found[1]!r} both look like {name!r}. Use one spelling.")
    return found[0]
