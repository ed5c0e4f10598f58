"""Calls of the environments' own methods, as a curriculum makes them. A checkpoint keeps them, to make them again."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from twinrl.core.errors import InputError


class MethodCall(NamedTuple):
    """`env.name(*arguments, **keywords)`, made when each environment had taken `time` steps."""

    name: str
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    time: int

    @classmethod
    def of(cls, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any], time: int) -> "MethodCall":
        """Return the call with its arguments as JSON values, so that it is the same when a resumed run repeats it."""
        if not isinstance(name, str):
            raise InputError(f"call: expected a method's name, got {name!r:.80}.")

        def plain(value: object) -> Any:
            if isinstance(value, np.ndarray | np.generic):
                return value.tolist()
            raise TypeError(f"{value!r:.80} is none")

        try:
            arguments, keywords = json.loads(
                json.dumps([arguments, keywords], default=plain, allow_nan=False)
            )
        except (TypeError, ValueError) as error:
            raise InputError(
                f"call: the arguments of {name} are saved with the run, so they must be finite numbers, text, "
                f"lists or dicts: {error}."
            ) from None
        return cls(name, arguments, keywords, time)

    def on(self, env: gym.Env[Any, Any]) -> Any:
        """Call the method of the outermost wrapper that has it, or of the environment."""
        method = env.get_wrapper_attr(self.name) if env.has_wrapper_attr(self.name) else None
        if not callable(method):
            raise InputError(f"there is no method {self.name!r:.80}")
        return method(*copy.deepcopy(self.arguments), **copy.deepcopy(dict(self.keywords)))
