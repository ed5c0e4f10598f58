"""The policy over candidates."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from scipy.special import softmax

import twinrl
from tests.models import RAW, VECTOR, build, normal
from twinrl.core.model.spec import ModelSpec

OFFERS = spaces.Dict(items=spaces.Sequence(spaces.Box(-9, 9, (2,))), state=VECTOR)
FOUR = spaces.Discrete(4)


def test_each_candidate_gets_a_logit_and_padding_is_never_chosen(backend):
    head = {"type": "actor_critic", "candidates_key": "items", "hidden": [3]}
    model = build({"encoder": RAW, "head": head}, OFFERS, FOUR, backend)
    weights, state, items = twinrl.get_weights(model), normal(1, 4), normal(3, 2, seed=1)

    def linear(name, x):
        return x @ weights[f"head.policy.{name}.kernel"] + weights[f"head.policy.{name}.bias"]

    logits = linear("output", np.tanh(linear("hidden.0", np.c_[state.repeat(3, 0), items])))[:, 0]
    obs = {"items": [items], "state": state}
    outputs = twinrl.predict(model, obs)
    assert_allclose(softmax(outputs["dist_inputs"][0]), [*softmax(logits), 0])
    masked = twinrl.predict(model, obs, action_mask=[[0, 1, 1, 1]])
    assert_allclose(softmax(masked["dist_inputs"][0]), [0, *softmax(logits[1:]), 0])
    assert twinrl.Policy(model).act({"items": items[:1], "state": state[0]}) == 0


def test_by_default_the_state_changes_the_choice_also_in_a_spec_that_was_written_out():
    written = ModelSpec.read({"head": {"type": "policy", "Candidates-Key": "items"}}).to_dict()
    model, items = build(written, OFFERS, FOUR), normal(4, 2)
    first, second = softmax(model({"items": [items, items], "state": normal(2, 4)})["dist_inputs"], 1)
    assert np.abs(first - second).max() > 1e-3


@pytest.mark.parametrize(
    ("options", "actions", "message"),
    [
        ({"candidates_key": "state"}, FOUR, r"head\.candidates_key: must name a Sequence"),
        ({"candidates_key": "items"}, VECTOR, r"head: .* needs the action space Discrete\(n\)"),
        ({"candidates_key": "items", "output_layer": False}, FOUR, "does not score the candidates"),
        ({"candidate_encoder": RAW}, FOUR, "head: candidate_encoder needs a candidates_key"),
    ],
)
def test_what_cannot_point_is_refused(options, actions, message):
    with pytest.raises(twinrl.SpecError, match=message):
        build({"head": {"type": "policy", **options}}, OFFERS, actions)
