"""Self-play for two players, against the present model and a pool of its earlier selves (Bansal et al., 2018)."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from twinrl.core.execution.engine import Arrays
from twinrl.core.ops import Array
from twinrl.core.specs.options import Options, Size, auto_or_off
from twinrl.training.experience.exploration import Explorer

_SHARE_OF_GAMES_WITH_THE_POOL = 0.5
"""In the others the present model holds both seats, and learns from both."""


class SelfPlay(Options):
    """Which earlier selves a run plays against."""

    pool: Annotated[Size, Field(le=1000)] = 10
    """How many are kept: the first, which makes the mistakes that a good player no longer does, and the latest."""
    every: Size = 20_000
    """The environment steps between one and the next."""


SelfPlaySetting = Annotated[SelfPlay | Literal["auto", False], *auto_or_off(SelfPlay, "a pool and every")]


class Opponent(NamedTuple):
    """The model as it was at some step."""

    weights: Arrays
    explorer: Explorer


class Pool:
    """Gives each game its opponent, which stays the same until that game ends.

    Args:
        settings: The run's.
        games: How many are played at once.
        rng: Draws the opponents and their seats.
        present_weights: Returns a copy of the model's.
        player_with: Returns an explorer that acts with some weights.

    Attributes:
        seated: `[games, 2]`: the number of the opponent that holds each seat, or -1 for the present model.
    """

    def __init__(
        self,
        settings: SelfPlay,
        games: int,
        rng: np.random.Generator,
        present_weights: Callable[[], Arrays],
        player_with: Callable[[Arrays], Explorer],
    ) -> None:
        self._settings = settings
        self._rng = rng
        self._present_weights = present_weights
        self._player_with = player_with
        self._members: list[int] = []
        self._opponents: dict[int, Opponent] = {}
        """By number: the members, and any earlier member that still has a game to finish."""
        self.seated = np.full((games, 2), -1)

    def on_turn(self, acts: Array) -> list[tuple[Explorer, Array]]:
        """Return each opponent whose turn it is in some of the rows `acts [games * 2]`, with those rows."""
        numbers = np.where(acts, self.seated.ravel(), -1)
        return [
            (self._opponents[number].explorer, numbers == number)
            for number in sorted(set(numbers.tolist()) - {-1})
        ]

    def seat(self, new_games: Array, steps: int) -> None:
        """Draw the opponents of the `new_games`, booleans `[games]`. The model joins the pool first if that is due."""
        number = steps // self._settings.every
        if not self._members or number > self._members[-1]:
            weights = self._present_weights()
            self._opponents[number] = Opponent(weights, self._player_with(weights))
            self._members.append(number)
            if len(self._members) > self._settings.pool:
                del self._members[1 if self._settings.pool > 1 else 0]
        for game in np.flatnonzero(new_games).tolist():
            self.seated[game] = -1
            if self._rng.random() < _SHARE_OF_GAMES_WITH_THE_POOL:
                self.seated[game, self._rng.integers(2)] = self._members[
                    self._rng.integers(len(self._members))
                ]
        in_use = {*self._members, *self.seated.ravel().tolist()}
        self._opponents = {number: each for number, each in self._opponents.items() if number in in_use}

    def state(self) -> dict[str, Any]:
        """Return arrays and JSON values, for a checkpoint."""
        opponents = {
            str(number): {"weights": dict(each.weights), "explorer": each.explorer.state()}
            for number, each in self._opponents.items()
        }
        return {"members": list(self._members), "seated": self.seated.copy(), "opponents": opponents}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from what `state` returned."""
        self._members = list(state["members"])
        self.seated = np.array(state["seated"])
        self._opponents = {}
        for number, saved in state["opponents"].items():
            self._opponents[int(number)] = Opponent(saved["weights"], self._player_with(saved["weights"]))
            self._opponents[int(number)].explorer.restore(saved["explorer"])
