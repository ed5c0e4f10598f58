"""A native piece follows the seed, as twinrl's own layers do."""

import random

import keras
import numpy as np
import pytest
import torch
from gymnasium import spaces

import twinrl
from tests.models import WITH_NATIVE_PIECES


class Dropping(twinrl.Encoder):
    def build(self, scope, space):
        def in_torch():
            return torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout())

        def in_keras():
            return keras.Sequential([keras.layers.Dense(16), keras.layers.Dropout(0.5)])

        return scope.native("net", space.shape, torch=in_torch, tf=in_keras), 16


def build(framework, seed):
    spec = {"encoder": Dropping, "head": None}
    return twinrl.build(spec, spaces.Box(-1, 1, (4,)), spaces.Discrete(2), framework, seed=seed)


def flat(model):
    return np.concatenate([x.ravel() for x in twinrl.get_weights(model).values()])


@WITH_NATIVE_PIECES
def test_its_first_weights_follow_the_seed_and_leave_the_users_generators_alone(framework, own_registries):
    before = random.getstate(), torch.get_rng_state().tolist()
    first, again, other = (flat(build(framework, seed)) for seed in (0, 0, 1))
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert not np.array_equal(flat(build(framework, None)), flat(build(framework, None)))


@WITH_NATIVE_PIECES
def test_its_dropout_follows_the_noise_that_it_is_given(framework, own_registries):
    model = build(framework, 0)

    def dropped(seed):
        outputs = model(np.ones((8, 4), np.float32), training=True, noise=np.random.default_rng(seed))
        return np.asarray(outputs["features"] == 0).tolist()

    assert dropped(0) == dropped(0) != dropped(1)


@pytest.mark.slow
@WITH_NATIVE_PIECES
def test_two_runs_with_one_seed_give_the_same_weights(framework, own_registries):
    algorithm = {"type": "dqn", "learning_starts": 8, "batch_size": 8}
    config = {
        "env": "CartPole-v1",
        "model": {"encoder": Dropping},
        "algorithm": algorithm,
        "steps": 32,
        "seed": 0,
    }
    first, again = (twinrl.train(config | {"evaluation": False}, framework, progress=False) for _ in range(2))
    assert np.array_equal(flat(first), flat(again))
