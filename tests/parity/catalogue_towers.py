"""The catalogue's entries for custom memory, value towers and further outputs."""

from gymnasium import spaces

import twinrl
from tests.models import THREE, VECTOR


class Regularized(twinrl.Memory):
    """A step with dropout, a layer norm, noise that all steps share, and entries of two ranks in its state."""

    def build(self, scope, inputs):
        layers = [{"type": "dense", "units": self.size}, "layer_norm", "dropout", "tanh"]
        cell, _ = scope.stack("cell", layers, (inputs + self.size,))
        jitter = scope.noise("jitter", "normal", (self.size,), per_row=False)

        def step(call, x, state):
            h = cell(call, call.ops.concat([x, state["h"]])) + 0.1 * jitter(call, x)
            age = state["age"] + 1
            return h / age[:, None], {"h": h, "age": age}

        return step, {"h": (self.size,), "age": ()}


twinrl.register_memory("regularized", Regularized)

SMALL = {"type": "mlp", "hidden": [5]}
ROBOT = spaces.Dict(joints=VECTOR, contacts=spaces.Box(0, 9, (2,)), legal=spaces.MultiBinary(3))
AUX = {"depth": {"type": "dense", "size": 2, "hidden": [3]}, "trunk": "features"}
ENTRIES = {
    "own memory": (
        {"encoder": SMALL, "memory": {"type": "regularized", "size": 4, "prev_actions": 2}, "aux": AUX},
        VECTOR,
        THREE,
    ),
    "asymmetric": (
        {
            "preprocessors": ["normalize"],
            "encoder": SMALL,
            "memory": {"type": "gru", "size": 4},
            "privileged": ["contacts"],
            "value_tower": {
                "encoder": {"type": "mlp", "hidden": [6]},
                "memory": {"type": "gru", "size": 3, "prev_rewards": 1},
            },
            "mask_key": "legal",
            "aux": AUX,
        },
        ROBOT,
        THREE,
    ),
}
