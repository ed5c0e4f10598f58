"""SAC's critics from a checkpoint of format 1. The golden runs show the usual case, and these the rare ones."""

import numpy as np
import pytest
from gymnasium import spaces

import twinrl
from tests.algorithms.test_ppo_dqn_sac import train_state, vector_space
from twinrl.algorithms.sac import Sac
from twinrl.migrations.checkpoints import fit_to_networks, upgrade


class Gain(twinrl.Preprocessor):
    """It learns, and its weight sorts after those of a head."""

    def build(self, scope, space):
        gain = scope.weight("gain", (), 1.0)
        return lambda call, obs: obs * gain(call), space


def repacked(critic, vector):
    """Return the critics' vectors after the migration, for two observed numbers and one action."""
    spec = {"head": {"type": "policy", "distribution": "squashed_gaussian"}}
    state = train_state(Sac(critic=critic), "torch", spec, vector_space(2), spaces.Box(-1, 1, (1,)))
    names = ("critics", "critics.target", "critics.first", "critics.second")
    trainer = {"vectors": dict.fromkeys(names, np.array(vector)), "tally": {}}
    content = upgrade({"step": 0, "state": {"trainer": trainer}}, version=1)
    vectors = fit_to_networks(content["state"]["trainer"], state.networks)["vectors"]
    return [vectors[name.replace("critics", "critic")].tolist() for name in names]


@pytest.mark.parametrize(
    ("critic", "saved", "expected"),
    [
        # Each twin had its gain, and then its head's bias and kernel.
        (
            {"preprocessors": [Gain()]},
            [9, 1, 2, 3, 4, 19, 11, 12, 13, 14],
            [1, 2, 3, 4, 9, 11, 12, 13, 14, 19],
        ),
        # Each twin had the offset and the scale of a norm on its three inputs, which stay.
        ({"layer_norm": True}, list(range(20)), list(range(20))),
        # It does not fit the config, which is for the run to refuse.
        ({}, [1, 2, 3], [1, 2, 3]),
    ],
    ids=["a preprocessor that learns", "a norm with no hidden layer", "another size"],
)
def test_weights_targets_and_slots_come_in_todays_order(critic, saved, expected):
    assert repacked(critic | {"hidden": []}, saved) == [expected] * 4
