"""A spec's `aux`: further outputs, from the features that the head reads."""

from collections.abc import Collection, Mapping
from typing import Annotated

from pydantic import BeforeValidator

from twinrl.core.errors import SpecError
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.call import Forward
from twinrl.core.graph.initializers import HIDDEN, UNIT, Init
from twinrl.core.graph.scope import Scope
from twinrl.core.heads.building import check_output_name
from twinrl.core.specs.options import Size, Sizes
from twinrl.core.specs.places import at
from twinrl.core.specs.registry import AsDict, Piece, Registry, chosen_by

AUX_OUTPUTS: Registry["AuxOutput"] = Registry("aux output")
_STANDARD_OUTPUTS = (
    "dist_inputs",
    "value",
    "q_values",
    "atom_logits",
    "quantiles",
    "action_values",
    "features",
)
"""Callers take these to mean what they do in a built-in head, whichever head a model has."""


class AuxOutput(Piece):
    """One further output. Its fields are its options in a spec."""

    registry = AUX_OUTPUTS

    def build(self, scope: Scope, feature_size: int) -> Forward:
        """Declare its weights on `scope`, and return `forward(call, features)` for `[N, feature_size]`."""
        raise NotImplementedError


AUX_OUTPUTS.base = AuxOutput


@AUX_OUTPUTS.register("dense")
class DenseOutput(AuxOutput):
    """Gives `[N, size]`: a linear layer, after any `hidden` ones."""

    size: Size
    hidden: Sizes = ()
    activation: Activation = "tanh"
    init: Init = HIDDEN
    output_init: Init = UNIT

    def build(self, scope: Scope, feature_size: int) -> Forward:
        body, width = scope.hidden(feature_size, self.hidden, self.activation, self.init)
        output = scope.dense("output", width, self.size, self.output_init)
        return lambda call, features: output(call, body(call, features))


@AUX_OUTPUTS.register("features")
class FeaturesOutput(AuxOutput):
    """Gives the features themselves."""

    def build(self, scope: Scope, feature_size: int) -> Forward:
        return lambda call, features: features


def _none_is_empty(value: object) -> object:
    return {} if value is None else value


AuxSpecs = Annotated[
    dict[str, Annotated[AuxOutput, chosen_by(AuxOutput.choose), AsDict]], BeforeValidator(_none_is_empty)
]


def build_aux_outputs(
    scope: Scope, outputs: Mapping[str, AuxOutput], feature_size: int, taken: Collection[str]
) -> dict[str, Forward]:
    """Return `forward(call, features)` for each of `outputs`, by name. None may have a name that is `taken`."""
    forwards = {}
    for name, output in outputs.items():
        with at("aux", name):
            check_output_name(name)
            if name in taken:
                raise SpecError(
                    f"this model has an input or an output {name!r} already. Choose another name."
                )
            is_true_to_its_name = name == "features" and isinstance(output, FeaturesOutput)
            if name in _STANDARD_OUTPUTS and not is_true_to_its_name:
                raise SpecError(f"{name!r} is reserved for a head's output. Choose another name.")
            forwards[name] = output.build(scope.child("aux", name), feature_size)
    return forwards
