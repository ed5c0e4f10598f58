"""Where a replay keeps things: one ring of places for each environment, interleaved in flat arrays.

A place holds an observation and, if it is `live`, the step taken from it. The successor is the next place of
the same ring, so each observation is stored once. A final observation has a place that is not live.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from twinrl.core.errors import FormatError
from twinrl.core.ops import Array
from twinrl.envs.frames import Stacking
from twinrl.replay.budget import require_memory

Fields = Mapping[str, Array]
_BOOKKEEPING_BYTES = 24  # A reward, an age, two flags and a priority.


class Ring:
    def __init__(self, capacity: int, observation: Fields, step: Fields, stacked: Mapping[str, Stacking]):
        self.lanes = len(next(iter(observation.values())))
        self._stacked = dict(stacked)
        self.margin = max((stacking.frames - 1 for stacking in stacked.values()), default=0)
        """This many of each ring's oldest places only lend their frames to the places after them."""
        self.depth = max(-(-capacity // self.lanes), 2) + 1 + self.margin
        self.size = self.depth * self.lanes
        frames = {name: self._newest(name, array) for name, array in observation.items()}
        row = sum(math.prod(a.shape[1:]) * a.itemsize for a in (*frames.values(), *step.values()))
        self.nbytes = self.size * (row + _BOOKKEEPING_BYTES)
        require_memory(
            self.nbytes,
            f"a replay of {capacity:,} steps at {row + _BOOKKEEPING_BYTES:,} bytes each",
            "Make the replay or the observations smaller.",
        )
        self.observations, self.steps = self._allocate(frames), self._allocate(step)
        self.reward = np.zeros(self.size)
        self.age = np.zeros(self.size, dtype=np.int32)
        self.live, self.terminal = np.zeros(self.size, dtype=bool), np.zeros(self.size, dtype=bool)
        self.newest = np.arange(self.lanes) - self.lanes
        """Each ring's newest place, counted without wrapping."""
        self.closed = np.ones(self.lanes, dtype=bool)
        self.count = 0

    @property
    def used(self) -> int:
        """No place from this one on has been written."""
        return min(self.size, int(self.newest.max()) + 1)

    def append(self, lanes: Any, observation: Fields, age: Any) -> Array:
        """Give each of these rings a new place for its row of `observation`. Returns the places evicted."""
        self.newest[lanes] += self.lanes
        places = self.newest[lanes] % self.size
        evicted: Array = (places + self.margin * self.lanes) % self.size if self.margin else places
        self.count -= int(np.count_nonzero(self.live[evicted]))
        self.live[evicted] = False
        self.age[places] = age
        for name, stored in self.observations.items():
            stored[places] = self._newest(name, observation[name][lanes])
        return evicted

    def read(self, places: Array) -> dict[str, Array]:
        """The observations at `places`, with stacked frames put together again."""
        return {
            name: self._restack(stored, places, self._stacked[name])
            if name in self._stacked
            else stored.take(places, axis=0)
            for name, stored in self.observations.items()
        }

    def state(self) -> dict[str, Any]:
        used = self.used
        arrays = {name: array[:used] for name, array in self._arrays().items()}
        return {"size": self.size, "arrays": arrays, "newest": self.newest, "closed": self.closed}

    def restore(self, state: Mapping[str, Any]) -> None:
        own, saved = self._arrays(), state["arrays"]
        same = (state["size"], len(state["newest"]), _layout(saved)) == (self.size, self.lanes, _layout(own))
        if not same:
            raise FormatError("the checkpoint's replay has another size or other fields than the run's.")
        self.live[:] = False
        for name, array in own.items():
            array[: len(saved[name])] = saved[name]
        self.newest, self.closed = np.array(state["newest"]), np.array(state["closed"])
        self.count = int(np.count_nonzero(self.live))

    def _arrays(self) -> dict[str, Array]:
        return {
            **{name: getattr(self, name) for name in ("reward", "age", "live", "terminal")},
            **{f"observation.{name}": array for name, array in self.observations.items()},
            **{f"step.{name}": array for name, array in self.steps.items()},
        }

    def _allocate(self, examples: Fields) -> dict[str, Array]:
        return {name: np.zeros((self.size, *a.shape[1:]), dtype=a.dtype) for name, a in examples.items()}

    def _newest(self, name: str, rows: Array) -> Array:
        if name not in self._stacked:
            return rows
        frames, axis = self._stacked[name]
        return (
            rows[:, -(rows.shape[1] // frames) :] if axis == 0 else rows[..., -(rows.shape[-1] // frames) :]
        )

    def _restack(self, stored: Array, places: Array, stacking: Stacking) -> Array:
        age = self.age[places]
        frames = [
            stored.take((places - np.minimum(back, age) * self.lanes) % self.size, axis=0)
            for back in reversed(range(stacking.frames))
        ]
        return np.concatenate(frames, axis=places.ndim if stacking.axis == 0 else -1)


def _layout(arrays: Fields) -> dict[str, Any]:
    return {name: (array.shape[1:], array.dtype) for name, array in arrays.items()}
