import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose
from torch import nn

import twinrl
from tests.models import THREE, VECTOR, build, call, normal
from twinrl.core.errors import InputError
from twinrl.numpy_backend.ops import NUMPY_OPS

TORQUE = spaces.Box(np.float32([0, -3]), np.float32([4, 3]))
ENSEMBLE = {"head": {"type": "critic", "hidden": [5], "ensemble": 3, "layer_norm": True}}


def torch_mlp(weights, place, member=...):
    """One hidden layer with a layer norm, holding the weights at `place`, or those of one member."""

    def weight(name):
        return torch.tensor(weights[f"{place}.{name}"][member])

    inputs, size = weight("hidden.0.kernel").shape
    mlp = nn.Sequential(nn.Linear(inputs, size), nn.LayerNorm(size), nn.ReLU(), nn.Linear(size, 1)).double()
    values = [weight("hidden.0.kernel").T, weight("hidden.0.bias")]
    values += [weight("hidden.0.norm.scale"), weight("hidden.0.norm.offset")]
    values += [weight("output.kernel").T, weight("output.bias")]
    mlp.load_state_dict(dict(zip(mlp.state_dict(), values, strict=True)))
    return mlp


def by_hand(model, obs, action):
    pair = torch.cat([torch.tensor(obs), (action - torch.tensor([2, 0])) / torch.tensor([2, 3])], 1)
    return torch.cat([torch_mlp(twinrl.get_weights(model), "head.critic", i)(pair) for i in range(3)], 1)


def test_an_ensemble_equals_separate_torch_critics(backend):
    model, obs, action = build(ENSEMBLE, VECTOR, TORQUE, backend), normal(6, 4), normal(6, 2, seed=1)
    expected = by_hand(model, obs, torch.tensor(action)).detach()
    assert_allclose(call(model, obs, action=action)["action_values"], expected)
    assert_allclose(twinrl.predict(model, obs, action=action)["action_values"], expected)


def test_gradients_reach_a_continuous_action(framework):
    model, obs = build(ENSEMBLE, VECTOR, TORQUE, framework), normal(6, 4)
    action = torch.tensor(normal(6, 2, seed=1), requires_grad=True)
    (expected,) = torch.autograd.grad(by_hand(model, obs, action).sum(), action)
    if framework == "torch":
        (found,) = torch.autograd.grad(model(obs, action=action)["action_values"].sum(), action)
    elif framework == "jax":
        import jax

        with jax.enable_x64(True):
            found = jax.grad(lambda a: model(obs, action=a)["action_values"].sum())(action.detach().numpy())
    else:
        import tensorflow as tf

        variable = tf.Variable(action.detach().numpy())
        with tf.GradientTape() as tape:
            values = model(obs, action=variable)["action_values"]
        found = tape.gradient(values, variable)
    assert_allclose(found, expected)


def test_each_kind_of_action_is_encoded():
    # The components of the Box are bounded, unbounded and fixed.
    box = spaces.Box(np.float32([2, -np.inf, 7]), np.float32([6, np.inf, 7]))
    actions = spaces.Dict(a=spaces.Tuple([spaces.Discrete(3, start=1), box]), b=spaces.MultiBinary(2))
    model = build({"head": {"type": "critic", "hidden": [], "ensemble": 8}}, VECTOR, actions)
    member_reads_column = np.eye(12)[4:, :, None]
    twinrl.set_weights(
        model, {"head.critic.output.kernel": member_reads_column, "head.critic.output.bias": np.zeros((8, 1))}
    )
    outputs = model(normal(1, 4), action={"a": ([3], [[5.0, -9.0, 7.0]]), "b": [[1, 0]]})
    assert_allclose(outputs["action_values"], [[0, 0, 1, 0.5, -9, 0, 1, 0]])


def test_by_default_members_share_no_weights_and_each_starts_as_a_lone_critic():
    weights = twinrl.get_weights(
        twinrl.build({"head": {"type": "critic", "ensemble": 4}}, VECTOR, THREE, "numpy")
    )
    assert {x.shape[0] for x in weights.values()} == {4}
    kernels = weights["head.critic.hidden.1.kernel"].reshape(4, 256 * 256)
    assert_allclose(np.abs(kernels).max(1), 1 / 16, rtol=1e-3)
    assert_allclose(np.corrcoef(kernels), np.eye(4), atol=0.02)


def test_with_memory_the_action_is_apart_from_the_previous_action_and_padding_is_not_read():
    spec = {
        "memory": {"type": "gru", "size": 3, "prev_actions": 1},
        "head": {"type": "critic", "hidden": [8]},
    }
    model, obs = build(spec), normal(1, 3, 4)

    def values(action):
        return model(obs, action=[action], prev_action=[[0, 1, 2]], lengths=[2])["action_values"][0, :, 0]

    assert (values([0, 1, 99]) != values([2, 1, -5])).tolist() == [True, False, False]


def test_head_inputs_complete_a_gathered_batch():
    model, obs, action = build(ENSEMBLE, VECTOR, TORQUE), normal(6, 4), normal(6, 2)
    runtime, inputs = model.twinrl_runtime, {"obs": obs}
    inputs |= model.plan.head_inputs(NUMPY_OPS, inputs, action=action)
    assert_allclose(runtime.predict(inputs)["action_values"], model(obs, action=action)["action_values"])
    with pytest.raises(InputError, match="action is needed"):
        runtime.predict({"obs": obs})


@pytest.mark.parametrize(
    ("actions", "arguments", "message"),
    [
        (THREE, {}, r"action is needed.*model\(obs, action=\.\.\.\)"),
        (THREE, {"actions": [0, 1]}, "unknown argument 'actions'.*action"),
        (THREE, {"action": [0, 1, 2]}, r"action: expected the shape \(2,\)"),
        (THREE, {"action": [0, 3]}, "action: row 1 holds 3"),
        (TORQUE, {"action": [[0, 0], [0, np.nan]]}, "action: row 1 holds nan"),
        (THREE, {"action": [0, 1], "action_mask": np.ones((2, 3))}, "gives action_values, and no actions"),
    ],
)
def test_a_wrong_call_is_refused(actions, arguments, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.predict(build(ENSEMBLE, VECTOR, actions), normal(2, 4), **arguments)


def test_a_value_head_equals_a_torch_mlp_and_does_not_act(backend):
    model = build({"head": {"type": "value", "hidden": [5], "layer_norm": True}}, backend=backend)
    obs = normal(6, 4)
    expected = torch_mlp(twinrl.get_weights(model), "head.value")(torch.tensor(obs))[:, 0]
    assert_allclose(call(model, obs)["value"], expected.detach())
    with pytest.raises(InputError, match="value head gives value, and no actions"):
        twinrl.Policy(model)
