"""A memory that takes its previous actions as they were drawn."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl
from twinrl.core.model.tensor_names import state_name
from twinrl.interop.export.reference import next_state
from twinrl.interop.opening import open_export

ACTIONS = spaces.Dict(gear=spaces.Discrete(3), steer=spaces.Box(-0.001, 0.001, (2,)))


@pytest.mark.slow
def test_a_file_keeps_the_unclipped_action_as_state_and_acts_as_the_policy_does(tmp_path):
    spec = {
        "memory": {"type": "gru", "size": 4, "prev_actions": 1, "clip_actions": False},
        "head": {"type": "policy", "output_init": "normal"},
    }
    model = twinrl.build(spec, spaces.Box(-1, 1, (3,)), ACTIONS, "numpy")
    exported = twinrl.export(model, tmp_path / "policy.onnx", "onnx")
    assert not [name for name in exported.inputs if name.startswith("prev_action")]

    run, policy = open_export(tmp_path / "policy.onnx", "onnx"), twinrl.Policy(model)
    state = {name: np.zeros((1, *shape), dtype) for name, (dtype, shape) in exported.inputs.items()}
    carried = None
    for obs in np.random.default_rng(0).uniform(-1, 1, (4, 1, 3)).astype(np.float32):
        state = next_state(run(state | {"obs": obs}))
        carried = policy.step(obs, carried, deterministic=True).state
        for key in model.plan.state_shapes:
            assert_allclose(state[state_name(key)], carried[key], atol=1e-5)
    assert np.abs(state["state_wrappers_action"][0, 1:]).max() > 0.001
