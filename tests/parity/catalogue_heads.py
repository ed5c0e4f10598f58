"""The catalogue's entries for critics, quantiles, pointers and custom heads.

Each is a spec, an observation space and an action space.
"""

import numpy as np
from gymnasium import spaces

from tests.models import THREE, VECTOR

TORQUE = spaces.Box(np.float32([0, -3]), np.float32([4, 3]))
NESTED_ACTIONS = spaces.Dict(a=spaces.Tuple([spaces.Discrete(3, start=1), TORQUE]), b=spaces.MultiBinary(2))
TAGGED = spaces.Dict(state=VECTOR, task=spaces.Discrete(2))
CRITIC = {"type": "critic", "hidden": [4, 3], "ensemble": 3, "layer_norm": True}


def routed(head):
    return {"type": "routed", "tag": {"key": "task"}, "routes": [head, head]}


ENTRIES = {
    "critic": ({"head": CRITIC}, VECTOR, NESTED_ACTIONS),
    "routed critic with memory": (
        {
            "memory": {"type": "gru", "size": 3, "prev_actions": 1},
            "head": routed({"type": "critic", "hidden": [4]}),
        },
        TAGGED,
        TORQUE,
    ),
    "value": ({"head": {"type": "value", "hidden": [4], "layer_norm": True}}, VECTOR, THREE),
}
