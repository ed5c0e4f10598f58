import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from twinrl.core.errors import SpecError
from twinrl.core.learning.optimizers import Optimizer, StepSizes, clip_by_norm, polyak_update

RULES = [
    ({}, torch.optim.Adam, {"eps": 1e-5}),
    ({"beta1": 0.5, "beta2": 0.9, "epsilon": 0.1}, torch.optim.Adam, {"betas": (0.5, 0.9), "eps": 0.1}),
    ({"beta1": 0, "beta2": 0}, torch.optim.Adam, {"betas": (0.0, 0.0), "eps": 1e-5}),
    ({"weight_decay": 0.3}, torch.optim.AdamW, {"eps": 1e-5, "weight_decay": 0.3}),
    ({"type": "rmsprop"}, torch.optim.RMSprop, {"eps": 1e-5}),
    (
        {"type": "RMSprop", "decay": 0.8, "momentum": 0.7, "epsilon": 0.1},
        torch.optim.RMSprop,
        {"alpha": 0.8, "momentum": 0.7, "eps": 0.1},
    ),
    ("sgd", torch.optim.SGD, {}),
    ({"type": "sgd", "momentum": 0.9}, torch.optim.SGD, {"momentum": 0.9}),
]


def descend(ops, rule, weights, gradients, rates):
    weights = ops.asarray(weights)
    descent = rule.build()
    slots = {slot: ops.zeros(weights.shape) for slot in descent.rule.slots}
    for step, (gradient, rate) in enumerate(zip(gradients, rates, strict=True), start=1):
        sizes = StepSizes(*(ops.asarray(float(x)) for x in descent.step_sizes(rate, step)))
        weights, slots = descent.step(ops, weights, ops.asarray(gradient), slots, sizes)
    return ops.to_numpy(weights)


@pytest.mark.parametrize(("settings", "reference", "arguments"), RULES)
def test_each_rule_follows_torch_optim_under_a_changing_rate(ops, settings, reference, arguments):
    rng = np.random.default_rng(0)
    start, gradients = rng.normal(size=6), rng.normal(size=(12, 6)) * np.logspace(-6, 1, 6)
    rates = np.linspace(0.1, 0.01, 12)
    parameter = torch.tensor(start, requires_grad=True)
    theirs = reference([parameter], lr=1.0, **arguments)
    for gradient, rate in zip(gradients, rates, strict=True):
        theirs.param_groups[0]["lr"], parameter.grad = rate, torch.tensor(gradient)
        theirs.step()
    ours = descend(ops, Optimizer.model_validate(settings), start, gradients, rates)
    assert_allclose(ours - start, parameter.detach().numpy() - start, rtol=1e-8)


def test_adams_first_step_by_hand(ops):
    assert_allclose(descend(ops, Optimizer(), [0.0], [[1e-4]], [1e-3]), [-1e-3 / 1.1])


@pytest.mark.parametrize(("limit", "expected"), [(1.0, [0.6, 0.8]), (10.0, [3, 4]), (None, [3, 4])])
def test_clipping_scales_only_a_long_gradient(ops, limit, expected):
    clipped, norm = clip_by_norm(ops, ops.asarray([3.0, 4.0]), limit)
    assert_allclose(ops.to_numpy(clipped), expected)
    assert ops.to_numpy(norm) == 5


def test_a_zero_gradient_stays_zero(ops):
    assert_array_equal(ops.to_numpy(clip_by_norm(ops, ops.zeros([2]), 0.5)[0]), [0, 0])


def test_a_target_rate_of_one_copies_exactly():
    target, online = np.array([1e8, 2.0], np.float32), np.array([0.1, 4.0], np.float32)
    assert_array_equal(polyak_update(target, online, 1.0), online)
    assert polyak_update(target, online, 0.25)[1] == 2.5


def test_a_setting_of_another_rule_is_refused():
    with pytest.raises(SpecError, match="sgd has no beta1"):
        Optimizer(type="sgd", beta1=0.9)
