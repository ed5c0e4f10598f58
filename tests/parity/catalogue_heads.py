"""The catalogue's entries for critics, quantiles, pointers and custom heads.

Each is a spec, an observation space and an action space.
"""

import numpy as np
from gymnasium import spaces

from examples import iqn  # noqa: F401  It registers itself.
from tests.core.heads import own_heads  # noqa: F401  They register themselves.
from tests.models import THREE, VECTOR

TORQUE = spaces.Box(np.float32([0, -3]), np.float32([4, 3]))
NESTED_ACTIONS = spaces.Dict(a=spaces.Tuple([spaces.Discrete(3, start=1), TORQUE]), b=spaces.MultiBinary(2))
TAGGED = spaces.Dict(state=VECTOR, task=spaces.Discrete(2))
OFFERS = spaces.Dict(items=spaces.Sequence(VECTOR), legal=spaces.MultiBinary(3), task=spaces.Discrete(2))
SMALL = {"type": "mlp", "hidden": [4]}
QUANTILES = {"hidden": [4], "quantiles": 3, "dueling": True, "noisy": True}
CRITIC = {"type": "critic", "hidden": [4, 3], "ensemble": 3, "layer_norm": True}
SHOP = spaces.Dict(
    jobs=spaces.Sequence(VECTOR),
    tools=spaces.Sequence(spaces.Discrete(4)),
    legal=spaces.Dict(
        job=spaces.MultiBinary(3), tool=spaces.MultiBinary([3, 2]), on=spaces.MultiBinary([2, 4])
    ),
    state=VECTOR,
)
ORDERS = spaces.Dict(job=THREE, tool=spaces.Discrete(2), on=spaces.MultiBinary(2), force=TORQUE)
IN_TURN = {"type": "autoregressive", "order": ["job", "force"], "context": 2, "hidden": [3]}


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
    "quantiles": ({"encoder": SMALL, "head": {"type": "q", **QUANTILES}}, VECTOR, THREE),
    "quantiles of candidates": (
        {
            "encoder": SMALL,
            "mask_key": "legal",
            "head": {"type": "parametric_q", "candidates_key": "items", **QUANTILES},
        },
        OFFERS,
        THREE,
    ),
    "routed pointer with memory": (
        {
            "encoder": SMALL,
            "mask_key": "legal",
            "memory": {"type": "gru", "size": 3},
            "head": routed({"candidates_key": "items", "candidate_encoder": SMALL, "hidden": [4]}),
        },
        OFFERS,
        THREE,
    ),
    "autoregressive": (
        {
            "encoder": {
                "type": "multi_input",
                "inputs": {"jobs": {"type": "set", "element": SMALL, "with_length": True}},
            },
            "mask_key": "legal",
            "normalize_extras": True,
            "head": {
                "hidden": [4],
                "distribution": IN_TURN,
                "candidates": {
                    "job": {"candidates_key": "jobs", "candidate_encoder": SMALL, "candidate_attention": {}},
                    "tool": "tools",
                },
            },
        },
        SHOP,
        ORDERS,
    ),
    "own mask": ({"encoder": SMALL, "head": "only_positive"}, VECTOR, THREE),
    "own q head": (
        {"encoder": SMALL, "head": {"type": "iqn", "samples": 2, "cosines": 3, "hidden": [4]}},
        VECTOR,
        THREE,
    ),
    "own actor-critic": ({"encoder": SMALL, "head": "two_hot", "value_tower": "separate"}, VECTOR, TORQUE),
    "own extra inputs": ({"encoder": SMALL, "head": "dynamics"}, VECTOR, THREE),
}
