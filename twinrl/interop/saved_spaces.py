"""Spaces as other libraries save them: pickled by `gym` or `gymnasium`, or as RLlib's dicts."""

import base64
import io
import zlib
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import FormatError, UnsupportedError
from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.registry import loose
from twinrl.interop import damage, pickles
from twinrl.interop.pickles import Record

MAX_VALUES = 10_000_000
MAX_PARTS = 10_000
MAX_DEPTH = 100


def read_space(value: object) -> Space:
    """Return the space that the records of a pickle, or a dict of RLlib's, describe. A `Dict` keeps its order."""
    return _Reader().read(value, depth=0)


def read_array(value: object) -> Array:
    """As `pickles.array`, and also for RLlib's text form: base64 of a compressed `.npy` file."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if not isinstance(value, str):
        return pickles.array(value)
    unpacker = zlib.decompressobj()
    stream = io.BytesIO(unpacker.decompress(base64.b64decode(value), damage.MAX_SETTINGS_BYTES))
    if unpacker.unconsumed_tail:
        raise FormatError(
            f"an array unpacks to more than {damage.MAX_SETTINGS_BYTES:,} bytes, which is the limit."
        )
    np.lib.format.read_magic(stream)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    return np.frombuffer(stream.read(), dtype).reshape(shape, order="F" if is_fortran else "C")


def check_start(name: str, leaf: Space, library: str) -> None:
    """Refuse a discrete `leaf` whose choices do not count from 0, as those of `library` always do."""
    if np.any(getattr(leaf, "start", 0)):
        raise UnsupportedError(
            f"{name}: {leaf!s:.200} does not start at 0. {library} ignores `start` and twinrl does not, "
            "so the model would act differently."
        )


def have_same_bounds(saved: Space, given: Space) -> bool:
    """Return whether each `Box` has the same bounds in two spaces whose parts have the same shapes."""
    return all(
        np.allclose(own.low, other.low) and np.allclose(own.high, other.high)
        for (_, own), (_, other) in zip(tree.leaves(saved), tree.leaves(given), strict=True)
        if isinstance(own, spaces.Box) and isinstance(other, spaces.Box)
    )


class _Reader:
    """Counts as it reads, since a small pickle can repeat one part without end."""

    def __init__(self) -> None:
        self._values = 0
        self._parts = 0

    def read(self, value: object, depth: int) -> Space:
        self._parts += 1
        if depth > MAX_DEPTH or self._parts > MAX_PARTS:
            raise UnsupportedError(
                f"the space is over the limit of {MAX_DEPTH} levels or {MAX_PARTS:,} parts."
            )
        kind, state = _kind_and_state(value)
        if loose(kind) == "dict":
            parts = pickles.mapping(state["spaces"])
            return spaces.Dict([(key, self.read(part, depth + 1)) for key, part in parts.items()])
        if loose(kind) == "tuple":
            return spaces.Tuple([self.read(part, depth + 1) for part in state["spaces"]])
        leaf = _read_leaf(kind, state)
        self._values += spaces.flatdim(leaf)
        if not 0 < self._values <= MAX_VALUES:
            raise UnsupportedError(
                f"the space holds {self._values:,} values, and the limit is {MAX_VALUES:,}."
            )
        return leaf


def _kind_and_state(value: object) -> tuple[str, dict[str, Any]]:
    if isinstance(value, Record) and value.name.startswith(("gym.spaces.", "gymnasium.spaces.")):
        return value.name.rpartition(".")[2], pickles.mapping(value.state)
    if isinstance(value, dict) and isinstance(value.get("space"), str):
        return value["space"], value
    raise pickles.not_allowed(value, "a space")


def _read_leaf(kind: str, state: dict[str, Any]) -> Space:
    match loose(kind):
        case "box":
            written = state["dtype"]
            dtype = np.dtype(written) if isinstance(written, str) else pickles.dtype(written)
            low, high = (read_array(state[key]).astype(dtype) for key in ("low", "high"))
            return spaces.Box(low, high, dtype=dtype.type)
        case "multibinary":
            return spaces.MultiBinary(read_array(state["n"]).tolist())
        case "discrete":
            return spaces.Discrete(int(read_array(state["n"])), start=int(read_array(state.get("start", 0))))
        case "multidiscrete":
            counts = read_array(state["nvec"])
            return spaces.MultiDiscrete(
                counts, start=read_array(state.get("start", 0)) + np.zeros_like(counts)
            )
    raise FormatError(f"the space {kind:.80} is not one that can be imported.")
