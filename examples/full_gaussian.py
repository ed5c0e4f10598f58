"""A Gaussian with a full covariance, written once and run on every backend.

twinrl parity examples/specs/full_gaussian.yaml --env Pendulum-v1 --import examples/full_gaussian.py
"""

import math

import numpy as np
from gymnasium import spaces

import twinrl


class FullGaussian(twinrl.Distribution):
    """Over a `Box` of any rank. The covariance is `L @ L.T`, with `L` made from the lower part of `scale_tril`."""

    reparameterized = True

    class Options(twinrl.Options):
        min_scale: float = 1e-3

    @classmethod
    def parameters(cls, space, options):
        if not isinstance(space, spaces.Box):
            raise twinrl.SpecError(f"full_gaussian needs a Box, got {space}.")
        n = math.prod(space.shape)
        return {"loc": (n,), "scale_tril": (n, n)}

    @classmethod
    def noise(cls, space, options):
        return {"z": ("normal", (math.prod(space.shape),))}

    def scale(self):
        """`L`, and the log of its determinant."""
        ops, raw = self.ops, self.params["scale_tril"]
        n = raw.shape[-1]
        eye, below = ops.asarray(np.eye(n)), ops.asarray(np.tri(n, k=-1))
        diagonal = ops.softplus(ops.sum(raw * eye, -1)) + self.options.min_scale
        return raw * below + diagonal[..., None] * eye, ops.sum(ops.log(diagonal), -1)

    def draw(self, noise):
        flat = self.params["loc"] + (self.scale()[0] @ noise["z"][..., None])[..., 0]
        return self.ops.reshape(flat, (-1, *self.space.shape))

    def mode(self):
        return self.ops.reshape(self.params["loc"], (-1, *self.space.shape))

    def log_prob(self, actions):
        ops, loc, (lower, log_det) = self.ops, self.params["loc"], self.scale()
        z = ops.solve_triangular(lower, ops.reshape(actions, (-1, loc.shape[-1])) - loc)
        return -0.5 * ops.sum(z * z + math.log(math.tau), -1) - log_det

    def entropy(self):
        return self.scale()[1] + 0.5 * self.params["loc"].shape[-1] * (1 + math.log(math.tau))


twinrl.register_distribution("full_gaussian", FullGaussian)

if __name__ == "__main__":
    spec = {"head": {"type": "actor_critic", "distribution": {"type": "full_gaussian", "min_scale": 0.01}}}
    model = twinrl.build(spec, spaces.Box(-1, 1, (5,)), spaces.Box(-1, 1, (2, 2)))
    report = twinrl.check_parity(model)
    print(report)
    raise SystemExit(not report.ok)
