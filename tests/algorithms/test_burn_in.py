"""A recurrent DQN's burn-in warms up the memory, and no gradient flows through it."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl
from tests.training.cases import noisy
from twinrl.training.config.online import read_config
from twinrl.training.session import session

BURN_IN = 2


@pytest.mark.parametrize(
    "memory", [{"type": "lstm", "size": 4, "prev_actions": 2}, {"type": "gtrxl", "size": 8}]
)
def test_what_is_seen_only_in_the_burn_in_moves_the_values_and_gets_no_gradient(memory):
    algorithm = {"type": "dqn", "burn_in": BURN_IN, "sequence_length": 2, "batch_size": 8, "optimizer": "sgd"}
    model = {"encoder": {"type": "mlp", "hidden": [4]}, "memory": memory}
    env = noisy(spaces.Discrete(2), spaces.Discrete(2))
    config = read_config({"env": env, "algorithm": algorithm, "model": model, "evaluation": False})
    with session(config, "torch", None, None) as (trainer, _, _):
        while trainer.steps < 40:
            trainer.advance()
        batches = trainer.draw(1)[0]
    batches.obs["episode_start"][:] = False
    # Observation 0 is seen only in the burn-in. Row 0 of the first kernel reads it.
    batches.obs["obs"][..., :BURN_IN] = 0
    batches.obs["obs"][..., BURN_IN:] = 1
    before = trainer.state.numpy_model()

    def kernel(model):
        return twinrl.get_weights(model)["encoder.layers.0.kernel"]

    values = trainer.updater.run(batches, np.random.default_rng(0), lambda schedule: 0.1).metrics["q"]
    change = np.abs(kernel(trainer.state.model()) - kernel(before)).max(axis=1)
    assert change[0] == 0 < change[1]

    q_values = before.twinrl_runtime.predict({name: x[0] for name, x in batches.obs.items()})["q_values"]
    unbroken = np.take_along_axis(q_values[:, BURN_IN:], batches.action["action"][0, ..., None], -1)[..., 0]
    assert_allclose(values[0], unbroken, atol=1e-5)
