"""The encoder that RLlib's catalogue picks for a space. It resolves to ordinary encoders."""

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
from twinrl.core.ops import Shape
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import Size, Sizes

# RLlib's filters for a square image, by its side.
DEFAULT_FILTERS = {
    96: [(16, 8, 4), (32, 4, 2), (256, 11, 2)],
    84: [(16, 8, 4), (32, 4, 2), (256, 11, 1)],
    64: [(16, 4, 2), (32, 4, 2), (64, 4, 2), (128, 4, 2)],
    42: [(16, 4, 2), (32, 4, 2), (256, 11, 1)],
    10: [(16, 5, 2), (32, 5, 2)],
}


def box_rank(space: Space) -> int:
    """Return the number of axes of a `Box`, and 0 for any other space."""
    return len(space.shape) if isinstance(space, spaces.Box) else 0


def _has_branches(space: Space) -> bool:
    """Return whether RLlib gives each leaf its own network, as it does for a nested space that holds a grid."""
    return tree.children(space) is not None and any(box_rank(leaf) > 1 for _, leaf in tree.leaves(space))


def _stack(layers: list[Layer], space: Space) -> Stack:
    """RLlib's images have their channels last. A stack of its standard frames, such as (4, 84, 84), cannot."""
    if not isinstance(space, spaces.Box) or box_rank(space) != 3:
        return Stack(layers=tuple(layers))
    first, middle, last = space.shape
    is_frame_stack = middle == last and last in DEFAULT_FILTERS and first < middle
    return Stack(layers=tuple(layers), channels="first" if is_frame_stack else "last")


@ENCODERS.register("rllib")
class RllibEncoder(Encoder):
    """RLlib's choice of network for the observation space. `ModelSpec.from_rllib` gives it."""

    fcnet_hiddens: Sizes = (256, 256)
    fcnet_activation: Activation = "tanh"
    fcnet_init: Init = Initializer(type="normc")
    conv_filters: tuple[tuple[Any, ...], ...] | None = None
    conv_activation: Activation = "relu"
    conv_init: Init = Initializer(type="glorot_uniform")
    post_fcnet_hiddens: Sizes = ()
    post_fcnet_activation: Activation | None = None
    """Left out, it is relu. Right after `fcnet_hiddens`, RLlib ignores it and goes on with their activation."""
    post_fcnet_init: Init = Initializer(type="normc")

    def with_output_size(self, size: int) -> Encoder:
        return _NoFinalLinear(**dict(self), outputs=size)

    def resolve(self, space: Space) -> Encoder:
        if not _has_branches(space):
            return _stack(self._layers(space), space).resolve(space)
        joined = self._branch(space).replace(
            hidden=self.post_fcnet_hiddens,
            activation=self.post_fcnet_activation or "relu",
            init=self.post_fcnet_init,
        )
        return joined.resolve(space)

    def _layers(self, space: Space) -> list[Layer]:
        """Return the layers for a space with no branches: the body, then `post_fcnet_hiddens`."""
        follows_fcnet = box_rank(space) < 2 and self.fcnet_hiddens
        activation = self.fcnet_activation if follows_fcnet else self.post_fcnet_activation or "relu"
        return self._body(space) + _dense(self.post_fcnet_hiddens, activation, self.post_fcnet_init)

    def _branch(self, space: Space) -> Encoder:
        parts = tree.children(space)
        if parts is None:
            return _stack(self._body(space), space)
        inputs = {str(key): self._branch(part) for key, part in parts if any(tree.leaves(part))}
        return MultiInput(inputs=inputs)

    def _body(self, space: Space) -> list[Layer]:
        if isinstance(space, spaces.Box) and box_rank(space) == 3:
            return self._convolutions(space.shape)
        return _dense(self.fcnet_hiddens, self.fcnet_activation, self.fcnet_init)

    def _convolutions(self, shape: Shape) -> list[Layer]:
        side = shape[1]
        is_square = side in (shape[0], shape[2])
        filters = self.conv_filters or (DEFAULT_FILTERS.get(side) if is_square else None)
        if filters is None:
            raise SpecError(f"RLlib has no default filters for images of shape {shape}. Set conv_filters.")
        layers: list[Layer] = []
        for index, entry in enumerate(filters):
            if len(entry) not in (3, 4):
                raise SpecError(
                    f"conv_filters[{index}]: expected [channels, kernel, stride], got {list(entry)}."
                )
            # RLlib pads all but the last, unless a fourth entry says otherwise.
            default_padding = "valid" if index == len(filters) - 1 else "same"
            options = {"padding": default_padding, "activation": self.conv_activation, "init": self.conv_init}
            written = dict(zip(("channels", "kernel", "stride", "padding"), entry, strict=False))
            layers.append(Conv.read(options | written))
        return layers


class _NoFinalLinear(RllibEncoder):
    """The encoder under RLlib's `no_final_linear`. Its last layer is resized to give the `outputs`."""

    outputs: Size

    def resolve(self, space: Space) -> Encoder:
        if _has_branches(space):
            raise SpecError("no_final_linear has no meaning for nested observations that hold an image.")
        return super().resolve(space)

    def _layers(self, space: Space) -> list[Layer]:
        layers = super()._layers(space)
        if not layers:
            return _dense((self.outputs,), self.post_fcnet_activation or "relu", self.fcnet_init)
        *body, last = layers
        if isinstance(last, Conv):
            return [*body, last.replace(channels=self.outputs)]
        return [*body, last.replace(units=self.outputs)]


def _dense(sizes: Sizes, activation: str, init: Initializer) -> list[Layer]:
    return [Dense(units=units, activation=activation, init=init) for units in sizes]
