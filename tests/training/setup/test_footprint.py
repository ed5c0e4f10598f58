"""A run that cannot fit in memory is refused before its environments are made."""

import numpy as np
import pytest
from gymnasium import spaces

import twinrl
from tests.training.cases import PPO
from tests.training.toy_envs import Noisy
from twinrl.core.errors import RunError, SpecError
from twinrl.replay import budget
from twinrl.training.trainers.on_policy import RolloutTrainer

FRAME, VECTOR = spaces.Box(0, 255, (84, 84, 3), np.uint8), spaces.Box(-1, 1, (3,))


@pytest.mark.parametrize(
    ("observations", "algorithm", "message"),
    [
        (
            FRAME,
            {"type": "ppo", "rollout_steps": 3763},
            "rollout of 3,763 steps in 5,000 environments needs 372",
        ),
        (FRAME, {"type": "sac", "replay_size": 10**7}, "a replay of 10,000,000 steps"),
        (VECTOR, {"type": "sac", "batch_size": 10**7}, "a minibatch of 10,000,000 steps .* batch_size"),
        (FRAME, {"type": "ppo", "rollout_steps": 40, "batch_size": 10**7}, "a minibatch of 200,000 steps"),
    ],
)
def test_it_is_refused_after_making_one_environment(observations, algorithm, message, monkeypatch):
    monkeypatch.setattr(budget, "available_memory", lambda: 8 * 2**30)
    made = []

    def make():
        assert not made, "a second environment was made"
        made.append(Noisy(observations, VECTOR))
        return made[0]

    with pytest.raises(SpecError, match=message):
        twinrl.train({"env": make, "algorithm": algorithm | {"num_envs": 5000}}, "torch")


def test_a_frameworks_failure_to_allocate_names_the_remedy(monkeypatch):
    import torch

    monkeypatch.setattr(RolloutTrainer, "iterate", lambda self: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RunError, match=r"step 0: out of memory: .* Lower the batch_size"):
        twinrl.train({"env": "CartPole-v1", "algorithm": PPO}, "torch")
