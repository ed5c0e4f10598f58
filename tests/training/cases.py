"""Short runs that between them use every option of every algorithm."""

import functools

import numpy as np
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from tests.training.toy_envs import Masked, Noisy
from twinrl.training.runs import RunFolder, read_metrics

SMALL = {"type": "mlp", "hidden": [8]}
REGULARIZED = {"type": "stack", "layers": [{"type": "dense", "units": 8}, "batch_norm", "tanh", "dropout"]}
CURIOUS = {"encoder": SMALL, "hidden": [8]}
PPO = {"type": "ppo", "num_envs": 2, "rollout_steps": 16, "batch_size": 12, "epochs": 2}
OFF_POLICY = {"num_envs": 2, "batch_size": 8, "learning_starts": 20, "replay_size": 90}
DQN = {"type": "dqn", **OFF_POLICY, "epsilon": 0.3}
SAC = {"type": "sac", **OFF_POLICY, "train_every": 8, "updates": 2, "critic": {"hidden": [8]}}
_RAINBOW = {"type": "q", "hidden": [8], "dueling": True, "noisy": True, "num_atoms": 11}


def noisy(observation_space, action_space):
    return functools.partial(Noisy, observation_space, action_space)


def _tagged():
    vector, legal = spaces.Box(-1, 1, (3,)), spaces.MultiBinary(5)
    observations = spaces.Dict(vector=vector, task=spaces.Discrete(2), legal=legal)
    return Noisy(observations, spaces.MultiDiscrete([2, 3]))


def _nested():
    image, items = spaces.Box(0, 255, (6, 6, 3), np.uint8), spaces.Sequence(spaces.Box(0, 1, (2,)))
    actions = spaces.Dict(
        push=spaces.Box(-1, 2, (2,)), pick=spaces.Discrete(3, start=1), on=spaces.MultiBinary(2)
    )
    return Noisy(spaces.Dict(image=image, items=items), actions)


def _routed(head):
    return {"type": "routed", "tag": {"key": "task"}, "routes": [head, head]}


CASES = {
    "ppo": {
        "env": "Pendulum-v1",
        "model": {
            "preprocessors": ["normalize"],
            "encoder": REGULARIZED,
            "head": {"distribution": "squashed_gaussian"},
        },
        "algorithm": PPO
        | {"entropy_weight": 0.1, "value_clip": 0.2, "target_kl": 0.01, "optimizer": "rmsprop"},
    },
    "ppo_memory": {
        "env": _tagged,
        "model": {
            "encoder": SMALL,
            "memory": {"type": "lstm", "size": 6, "prev_actions": 2, "prev_rewards": 1},
            "head": _routed({}),
            "mask_key": "legal",
        },
        "algorithm": PPO | {"sequence_length": 4, "entropy_weight": {"start": 0.1, "end": 0, "steps": 100}},
    },
    "ppo_attention": {
        "env": "CartPole-v1",
        "model": {"encoder": SMALL, "memory": {"type": "gtrxl", "size": 8, "prev_actions": 1}},
        "algorithm": PPO | {"sequence_length": 4},
    },
    "ppo_nested": {"env": _nested, "algorithm": PPO | {"curiosity": True}, "act_on": "backend"},
    "dqn": {
        "env": {"id": "CartPole-v1", "frame_stack": 2},
        "model": {"preprocessors": ["normalize"], "encoder": SMALL},
        "algorithm": DQN | {"target_update_every": 24, "curiosity": CURIOUS, "normalize_rewards": True},
    },
    "rainbow": {
        "env": Masked,
        "model": {"encoder": REGULARIZED, "head": _RAINBOW},
        "algorithm": DQN | {"prioritized": True, "target_update_rate": 0.1},
    },
    "dqn_memory": {
        "env": _tagged,
        "model": {
            "encoder": SMALL,
            "memory": {"type": "gru", "size": 6, "prev_actions": 1},
            "head": _routed({"dueling": True}),
            "mask_key": "legal",
        },
        "algorithm": DQN
        | {"prioritized": True, "sequence_length": 3, "burn_in": 1, "n_step": 2, "loss": "mse"},
    },
    "sac": {
        "env": noisy(spaces.Box(0, 5, (3,)), spaces.Tuple([spaces.Box(-2, 1, (2,)), spaces.Box(0, 1, ())])),
        "model": {"preprocessors": ["normalize"], "encoder": SMALL},
        "algorithm": SAC | {"curiosity": CURIOUS, "critic": {"encoder": REGULARIZED, "hidden": [8]}},
    },
}


def case(name, **changes):
    return {"steps": 128, "log_every": 32, "evaluation": None, **CASES[name], **changes}


def assert_same_run(first, second, tolerance=0, metrics=True):
    """Compare every vector of two runs' checkpoints, and all of their metrics but the speed."""
    compare = (
        functools.partial(assert_allclose, rtol=tolerance, atol=tolerance)
        if tolerance
        else assert_array_equal
    )
    one, other = (RunFolder.read_checkpoint(run) for run in (first, second))
    assert one.step == other.step
    for name, vector in one.state["trainer"]["vectors"].items():
        compare(other.state["trainer"]["vectors"][name], vector, err_msg=name)
    theirs = read_metrics(second)
    for name, points in read_metrics(first).items() if metrics else ():
        if not name.endswith("_per_second"):
            compare(theirs[name], points, err_msg=name)
