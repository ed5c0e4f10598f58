"""From the pieces of a source to one `Log`."""

import bisect
from typing import Any

import numpy as np
import pyarrow as pa

from twinrl.core.errors import FormatError
from twinrl.core.ops import Array
from twinrl.core.specs.log_schema import Feature, Image, LogSchema, name_key
from twinrl.offline.logs import names
from twinrl.offline.logs.actions import read_actions
from twinrl.offline.logs.cells import Cells, Locate, plain
from twinrl.offline.logs.episodes import Joiner
from twinrl.offline.logs.features import Block, FeatureReader
from twinrl.offline.logs.log import Log
from twinrl.offline.logs.options import LogOptions
from twinrl.offline.logs.sources import Piece, pieces

_STATES = ("state_features", "next_state_features")
_ID_ROWS = 50
_ID_SAMPLE = 10_000


def assemble(source: Any, name: str, options: LogOptions) -> Log:
    gathered = _Gathered(options)
    for piece in pieces(source, options, gathered.notes):
        if piece.table.num_rows:
            gathered.add(piece)
    if not gathered.rows:
        raise FormatError(f"{name}: the log has no rows.")
    return gathered.finish(name)


class _Gathered:
    """States become floats as each piece arrives; the narrow columns wait until the whole log is known."""

    def __init__(self, options: LogOptions) -> None:
        self.options = options
        self.notes: list[str] = []
        self.rows, self.typed, self._commas = 0, True, False
        self._reader = FeatureReader(options.categorical, options.ignore)
        self._states: list[Block] = []
        self._next_states: list[Block] = []
        self._has_next: list[Array] = []
        self._narrow: list[dict[str, Any]] = []
        self._starts: list[int] = []
        self._places: list[Locate] = []
        self._files: dict[str, names.Roles] = {}

    def add(self, piece: Piece) -> None:
        table, rows = piece.table, piece.table.num_rows
        if piece.file not in self._files:
            self._files[piece.file] = self._assign(piece)
        roles = self._files[piece.file]

        def cells(column: str) -> Cells:
            return Cells(plain(table[column]), column, piece.locate)

        state = [(each.name, cells(each.column)) for each in roles.state]
        following = [(each.name, cells(each.next_column)) for each in roles.state if each.next_column]
        if len(state) == 1 and not state[0][0]:
            state[0][1].refuse(
                ~state[0][1].present() & cells(roles.fields["action"]).present(), "expected a state, got {}."
            )
        self._states.append(self._reader.read(state, rows))
        self._next_states.append(block := self._reader.read(following, rows))
        self._has_next.append(np.asarray(~np.isnan(block.matrix).all(axis=0)))
        if block.images:
            self._has_next[-1] |= np.any([each.present() for _, each in following], axis=0)
        # Copies, since the Parquet reader's buffers are several times as large as what they hold.
        narrow = {field: column for field, column in roles.fields.items() if field not in _STATES}
        self._narrow.append({field: pa.concat_arrays([cells(name).values]) for field, name in narrow.items()})
        self._starts.append(self.rows)
        self._places.append(piece.locate)
        self.rows, self.typed = self.rows + rows, self.typed and piece.typed
        self._commas |= piece.decimal == ","

    def _assign(self, piece: Piece) -> names.Roles:
        columns = piece.table.column_names
        if len(set(columns)) < len(columns):
            raise FormatError(f"{piece.file}: two columns are called {max(columns, key=columns.count)!r}.")
        nested = {c for c in columns if pa.types.is_nested(plain(piece.table[c][:1]).type)}
        roles = names.assign(piece.file, columns, nested, self.options)
        ends = [
            each.fields["terminal"] for each in (*self._files.values(), roles) if "terminal" in each.fields
        ]
        if len({name_key(column) == "notterminal" for column in ends}) > 1:
            raise FormatError(f"{piece.file}: has {ends[-1]}, but an earlier file has {ends[0]}. Use one.")
        return roles

    def _locate(self, row: int) -> str:
        piece = bisect.bisect_right(self._starts, row) - 1
        return self._places[piece](row - self._starts[piece])

    def _field(self, field: str, column: str) -> Cells:
        sizes = np.diff([*self._starts, self.rows])
        parts = [
            piece.pop(field, None) or pa.nulls(size) for piece, size in zip(self._narrow, sizes, strict=True)
        ]
        kinds = {part.type for part in parts} - {pa.null()}
        if len(kinds) > 1 and not any(map(pa.types.is_nested, kinds)):
            numeric = all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds)
            parts = [part.cast(pa.float64() if numeric else pa.string(), safe=False) for part in parts]
        try:
            joined = pa.concat_tables(
                [pa.table([part], [field]) for part in parts], promote_options="permissive"
            )
        except pa.ArrowException:
            shown = " and ".join(sorted(f"{kind!s:.60}" for kind in kinds)[:2])
            raise FormatError(
                f"{column}: the log's files write this field in different ways: {shown}."
            ) from None
        return Cells(plain(joined[field]), column, self._locate)

    def finish(self, name: str) -> Log:
        roles = list(self._files.values())
        columns = {field: column for each in reversed(roles) for field, column in each.fields.items()}
        paired = any(state.next_column for each in roles for state in each.state)
        self._states += self._next_states if paired else []
        self._next_states = []
        pa.default_memory_pool().release_unused()
        features, matrix, images = self._reader.finish(self._states)
        features, matrix = self._without_ids(features, matrix)
        fields = {f: self._field(f, column) for f, column in columns.items() if f not in _STATES}
        pa.default_memory_pool().release_unused()
        choices, actions = read_actions(fields, paired, self.typed, self.options)
        self._check_categorical(name, [*features, *actions.get("action_features", ())])
        continues = self._continues([matrix, *images.values()]) if paired and "mdp_id" not in fields else None
        has_next = np.concatenate(self._has_next) if paired else None
        decisions, episodes = Joiner(fields, choices, has_next, continues, self.options, self.notes).join()
        whole = len(roles[0].state) == 1 and not roles[0].state[0].name
        schema = LogSchema(
            features=tuple(features),
            images=tuple(
                Image(name=key, shape=a.shape[1:], dtype="uint8" if a.dtype == np.uint8 else "float32")
                for key, a in images.items()
            ),
            state_field=roles[0].state[0].column if whole else None,
            possible_field=columns.get("possible_actions"),
            decimal="," if self._commas else ".",
            **actions,
        )
        self._note_omissions(roles, schema)
        self._note_doubts(features, matrix)
        read = {field: columns[field] for field in names.USUAL_NAMES if field in columns}
        arrays = (matrix, images, choices, decisions)
        return Log(name, self.options, schema, read, self.rows, episodes, *arrays, tuple(self.notes))

    def _continues(self, states: list[Array]) -> Array:
        """Whether each row's next state is the state of the row below it."""
        same = np.ones(self.rows - 1, bool)
        for array in states:
            after, below = array[self.rows : -1], array[1 : self.rows]
            equal = (after == below) | ((after != after) & (below != below))
            same &= equal.all(axis=tuple(range(1, array.ndim)))
        return np.append(same, False)

    def _without_ids(self, features: list[Feature], matrix: Array) -> tuple[list[Feature], Array]:
        """Text that differs in nearly every row identifies the row; a model could only memorise it."""
        wanted = set(map(name_key, (*self.options.categorical, *(self.options.features or ()))))
        keep = [
            len(f.categories or ()) <= max(_ID_ROWS, 0.9 * self.rows) or name_key(f.name) in wanted
            for f in features
        ]
        if all(keep):
            return features, matrix
        dropped = ", ".join(f.name for f, kept in zip(features, keep, strict=True) if not kept)
        self.notes.append(f"Not used as features, since nearly every row has another text: {dropped}.")
        return [f for f, kept in zip(features, keep, strict=True) if kept], matrix[:, keep]

    def _check_categorical(self, log: str, features: list[Feature]) -> None:
        known = {name_key(feature.name) for feature in features}
        for name in self.options.categorical:
            if name_key(name) not in known:
                raise FormatError(f"{log}: categorical: there is no feature called {name!r}.")

    def _note_omissions(self, roles: list[names.Roles], schema: LogSchema) -> None:
        if unused := sorted({column for each in roles for column in each.unused}):
            self.notes.append(f"Columns not used: {', '.join(unused)}.")
        found = {*map(name_key, unused), *self._reader.ignored}
        if not schema.parametric and (absent := [n for n in self.options.ignore if name_key(n) not in found]):
            self.notes.append(f"Cannot ignore what the log does not have: {', '.join(absent)}.")
        if self._reader.dates:
            self.notes.append(
                f"Not used as features, since they are dates: {', '.join(sorted(self._reader.dates))}."
            )
        if not schema.features and not schema.images:
            self.notes.append("The log has no state features, so every decision looks the same.")

    def _note_doubts(self, features: list[Feature], matrix: Array) -> None:
        for feature, values in zip(features, matrix[: min(self.rows, _ID_SAMPLE)].T, strict=True):
            if feature.categories is not None:
                if len({text.casefold() for text in feature.categories}) < len(feature.categories):
                    self.notes.append(
                        f"{feature.name} has categories that differ only in case; they stay apart."
                    )
            elif len(values) > _ID_ROWS and _all_differ(values):
                self.notes.append(
                    f"{feature.name} has another whole number in every row. If it is an id, use --ignore."
                )


def _all_differ(values: Array) -> bool:
    return bool((values == values.round()).all()) and len(np.unique(values)) == len(values)
