"""Implicit quantile networks (Dabney et al., 2018), as a head that is written once and runs on every backend.

twinrl train examples/training/iqn-cartpole.yaml --out runs/iqn
"""

import numpy as np

import twinrl


class Iqn(twinrl.Head):
    """Gives each action's return at `samples` fractions of its distribution. A Q-value is their mean."""

    outputs = ("q_values", "quantiles", "fractions")

    samples: int = 8
    cosines: int = 64
    hidden: tuple[int, ...] = (128,)

    def build(self, scope, context):
        draw_fractions = scope.noise("fractions", "uniform", (self.samples,))
        embed = scope.dense("embedding", self.cosines, context.feature_size)
        mlp = scope.mlp("q", context.feature_size, self.hidden, context.score_size, activation="relu")
        frequencies = np.pi * np.arange(self.cosines)
        evenly_spaced = (np.arange(self.samples) + 0.5) / self.samples

        def forward(call, inputs):
            ops = call.ops
            fractions = draw_fractions(call, inputs.features)  # [N, samples]
            if not call.training:  # Acting and exported files need no randomness.
                fractions = ops.broadcast_to(ops.asarray(evenly_spaced), ops.shape(fractions))
            cosines = ops.cos(fractions[..., None] * ops.asarray(frequencies))
            mixed = inputs.features[:, None] * ops.relu(embed(call, cosines))  # [N, samples, features]
            quantiles = ops.transpose(mlp(call, mixed), (0, 2, 1))  # [N, actions, samples]
            return {"q_values": ops.mean(quantiles, axis=-1), "quantiles": quantiles, "fractions": fractions}

        return forward

    def q_loss(self, ops, transition):
        """The quantile Huber loss, over every pair of a quantile and a target."""
        next_quantiles = transition.of_next_action("quantiles")
        targets = transition.reward[..., None] + transition.discount[..., None] * next_quantiles
        errors = targets[..., None, :] - transition.of_action("quantiles")[..., None]
        huber = ops.where(ops.abs(errors) <= 1, 0.5 * errors * errors, ops.abs(errors) - 0.5)
        weights = ops.abs(transition.outputs["fractions"][..., None] - ops.cast(errors < 0))
        return ops.sum(ops.mean(weights * huber, axis=-1), axis=-1)


twinrl.register_head("iqn", Iqn)
