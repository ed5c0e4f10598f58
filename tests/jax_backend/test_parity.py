"""Each built-in part against torch, in one compiled pass. `--all-on-jax` also runs the whole check on each."""

import math

import numpy as np
import pytest
from gymnasium import spaces

import twinrl
from tests.models import THREE
from tests.parity.catalogue import ENTRIES
from twinrl.parity.check import Observations, call_batch_shape, random_weights, sample_call
from twinrl.parity.measure import Case
from twinrl.parity.twins import TwinCheck


@pytest.mark.slow
@pytest.mark.parametrize("name", ENTRIES)
def test_outputs_and_gradients_agree_in_training_mode(name):
    rng = np.random.default_rng(0)
    model = twinrl.build(*ENTRIES[name], "torch", dtype="float64")
    plan = model.plan
    weights = random_weights(plan, twinrl.get_weights(model), rng)
    twinrl.set_weights(model, weights)
    shape = call_batch_shape(plan, 0)
    call = sample_call(plan, rng, True, Observations(plan, None).batch(rng, shape, weights), shape)
    noise = None if plan.head is None else plan.draw_action_noise(rng, (math.prod(shape),))

    check = TwinCheck([model, twinrl.convert(model, "jax")], Case(call, noise), "random")
    check.across_backends()
    assert [each for each in check.comparisons if not each.ok] == []
    assert {"outputs", "gradients"} <= {each.quantity for each in check.comparisons}


@pytest.mark.slow
def test_the_whole_check_takes_jax_and_catches_an_edited_layer():
    spec = {"encoder": {"type": "stack", "layers": [{"type": "dense", "units": 5}, "layer_norm"]}}
    model = twinrl.build(spec, spaces.Box(-1, 1, (3,)), THREE, "jax")
    report = twinrl.check_parity(model)
    assert report.ok, str(report)
    compared = {(each.pair, each.quantity) for each in report.comparisons}
    assert {("jax vs torch", "gradients"), ("jax vs its functional form", "gradients")} <= compared

    twin = twinrl.convert(model, "torch")
    model.encoder.layers[1].epsilon = 1e-3
    assert "encoder.layers.1" in {each.where for each in twinrl.check_parity(twin, model).comparisons}


def test_a_backend_that_cannot_build_the_model_is_left_out_and_named():
    model = twinrl.build({}, spaces.Discrete(3, start=2**40), THREE, "numpy")
    report = twinrl.check_parity(model)
    assert report.ok
    assert any(note.startswith("jax is left out: obs: its integers") for note in report.notes)
