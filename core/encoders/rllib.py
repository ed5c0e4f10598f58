"""The encoder that RLlib's catalogue picks for a space. It resolves to ordinary encoders."""

import warnings
from typing import Any

from gymnasium import spaces

from twinrl.core.encoders.multi_input import MultiInput
from twinrl.core.encoders.stacks import Stack
from twinrl.core.errors import SpecError
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.encoder import ENCODERS, Encoder
from twinrl.core.graph.initializers import Init, Initializer
from twinrl.core.graph.layer import Layer
from twinrl.core.layers.basic import Dense
from twinrl.core.layers.images import Conv
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import Size, Sizes

# RLlib's filters for a square image, by its side.
_FILTERS = {
    96: [(16, 8, 4), (32, 4, 2), (256, 11, 2)],
    84: [(16, 8, 4), (32, 4, 2), (256, 11, 1)],
    64: [(16, 4, 2), (32, 4, 2), (64, 4, 2), (128, 4, 2)],
    42: [(16, 4, 2), (32, 4, 2), (256, 11, 1)],
    10: [(16, 5, 2), (32, 5, 2)],
}


def _rank(space: Space) -> int:
    return len(space.shape) if isinstance(space, spaces.Box) else 0


def _has_branches(space: Space) -> bool:
    return tree.children(space) is not None and any(_rank(leaf) > 1 for _, leaf in tree.leaves(space))


def _stack(layers: list[Layer], space: Any) -> Stack:
    """RLlib's images have their channels last. A stack of its standard frames, such as (4, 84, 84), cannot."""
    if _rank(space) != 3:
        return Stack(layers=tuple(layers))
    first, middle, last = space.shape
    return Stack(layers=tuple(layers), channels="first" if first < middle == last in _FILTERS else "last")


@ENCODERS.register("rllib")
class RllibEncoder(Encoder):
    """What `ModelSpec.from_rllib` gives, since a config does not say what its observations are."""

    fcnet_hiddens: Sizes = (256, 256)
    fcnet_activation: Activation = "tanh"
    fcnet_init: Init = Initializer(type="normc")
    conv_filters: tuple[tuple[Any, ...], ...] | None = None
    conv_activation: Activation = "relu"
    conv_init: Init = Initializer(type="glorot_uniform")
    post_fcnet_hiddens: Sizes = ()
    post_fcnet_activation: Activation | None = None
    """Left out, it is relu; but right after `fcnet_hiddens` RLlib goes on with their activation."""
    post_fcnet_init: Init = Initializer(type="normc")

    def sized(self, scores: int) -> Any:
        return _Sized(**dict(self), outputs=scores)

    def resolve(self, space: Space) -> Any:
        self._report_unused([_rank(leaf) for _, leaf in tree.leaves(space)])
        if _has_branches(space):
            post = {"hidden": self.post_fcnet_hiddens, "activation": self.post_fcnet_activation or "relu"}
            return self._branch(space).replace(**post, init=self.post_fcnet_init).resolve(space)
        return _stack(self._layers(space), space).resolve(space)

    def _layers(self, space: Space) -> list[Layer]:
        theirs = self.fcnet_activation if _rank(space) < 2 and self.fcnet_hiddens else None
        activation = self.post_fcnet_activation or theirs or "relu"
        if self.post_fcnet_hiddens and theirs not in (None, activation):
            warnings.warn(
                f"RLlib config: post_fcnet_hiddens get {activation}, as post_fcnet_activation says. RLlib ignores "
                f"that key for this space: set it to {theirs} for the network that it builds.",
                stacklevel=2,
            )
        return self._body(space) + _dense(self.post_fcnet_hiddens, activation, self.post_fcnet_init)

    def _report_unused(self, ranks: list[int]) -> None:
        for prefix, used in (("conv_", 3 in ranks), ("fcnet_", set(ranks) != {3})):
            for key, field in RllibEncoder.model_fields.items():
                if key.startswith(prefix) and not used and getattr(self, key) != field.default:
                    reason = "RLlib gives convolutions to a Box of rank 3, and dense layers to the rest"
                    warnings.warn(
                        f"RLlib config: {key} does not apply to this space: {reason}.", stacklevel=2
                    )

    def _branch(self, space: Space) -> Encoder:
        parts = tree.children(space)
        if parts is None:
            return _stack(self._body(space), space)
        inputs = {str(key): self._branch(part) for key, part in parts if any(tree.leaves(part))}
        return MultiInput(inputs=inputs)

    def _body(self, space: Any) -> list[Layer]:
        if _rank(space) != 3:
            return _dense(self.fcnet_hiddens, self.fcnet_activation, self.fcnet_init)
        side = space.shape[1]
        filters = self.conv_filters or (_FILTERS.get(side) if side in space.shape[::2] else None)
        if filters is None:
            raise SpecError(
                f"RLlib has no default filters for images of shape {space.shape}. Set conv_filters."
            )
        layers: list[Layer] = []
        for index, entry in enumerate(filters):
            if len(entry) not in (3, 4):
                raise SpecError(
                    f"conv_filters[{index}]: expected [channels, kernel, stride], got {list(entry)}."
                )
            # RLlib pads all but the last, unless a fourth entry says otherwise.
            padding: Any = entry[3] if len(entry) == 4 else "valid" if index == len(filters) - 1 else "same"
            geometry = dict(zip(("channels", "kernel", "stride"), entry, strict=False))
            layers.append(
                Conv(**geometry, padding=padding, activation=self.conv_activation, init=self.conv_init)
            )
        return layers


class _Sized(RllibEncoder):
    """Under `no_final_linear`, whose last layer gives the `outputs`."""

    outputs: Size

    def resolve(self, space: Space) -> Any:
        if _has_branches(space):
            raise SpecError("no_final_linear has no meaning for nested observations that hold an image.")
        return super().resolve(space)

    def _layers(self, space: Space) -> list[Layer]:
        alone = Dense(units=1, activation=self.post_fcnet_activation or "relu", init=self.fcnet_init)
        *body, last = super()._layers(space) or [alone]
        return [*body, last.replace(**{"channels" if isinstance(last, Conv) else "units": self.outputs})]


def _dense(sizes: Sizes, activation: str, init: Initializer) -> list[Layer]:
    return [Dense(units=units, activation=activation, init=init) for units in sizes]
