"""Between what a policy's caller speaks and what its model reads and gives."""

from typing import Any

from twinrl.core.runtime import Runtime


class Translator:
    """The identity: observations and actions are members of the model's own spaces."""

    def one(self, obs: Any, action_mask: Any) -> tuple[Any, Any]:
        """One observation and its mask, in the model's terms."""
        return obs, action_mask

    def batch(self, obs: Any, action_mask: Any) -> tuple[Any, Any]:
        """A batch of observations and their masks, in the model's terms."""
        return obs, action_mask

    def action(self, action: Any, obs: Any) -> Any:
        """The model's action for the caller's `obs`, in the caller's terms."""
        return action

    def actions(self, actions: Any, obs: Any) -> Any:
        """As `action`, for a batch."""
        return actions


def translator(runtime: Runtime) -> Translator:
    return Translator()
