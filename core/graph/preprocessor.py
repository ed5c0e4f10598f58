"""Steps that change the observation before the encoder sees it."""

from typing import Annotated

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Forward
from twinrl.core.graph.scope import Scope
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.tree import Padded, Space
from twinrl.core.specs.registry import AsDict, Piece, Registry, chosen_by

PREPROCESSORS: Registry["Preprocessor"] = Registry("preprocessor", "register_preprocessor")
Key = str | int | tuple[str | int, ...]
"""A `Dict` key or a `Tuple` index; for a nested part, a list of them or a dotted name."""


class Preprocessor(Piece):
    """Observations to observations, inside the model. Its fields are its options in a spec."""

    registry = PREPROCESSORS

    def build(self, scope: Scope, space: Space) -> tuple[Forward, Space]:
        """Return `forward(call, obs)` and the space of what it gives.

        Statistics are to change only while `call.updating`, which `twinrl.update_statistics` sets.
        """
        raise SpecError(f"{self.__class__.__name__} has no `build` method.")


PREPROCESSORS.base = Preprocessor
PreprocessorSpec = Annotated[Preprocessor, chosen_by(Preprocessor.choose), AsDict]


def with_floats(space: Space, path: tree.Path, field: Field) -> Space:
    """`space` with an unbounded float `Box` in the place of `field`, so that nothing scales it again."""
    if not path:
        return spaces.Box(-np.inf, np.inf, field.leaf_shape, np.float32)
    if isinstance(space, Padded):
        return Padded(with_floats(space.feature_space, path[1:], field), space.max_length, space.stack)
    replaced: Space = tree.put(
        space, path[:1], with_floats(tree.find_child(space, path[0])[1], path[1:], field)
    )
    return replaced
