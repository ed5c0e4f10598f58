"""Spaces to and from JSON values."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.ops import Array
from twinrl.core.spaces.agents import Agents, Role
from twinrl.core.spaces.field import MAX_WIDTH
from twinrl.core.spaces.tree import Space, Unread


def space_to_json(space: Space) -> dict[str, Any]:
    """Return `space` as JSON values. A kind of space that no model reads is kept by its name alone."""
    if isinstance(space, spaces.Dict):
        parts = [[_key(key), space_to_json(part)] for key, part in space.spaces.items()]
        return {"type": "Dict", "spaces": parts}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(part) for part in space.spaces]}
    if isinstance(space, spaces.Sequence):
        return {"type": "Sequence", "space": space_to_json(space.feature_space), "stack": space.stack}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Text):
        sizes = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "Text", **sizes, "charset": space.characters}
    if isinstance(space, Agents):
        roles = [[name, *map(space_to_json, role)] for name, role in space.roles.items()]
        return {"type": "Agents", "roles": roles}
    typed: dict[str, Any] = {"dtype": str(space.dtype)}
    if isinstance(space, spaces.Box):
        bounds = {"low": _bound(space.low), "high": _bound(space.high)}
        return {"type": "Box", "shape": list(space.shape), **bounds, **typed}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), **typed}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist(), **typed}
    return {"type": "Unread", "name": space.name if isinstance(space, Unread) else type(space).__name__}


def _key(key: object) -> Any:
    if isinstance(key, str | bool):
        return key
    if isinstance(key, int | np.integer):
        return int(key)
    raise SpecError(f"the Dict key {key!r} cannot be saved: use text or whole numbers as keys.")


def _bound(values: Array) -> list[float | str]:
    """Return a bound as a flat list, of one entry if all are equal. JSON has no infinity, so that is text."""
    flat = values.ravel()
    if np.all(flat == flat[:1]):
        flat = flat[:1]
    return [value if math.isfinite(value) else str(value) for value in flat.tolist()]


def space_from_json(data: Mapping[str, Any]) -> Space:
    """Return the space that `space_to_json` wrote.

    Damaged data raises whatever built-in error it causes. The caller knows the file, and reports it.
    """
    match data["type"]:
        case "Dict":
            return spaces.Dict([(_key(key), space_from_json(part)) for key, part in data["spaces"]])
        case "Tuple":
            return spaces.Tuple([space_from_json(part) for part in data["spaces"]])
        case "Sequence":
            return spaces.Sequence(space_from_json(data["space"]), stack=bool(data["stack"]))
        case "MultiBinary":
            _check_size(np.ravel(data["n"]).tolist())
            return spaces.MultiBinary(data["n"])
        case "Text":
            return spaces.Text(data["max_length"], min_length=data["min_length"], charset=data["charset"])
        case "Box":
            return _box(data)
        case "Discrete":
            return _discrete(data)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], dtype=data["dtype"], start=data["start"])
        case "Agents":
            return Agents({str(name): Role(*map(space_from_json, own)) for name, *own in data["roles"]})
        case "Unread":
            return Unread(str(data["name"]))
    raise ValueError(f"unknown space type {data['type']!r}")


def _check_size(shape: list[int]) -> None:
    if math.prod(int(size) for size in shape) > MAX_WIDTH:
        raise ValueError(f"a space of shape {shape} is over the limit of {MAX_WIDTH:,} values")


def _discrete(data: Mapping[str, Any]) -> Space:
    if "dtype" in inspect.signature(spaces.Discrete).parameters:
        return spaces.Discrete(data["n"], start=data["start"], dtype=data["dtype"])
    space = spaces.Discrete(data["n"], start=data["start"])  # Gymnasium 1.2.0 takes no dtype.
    space.dtype = np.dtype(data["dtype"])
    return space


def _box(data: Mapping[str, Any]) -> Space:
    shape = tuple(data["shape"])
    _check_size(data["shape"])

    def bound(values: list[float | str]) -> Array:
        flat = np.array([float(v) if isinstance(v, str) else v for v in values], data["dtype"])
        return np.full(shape, flat[0]) if len(flat) == 1 else flat.reshape(shape)

    return spaces.Box(bound(data["low"]), bound(data["high"]), shape, data["dtype"])
