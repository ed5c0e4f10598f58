"""The comparison of a file with its model, with a NumPy function standing in for the file."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import twinrl
from tests.models import THREE, VECTOR, build
from tests.parity.catalogue import SMALL
from twinrl.core.model.serving import Serving
from twinrl.interop.export.behaviour import Trials
from twinrl.interop.export.reference import Reference
from twinrl.interop.export.unwrapping import playable_env


class Masked(gym.Env):
    """Pays each action's number, and refuses a masked one."""

    observation_space, action_space = VECTOR, THREE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        return self.np_random.uniform(-2, 2, 4).astype(np.float32)

    def action_masks(self):
        return np.arange(3) != self.steps % 3

    def step(self, action):
        assert self.action_masks()[action]
        self.steps += 1
        return self.observe(), float(action), self.steps == 12, False, {}


def test_a_faithful_file_earns_the_return_of_evaluate_with_memory_and_masks():
    memory = {"type": "gru", "size": 8, "prev_actions": 1, "prev_rewards": 1}
    model = build({"encoder": SMALL, "memory": memory}, dtype="float32")
    serving = Serving(model.plan, action_mask=True)
    found = Trials(serving, model, playable_env(model, Masked)).compare(Reference(serving, model).outputs)
    assert found.changed_actions == 0
    assert found.return_before == found.return_after == twinrl.evaluate(model, Masked).mean_return


@pytest.mark.parametrize(("shift", "changed"), [(0.03, 0.0), (0.05, 1.0)])
def test_a_continuous_action_has_changed_past_a_hundredth_of_its_range(shift, changed):
    model = build({"encoder": SMALL}, VECTOR, spaces.Box(-2, 2, (2,)), dtype="float32")
    serving = Serving(model.plan, sample=True)
    reference = Reference(serving, model)

    def shifted(inputs):
        return {"action": reference.outputs(inputs)["action"] + np.float32([shift, 0])}

    found = Trials(serving, model, None).compare(shifted)
    assert found[:3] == pytest.approx((changed, shift / 2, shift), abs=1e-6)
