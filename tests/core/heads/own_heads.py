"""Heads as users write them, on public names alone."""

import numpy as np
from gymnasium import spaces

import twinrl

BINS = np.array([-4.0, -2.0, 0.0, 2.0, 4.0])


class TwoHot(twinrl.Head):
    """An actor-critic whose value is the mean of a distribution over `BINS`."""

    outputs = ("dist_inputs", "value", "value_logits")

    distribution: str | None = None

    def build(self, scope, context):
        policy = scope.dense("policy", context.feature_size, context.score_size)
        value = scope.dense("value", context.value_feature_size, len(BINS))

        def forward(call, inputs):
            ops = call.ops
            logits = value(call, inputs.value_features)
            return {
                "dist_inputs": policy(call, inputs.features),
                "value": ops.sum(ops.softmax(logits) * ops.asarray(BINS), axis=-1),
                "value_logits": logits,
            }

        return forward

    def value_loss(self, ops, outputs, returns):
        distances = ops.abs(ops.clip(returns, -4.0, 4.0)[..., None] - ops.asarray(BINS))
        return -ops.sum(ops.relu(1 - distances / 2) * ops.log_softmax(outputs["value_logits"]), axis=-1)


class Dynamics(twinrl.Head):
    """Gives a change of two numbers, for a discrete action and a duration."""

    outputs = ("change",)

    def extra_inputs(self, action_space):
        return {"action": action_space, "duration": spaces.Box(0, 1, ())}

    def build(self, scope, context):
        count = int(context.action_space.n)
        rate = scope.dense("rate", context.feature_size + count, 2)

        def forward(call, inputs):
            action = call.ops.one_hot(inputs.extra["action"], count)
            pair = call.ops.concat([inputs.features, action])
            return {"change": rate(call, pair) * inputs.extra["duration"][:, None]}

        return forward


class OnlyPositive(twinrl.Head):
    """An actor-critic that allows an action only where that number of the observation is positive."""

    outputs = ("dist_inputs", "value", "action_mask")

    def build(self, scope, context):
        policy = scope.dense("policy", context.feature_size, context.score_size)
        value = scope.dense("value", context.value_feature_size, 1)

        def forward(call, inputs):
            return {
                "dist_inputs": policy(call, inputs.features),
                "value": value(call, inputs.value_features)[:, 0],
                "action_mask": inputs.obs[:, : context.mask_size] > 0,
            }

        return forward


twinrl.register_head("only_positive", OnlyPositive)
twinrl.register_head("two_hot", TwoHot)
twinrl.register_head("dynamics", Dynamics)
