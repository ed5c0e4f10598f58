"""The check of a file, with the model itself standing in for the file."""

import numpy as np
import pytest

import twinrl
from tests.models import RAW, THREE, VECTOR, build
from twinrl.core.model.serving import Serving
from twinrl.interop.export.reference import Reference, sample_inputs
from twinrl.interop.export.verification import ExportCheckError, verify, verify_quantized


def constant_policy(logits):
    model = twinrl.build({"encoder": RAW, "head": "policy"}, VECTOR, THREE, "numpy")
    weights = twinrl.get_weights(model)
    twinrl.set_weights(
        model, {name: np.float32(logits) if x.ndim == 1 else 0 * x for name, x in weights.items()}
    )
    return Reference(Serving(model.plan, action_only=True), model)


def test_an_action_alone_may_settle_a_near_tie_either_way_and_no_other():
    assert verify(constant_policy([1, 1 + 2e-7, 0]), constant_policy([1 + 2e-7, 1, 0]).outputs, "c") == 0
    with pytest.raises(ExportCheckError, match="differs from the model in action"):
        verify(constant_policy([1, 1.0001, 0]), constant_policy([1.0001, 1, 0]).outputs, "c")


@pytest.mark.parametrize(("logits", "is_near"), [([1, 1 + 2e-7, 0], True), ([1, 1.0001, 0], False)])
def test_a_near_tie_is_noticed(logits, is_near):
    reference = constant_policy(logits)
    assert reference.has_near_tie(sample_inputs(reference.serving, np.random.default_rng(0), 2)) == is_near


def test_a_quantised_file_may_differ_in_its_numbers_but_not_in_its_masks():
    model = build({}, dtype="float32")
    reference = Reference(Serving(model.plan, action_mask=True), model)

    def changing(change):
        return lambda inputs: (
            (outputs := reference.outputs(inputs)) | {"dist_inputs": change(outputs["dist_inputs"])}
        )

    assert verify_quantized(reference, changing(lambda logits: logits + 0.5), "onnx") > 0.1
    with pytest.raises(ExportCheckError, match="dist_inputs has a NaN, or other masked places"):
        verify_quantized(reference, changing(lambda logits: logits.clip(-65504)), "onnx")


def test_a_file_that_lacks_an_output_or_has_another_is_refused_by_name():
    reference = constant_policy([1, 2, 3])
    with pytest.raises(ExportCheckError, match="gives action and best"):
        verify(reference, lambda inputs: {"best": reference.outputs(inputs)["action"]}, "onnx")


@pytest.mark.parametrize("output", ["action", "probabilities", "dist_inputs", "value"])
def test_each_output_of_a_file_is_held_to_the_models_own(output):
    model = twinrl.build({}, VECTOR, THREE, "numpy")
    reference = Reference(Serving(model.plan), model)

    def file(inputs):
        outputs = reference.outputs(inputs)
        return outputs | {output: outputs[output][::-1]}

    with pytest.raises(ExportCheckError, match=f"in {output} by"):
        verify(reference, file, "onnx")
