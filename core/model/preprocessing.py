"""A spec's preprocessors, built for one view of the observation."""

from collections.abc import Mapping, Sequence

import gymnasium

from twinrl.core.graph.call import Call
from twinrl.core.graph.preprocessor import Preprocessor
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Nest, Tensor
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.places import at
from twinrl.core.specs.registry import check_built


class Preprocessing:
    """Picks a view out of the observation's fields, and runs preprocessors on it.

    A value tower that sees privileged parts has a second one, so that no preprocessor can carry those parts over
    to the policy, whatever it computes.

    Args:
        scope: The model's.
        steps: In the spec's order. None stands for one that does not apply to this view.
        view: The parts to preprocess.
        under: The keys under each preprocessor's place at which its weights are named.

    Attributes:
        space: The space of what it gives.
    """

    def __init__(
        self, scope: Scope, steps: Sequence[Preprocessor | None], view: Layout, under: Sequence[str] = ()
    ) -> None:
        self._view = view
        self._forwards = []
        self.space = view.space
        for index, step in enumerate(steps):
            if step is None:
                continue
            with at("preprocessors", index):
                built = step.build(scope.child("preprocessors", index, *under), self.space)
                forward, self.space = check_built(step, built, "the space of what it gives", _as_space)
            self._forwards.append(forward)

    def __call__(self, call: Call, fields: Mapping[str, Tensor]) -> Nest:
        """Return the view, nested as `space` is, from the observation's `fields` by name."""
        obs = self._view.nest([fields[field.name] for field in self._view.fields])
        for forward in self._forwards:
            obs = forward(call, obs)
        return obs


def _as_space(space: object) -> Space:
    if not isinstance(space, gymnasium.Space):
        raise TypeError
    return space
