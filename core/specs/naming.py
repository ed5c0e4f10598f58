"""Which piece a name means, when both twinrl and the user have one of that name.

The names of release 1.0 always mean twinrl's pieces. A later built-in yields its name to a user's piece, and is
then reached as `twinrl.NAME`. So a saved file lists the later names that meant twinrl's pieces when it was
written, and is read with those meanings. A file of release 1.0 lists none.
"""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

PREFIX = "twinrl."
SAVED_KEY = "built_in"
"""The key under which a saved file lists those names, each as its kind and its name: `layer rms_norm`."""

RESERVED = {
    "algorithm": "dqn ppo sac",
    "distribution": "bernoulli beta categorical deterministic diag_gaussian diagonal_gaussian gaussian "
    "multi_categorical normal squashed_gaussian",
    "encoder": "cnn mlp multi_input rllib set stack",
    "head": "actor_critic parametric_q policy q routed",
    "layer": "activation average_pool avg_pool avg_pool2d batch_norm conv conv2d dense dropout embedding flatten "
    "layer_norm max_pool max_pool2d residual scale_features",
    "memory": "gru gtrxl lstm",
    "preprocessor": "normalise normalize scale_features",
}
"""The names that no user's piece can have, by kind. Nothing is ever added, since a program may use any other."""

SAVED_BUILT_INS: ContextVar[frozenset[str] | None] = ContextVar("saved_built_ins", default=None)
"""What the saved file that is being read lists. None while no such file is."""


@contextlib.contextmanager
def names_as_saved(built_in: Iterable[str] | None) -> Iterator[None]:
    """Give names the meanings that they have in a saved file which lists `built_in`. None gives today's."""
    token = SAVED_BUILT_INS.set(None if built_in is None else frozenset(built_in))
    try:
        yield
    finally:
        SAVED_BUILT_INS.reset(token)
