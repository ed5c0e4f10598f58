"""A user's head rules actions out by giving an `action_mask`."""

import numpy as np
import pytest
from gymnasium import spaces

import twinrl
from tests.core.heads.own_heads import OnlyPositive
from tests.models import THREE, VECTOR, build, call
from tests.training.cases import DQN, PPO
from tests.training.toy_envs import Toy


class MaskedQ(twinrl.Head):
    outputs = ("q_values", "action_mask")

    def build(self, scope, context):
        q = scope.dense("q", context.feature_size, context.score_size)
        return lambda call, inputs: {
            "q_values": q(call, inputs.features),
            "action_mask": inputs.obs[:, :3] > 0,
        }


def giving(make_mask):
    class Giving(twinrl.Head):
        outputs = ("dist_inputs", "action_mask")

        def build(self, scope, context):
            def forward(call, inputs):
                return {
                    "dist_inputs": inputs.obs[:, : context.score_size],
                    "action_mask": make_mask(inputs.obs),
                }

            return forward

    return {"head": Giving}


def test_it_joins_the_callers_mask(backend):
    model = build({"head": OnlyPositive}, backend=backend)
    outputs = call(model, [[1, -1, 1, 0]], action_mask=[[0, 1, 1]])
    assert outputs["action_mask"].tolist() == [[False, False, True]]
    assert (outputs["dist_inputs"] == np.finfo(float).min).tolist() == [[True, True, False]]
    with pytest.raises(twinrl.TwinRLError, match="masks every action"):
        twinrl.Policy(model).act([-1, -1, -1, 0])


def test_a_mask_of_a_wrong_shape_or_value_is_refused(own_registries):
    with pytest.raises(twinrl.SpecError, match=r"action_mask must have the shape \[N, 3\]"):
        build(giving(lambda obs: obs > 0))
    with pytest.raises(twinrl.SpecError, match="cannot give an action_mask"):
        build(giving(lambda obs: obs > 0), action_space=VECTOR)
    with pytest.raises(twinrl.TwinRLError, match="expected 1 for an allowed action"):
        build(giving(lambda obs: obs[:, :3]))([[0, -1e9, 0, 0]])


class OnlyTheHeadKnows(Toy):
    observation_space, action_space = spaces.Box(-1, 1, (3,)), THREE

    def observe(self):
        return np.float32([1, 2 * self.cue - 1, 1 - 2 * self.cue])

    def reward(self, action):
        if self.observe()[action] < 0:
            pytest.fail("a masked action was taken")  # Not an `Exception`, so no handler swallows it.
        return action


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "head"), [(PPO, OnlyPositive), (DQN, MaskedQ)])
def test_a_run_obeys_it_even_in_random_play(own_registries, capsys, algorithm, head):
    config = {"env": OnlyTheHeadKnows, "algorithm": algorithm, "model": {"head": head}, "steps": 96}
    twinrl.train(config, "torch", progress=True)
    assert "only the model's head knows" in "".join(capsys.readouterr())
