import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from tests.models import RAW, THREE, VECTOR, build, call, normal
from tests.parity.catalogue_towers import AUX
from tests.training.cases import PPO, SMALL

ROUTED = {"type": "routed", "tag": {"index": 0}, "routes": ["policy", "policy"]}


@pytest.mark.parametrize("head", [None, "actor_critic", "q", "critic", ROUTED], ids=str)
def test_further_outputs_beside_a_head(head, backend):
    model = build({"encoder": RAW, "head": head, "aux": AUX}, backend=backend)
    weights = twinrl.get_weights(model)
    obs = normal(2, 4)
    obs[:, 0] = [0, 1]
    outputs = call(model, obs, **({"action": np.array([0, 2])} if head == "critic" else {}))
    hidden = np.tanh(obs @ weights["aux.depth.hidden.0.kernel"] + weights["aux.depth.hidden.0.bias"])
    assert_allclose(
        outputs["depth"], hidden @ weights["aux.depth.output.kernel"] + weights["aux.depth.output.bias"]
    )
    assert_array_equal(outputs["trunk"], obs)


def test_the_features_are_those_after_the_memory():
    model = build({"memory": {"type": "gru", "size": 3}, "aux": {"features": "features"}})
    outputs = call(model, normal(2, 5, 4))
    assert_array_equal(outputs["features"][:, -1], outputs["state"]["memory.h"][:, 0])


@pytest.mark.parametrize(
    "name",
    [
        "value",
        "q_values",
        "features",
        "state",
        "action_mask",
        "action_gear",
        "obs",
        "state_memory_h",
        "Depth",
    ],
)
def test_a_name_that_means_something_else_is_refused(name):
    spec = {"memory": "gru", "aux": {name: {"type": "dense", "size": 1}}}
    with pytest.raises(twinrl.SpecError, match=rf"^aux\.{name}: "):
        twinrl.build(spec, VECTOR, spaces.Dict(gear=THREE), "numpy")


def test_training_leaves_their_layers_as_they_were(framework):
    config = {"env": "CartPole-v1", "model": {"encoder": SMALL, "aux": AUX}, "algorithm": PPO, "steps": 32}
    model = twinrl.train(config | {"evaluation": False}, framework, progress=False)
    initial = model.plan.initial_weights(0)
    moved = {
        name.partition(".")[0] for name, x in twinrl.get_weights(model).items() if (x != initial[name]).any()
    }
    assert moved == {"preprocessors", "encoder", "head"}
