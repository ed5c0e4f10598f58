"""Masks for a `MultiBinary`: two flags for each bit, which say whether it may be 0, and 1."""

import math

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import twinrl

OBSERVATIONS = spaces.Box(-1, 1, (2,))
OFF_ON_FREE = [1, 0, 0, 1, 1, 1]
MIXED = spaces.Dict(bits=spaces.MultiBinary(3), pick=spaces.Discrete(2))


def test_a_fixed_bit_is_never_drawn_otherwise_and_counts_in_no_measure(backend):
    model = twinrl.build({}, OBSERVATIONS, spaces.MultiBinary(3), backend)
    outputs = model(np.zeros((64, 2), np.float32), action_mask=np.tile(OFF_ON_FREE, (64, 1)))
    distribution = twinrl.distribution(model, outputs)
    read = distribution.ops.to_numpy
    actions, log_prob = distribution.sample_and_log_prob(np.random.default_rng(0))
    assert {tuple(row) for row in read(actions).tolist()} == {(0, 1, 0), (0, 1, 1)}
    assert_allclose(read(log_prob), math.log(0.5), rtol=1e-6)
    assert_allclose(read(distribution.entropy()), math.log(2), rtol=1e-6)
    assert_allclose(read(distribution.kl(distribution)), 0, atol=1e-6)
    assert_array_equal(np.exp(read(distribution.log_prob(np.tile([1, 0, 0], (64, 1))))), 0)


def test_a_bit_with_no_allowed_value_is_refused():
    policy = twinrl.Policy(twinrl.build({}, OBSERVATIONS, spaces.MultiBinary(2), "numpy"))
    with pytest.raises(twinrl.TwinRLError, match="masks every action among the flags 2 to 3"):
        policy.act(np.zeros(2), action_mask=[1, 1, 0, 0])


@pytest.mark.parametrize(
    ("mask", "bits"),
    [
        ([*OFF_ON_FREE, 0, 1], 2),
        ({"bits": np.reshape(OFF_ON_FREE, (3, 2)), "pick": [0, 1]}, 2),
        ([0, 1], 8),
        ({"pick": [0, 1]}, 8),
    ],
)
def test_beside_other_choices_a_mask_may_leave_the_bits_out(mask, bits):
    policy = twinrl.Policy(twinrl.build({}, OBSERVATIONS, MIXED, "numpy"))
    actions = [policy.act(np.zeros(2), action_mask=mask) for _ in range(100)]
    assert {int(action["pick"]) for action in actions} == {1}
    assert len({tuple(action["bits"]) for action in actions}) == bits


def test_a_mask_in_the_observation_may_leave_the_bits_out():
    observations = spaces.Dict(x=OBSERVATIONS, legal=spaces.MultiBinary(2))
    policy = twinrl.Policy(twinrl.build({"mask_key": "legal"}, observations, MIXED, "numpy"))
    assert {int(policy.act({"x": np.zeros(2), "legal": [0, 1]})["pick"]) for _ in range(20)} == {1}
