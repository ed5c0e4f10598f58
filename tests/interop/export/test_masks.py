"""An exported file obeys its mask, and marks a row that allows nothing."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import twinrl

OBSERVATIONS = spaces.Box(-1, 1, (2,))


class OwnCategorical(twinrl.Distribution):
    masked_parameter = "scores"

    @classmethod
    def parameters(cls, space, options):
        return {"scores": (int(space.n),)}

    @classmethod
    def noise(cls, space, options):
        return {"gumbel": ("gumbel", (int(space.n),))}

    def draw(self, noise):
        return self.ops.argmax(self.params["scores"] + noise["gumbel"])

    def mode(self):
        return self.ops.argmax(self.params["scores"])

    def log_prob(self, actions):
        return self.ops.pick(self.ops.log_softmax(self.params["scores"]), actions)


def draw(exported, model, masks, noise):
    _, run = exported(model, action_mask=True, sample=True)
    obs = np.zeros((len(masks), 2), np.float32)
    return run({"obs": obs, "action_mask": np.array(masks, bool), "noise": np.array(noise, np.float32)})


@pytest.mark.slow
def test_a_custom_distribution_marks_a_row_that_allows_nothing(exported, own_registries):
    twinrl.register_distribution("own_categorical", OwnCategorical)
    model = twinrl.build(
        {"head": {"distribution": "own_categorical"}}, OBSERVATIONS, spaces.Discrete(2), "numpy"
    )
    outputs = draw(exported, model, [[0, 1], [0, 0]], np.zeros((2, 2)))
    assert_array_equal(outputs["action"], [1, -1])
    assert_allclose(outputs["log_prob"], [0, np.nan])


@pytest.mark.slow
def test_masked_bits_hold_against_any_noise(exported):
    model = twinrl.build({}, OBSERVATIONS, spaces.MultiBinary(2), "numpy")
    outputs = draw(exported, model, [[1, 0, 0, 1], [1, 1, 0, 0]], [[0, 1], [0, 0]])
    assert_array_equal(outputs["action"], [[0, 1], [-1, -1]])
    assert_allclose(outputs["log_prob"], [0, np.nan])
    assert_array_equal(outputs["probabilities"][0], [0, 1])
