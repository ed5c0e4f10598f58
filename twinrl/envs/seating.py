"""Who decides for each agent while a game is scored."""

from typing import Any

from twinrl.envs.blind_policy import BlindPolicy
from twinrl.envs.turns import Turns
from twinrl.policy import Policy


class Table:
    """Stands in for a `Policy` in `Turns`, and hands each turn to whoever holds that agent's seat.

    Args:
        turns: The environment.
        player: It holds every seat; or beside an `opponent` one, which moves on by one with each game.
        opponent: It holds all other seats.
        reward_clip: The limit of the rewards that a memory sees.

    Attributes:
        seat: The player's, in the present game. None if it holds all.
    """

    def __init__(
        self,
        turns: Turns,
        player: Policy | BlindPolicy,
        opponent: Policy | BlindPolicy | None,
        reward_clip: float,
    ) -> None:
        self.turns = turns
        self._player = player
        self._opponent = opponent
        self._reward_clip = reward_clip
        self.seat = None if opponent is None else -1

    def reset(self) -> None:
        """Begin a game."""
        if self.seat is not None:
            self.seat = (self.seat + 1) % len(self.turns.agents.names)

    def act(self, obs: Any, deterministic: bool = False, action_mask: Any = None, reward: Any = None) -> Any:
        """As `Policy.act`. A memory gets the agent's own rewards, and not the `reward` of the last decision."""
        turns = self.turns
        holder = self._player if self._opponent is None or turns.agent == self.seat else self._opponent
        earned = turns.since_last_turn
        if earned is None and isinstance(holder, Policy):
            holder.reset(turns.agents.names[turns.agent])
        clipped = min(max(earned or 0.0, -self._reward_clip), self._reward_clip)
        return holder.act(obs, deterministic, action_mask, clipped)
