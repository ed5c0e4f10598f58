"""The `autoregressive` distribution: the parts of an action are chosen in turn, each knowing those before it.

The head computes each part's parameters as it would for a product, and also a *context*. For every part but the
first, a small network turns the context and the earlier choices into a shift of those parameters. So masks apply as
they do to a product, and the distribution is still a function of `dist_inputs` alone.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic
from gymnasium import spaces

from twinrl.core.distributions.choice import Choice, DistributionSpec, PerPart, choices, resolve_distribution
from twinrl.core.distributions.discrete import Bernoulli, Categorical, MultiCategorical, require_space
from twinrl.core.distributions.squashing import unit_encoder
from twinrl.core.errors import SpecError
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.distribution import DISTRIBUTIONS, Distribution
from twinrl.core.graph.factors import Block, Factor
from twinrl.core.graph.initializers import SMALL
from twinrl.core.graph.observed_mask import earlier_first
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Nest, Ops, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Key, Path, Space
from twinrl.core.specs.options import OneOrMany, Options, Size, Sizes
from twinrl.core.specs.places import at

_CONTEXT = "context"


class AutoregressiveOptions(Options):
    """The options of `autoregressive`."""

    order: Annotated[tuple[Key, ...], OneOrMany] = ()
    """The parts that are chosen first. The others follow as the space has them."""
    parts: DistributionSpec | None = None
    """The distribution of each `Box`, written as a head's `distribution` is."""
    context: Size = 32
    """The width of what a later part knows of the observation, and of a candidate."""
    hidden: Annotated[Sizes, pydantic.Field(min_length=1)] = (64,)
    activation: Activation = "tanh"


@dataclass(frozen=True)
class _Step:
    """The plan of one part.

    Attributes:
        factor: Its own distribution.
        points: Whether its choice is a candidate.
        earlier: The part that its mask depends on, if there is one.
        encode: Turns its choice into what later parts know of it, unless it points.
    """

    factor: Factor
    points: bool
    earlier: Path | None
    encode: Callable[[Ops, Tensor], Tensor]

    @property
    def field(self) -> Field:
        return self.factor.layout.fields[0]

    def name(self, kind: str, entry: str = "") -> str:
        """Return the name of one of its tensors or networks, among those of all parts."""
        return f"{tree.dotted(kind, self.factor.path)}:{entry}"


class Chain(Factor):
    """The plan of an autoregressive distribution, which gets it as its `options`.

    Args:
        scope: The head's.
        path: Where its part is in the action space.
        space: That part.
        options: Resolved.
        pointers: The leaves of the action space whose choice is a candidate.
        depends_on: For each leaf whose mask is a table, the leaf that it depends on.

    Attributes:
        steps: Its parts, in the order in which they are chosen.
    """

    def __init__(
        self,
        scope: Scope,
        path: Path,
        space: Space,
        options: AutoregressiveOptions,
        pointers: Collection[Path],
        depends_on: Mapping[Path, Path],
    ) -> None:
        self.path = path
        self.cls = Autoregressive
        self.options = self
        self.layout = Layout(space, "action")
        self.shapes = {}
        self.free = {}
        self.noise = {}
        self.nets = {}
        self.blocks = []
        self.refusal = ""

        assert options.parts is not None
        steps = {}
        for leaf_path, leaf, choice in choices(options.parts, space, path):
            factor = Factor(scope, leaf_path, leaf, choice.cls, choice.options)
            encode = unit_encoder(factor.layout.fields[0])
            steps[leaf_path] = _Step(factor, leaf_path in pointers, depends_on.get(leaf_path), encode)
            self._add_part(steps[leaf_path])
        self.steps = [steps[each] for each in _order(options, path, space, depends_on)]

        self._add(_CONTEXT, (options.context,), Block(path, _CONTEXT, options.context, "context"))
        known = options.context
        for step in self.steps:
            leaf_path, width = step.factor.path, step.field.width
            if step.points:
                block = Block(leaf_path, "candidates", width * options.context, "candidates")
                self._add(step.name("candidates"), (width, options.context), block)
            if step.earlier is not None:
                rows = steps[step.earlier].field.width
                block = Block(leaf_path, "table", rows * width, "table", step.factor.blocks[0].masked)
                self._add(step.name("table"), (rows, width), block)
            if step is not self.steps[0]:
                self._add_shift(scope.child("distribution", *leaf_path, "shift"), step, known, options)
            known += options.context if step.points else width

    def _add(self, name: str, shape: tuple[int, ...], block: Block) -> None:
        self.shapes[name] = shape
        self.blocks.append(block)

    def _add_part(self, step: _Step) -> None:
        """Take over all that the part's own distribution declares."""
        factor = step.factor
        for block in factor.blocks:
            self._add(step.name("parameter", block.name), factor.shapes[block.name], block)
        self.free |= {step.name("parameter", name): start for name, start in factor.free.items()}
        self.noise |= {step.name("noise", name): entry for name, entry in factor.noise.items()}
        self.nets |= {step.name("net", name): net for name, net in factor.nets.items()}

    def _add_shift(self, scope: Scope, step: _Step, known: int, options: AutoregressiveOptions) -> None:
        """Declare the network that shifts a part's parameters. A pointer's runs once for each candidate."""
        inputs = known + options.context if step.points else known
        outputs = 1 if step.points else sum(block.size for block in step.factor.blocks if block.is_computed)
        if not outputs:
            return
        body, size = scope.hidden(inputs, options.hidden, options.activation)
        output = scope.dense("output", size, outputs, SMALL)
        self.nets[step.name("shift")] = lambda call, x: output(call, body(call, x))


def _order(
    options: AutoregressiveOptions, path: Path, space: Space, depends_on: Mapping[Path, Path]
) -> list[Path]:
    """Return the paths of the leaves of `space`, which lies at `path`, in the order in which they are chosen."""
    written: list[Path] = []
    for index, key in enumerate(options.order):
        with at("order", index):
            part_path, part = tree.find(space, key)
            leaves = [leaf for leaf, _ in tree.leaves(part, (*path, *part_path))]
            if set(leaves) & set(written):
                raise SpecError(f"{key!r} is listed twice.")
        written += earlier_first(leaves, {a: b for a, b in depends_on.items() if b in leaves})
    for position, later in enumerate(written):
        if later in depends_on and depends_on[later] not in written[:position]:
            raise SpecError(
                f"order: the mask of {tree.dotted('action', later)} depends on "
                f"{tree.dotted('action', depends_on[later])}, so that must come before it."
            )
    return earlier_first([*written, *(leaf for leaf, _ in tree.leaves(space, path))], depends_on)


@DISTRIBUTIONS.register("autoregressive")
class Autoregressive(Distribution):
    """Chooses the parts of a `Dict` or `Tuple` in turn, each knowing those before it.

    `mode` takes the likeliest choice at each turn. The entropy and the KL divergence have no closed form.
    """

    Options = AutoregressiveOptions
    options: Chain

    @classmethod
    def resolved_options(
        cls, space: Space, options: AutoregressiveOptions, box: Any
    ) -> AutoregressiveOptions:
        require_space("autoregressive", space, spaces.Dict, spaces.Tuple)
        if len(Layout(space, "action").fields) < 2:
            raise SpecError(f"autoregressive needs two parts or more, but the action is {space!s:.200}.")
        with at("parts"):
            parts = resolve_distribution(options.parts, space, box)
            _check_parts(parts, space)
        return options.replace(parts=parts)

    def draw(self, noise: Mapping[str, Tensor]) -> Nest:
        actions, _ = self._in_turn(lambda step, part: (part.draw(_noise_of(step, noise)), None))
        return actions

    def draw_and_log_prob(self, noise: Mapping[str, Tensor]) -> tuple[Nest, Tensor]:
        actions, log_probs = self._in_turn(lambda step, part: part.draw_and_log_prob(_noise_of(step, noise)))
        return actions, sum(log_probs[1:], log_probs[0])

    def mode(self) -> Nest:
        actions, _ = self._in_turn(lambda step, part: (part.mode(), None))
        return actions

    def log_prob(self, actions: Nest) -> Tensor:
        def score(step: _Step, part: Distribution) -> tuple[Tensor, Tensor]:
            action = tree.get(actions, self._own_path(step), "action")
            return action, part.log_prob(action)

        _, log_probs = self._in_turn(score)
        return sum(log_probs[1:], log_probs[0])

    def _own_path(self, step: _Step) -> Path:
        return step.factor.path[len(self.options.path) :]

    def _in_turn(
        self, choose: Callable[[_Step, Distribution], tuple[Tensor, Tensor | None]]
    ) -> tuple[Nest, list[Tensor]]:
        """Return the whole action, and each part's log-probability, as `choose(step, distribution)` gives them."""
        steps = self.options.steps
        known = self.params[_CONTEXT]
        indices: dict[Path, Tensor] = {}
        actions = {}
        log_probs = []
        for step in steps:
            action, log_prob = choose(step, self._conditional(step, known, indices))
            actions[self._own_path(step)] = action
            log_probs.append(log_prob)
            if step is steps[-1]:
                break
            if len(step.field.counts) == 1:
                indices[step.factor.path] = self.ops.reshape(step.field.index(self.ops, action), (-1,))
            known = self.ops.concat([known, self._as_known(step, action, indices)])
        return self.layout.nest([actions[field.path] for field in self.layout.fields]), log_probs

    def _as_known(self, step: _Step, action: Tensor, indices: Mapping[Path, Tensor]) -> Tensor:
        """Return floats `[N, ...]` for a choice: the candidate and not its place, or what the environment gets."""
        if step.points:
            return _chosen_row(self.ops, self.params[step.name("candidates")], indices[step.factor.path])
        if isinstance(step.field.space, spaces.Box):
            action = step.field.nearest(self.ops, action)
        return step.encode(self.ops, action)

    def _conditional(self, step: _Step, known: Tensor, indices: Mapping[Path, Tensor]) -> Distribution:
        """Return the distribution of one part, given the earlier choices."""
        ops, factor = self.ops, step.factor
        params = {name: self.params[step.name("parameter", name)] for name in factor.shapes}
        if step.name("shift") in self.nets:
            computed = [block for block in factor.blocks if block.is_computed]
            shifts = ops.split(self._shift(step, known), [block.size for block in computed])
            for block, flat in zip(computed, shifts, strict=True):
                shape = (-1, *factor.shapes[block.name])
                unshifted = params[block.name]
                x = unshifted + ops.reshape(flat, shape)
                if step.earlier is not None:
                    row = _chosen_row(ops, self.params[step.name("table")], indices[step.earlier])
                    x = _masked_as(ops, x, ops.reshape(row, shape))
                params[block.name] = _masked_as(ops, x, unshifted) if block.masked else x
        nets = {name: self.nets[step.name("net", name)] for name in factor.nets}
        return factor.cls(ops, factor.layout, factor.options, params, nets)

    def _shift(self, step: _Step, known: Tensor) -> Tensor:
        """Return `[N, size]`: what is added to the parameters that the head computed for a part."""
        ops = self.ops
        network = self.nets[step.name("shift")]
        if not step.points:
            return network(known)
        count, width = step.field.width, known.shape[1]
        for_each = ops.broadcast_to(known[:, None], (ops.shape(known)[0], count, width))
        pairs = ops.concat([for_each, self.params[step.name("candidates")]])
        return ops.reshape(network(ops.reshape(pairs, (-1, pairs.shape[2]))), (-1, count))


def _check_parts(parts: Choice | PerPart, space: Space) -> None:
    """Refuse a distribution that spans several parts, and one for a discrete part that might not obey a mask."""
    for path, part, choice in choices(parts, space):
        name = tree.dotted("action", path)
        if tree.children(part) is not None:
            raise SpecError(
                f"{choice.type} spans all of {name}, and each leaf needs a distribution of its own."
            )
        if not isinstance(part, spaces.Box) and choice.cls not in (Categorical, MultiCategorical, Bernoulli):
            raise SpecError(f"only a Box takes a distribution here, and {name} is {part!s:.200}.")


def _noise_of(step: _Step, noise: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: noise[step.name("noise", name)] for name in step.factor.noise}


def _chosen_row(ops: Ops, rows: Tensor, index: Tensor) -> Tensor:
    """Return `[N, size]`: from `rows [N, count, size]`, the one at each of `index [N]`."""
    is_chosen = index[:, None] == ops.arange(rows.shape[1])
    return ops.sum(ops.where(is_chosen[..., None], rows, 0.0), axis=1)


def _masked_as(ops: Ops, logits: Tensor, masked: Tensor) -> Tensor:
    """Return `logits`, with the value of `masked` wherever that is one which a mask has put there."""
    return ops.where(ops.abs(masked) >= -ops.lowest, masked, logits)
