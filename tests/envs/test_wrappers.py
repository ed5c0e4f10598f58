"""Gymnasium's wrappers work from a config, whose values are plain JSON."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import twinrl
from tests.envs.probes import Counter, Screen
from tests.training.cases import PPO
from twinrl.envs import Environments, make_env

PENDULUM, SCREEN, COUNTER = {"id": "Pendulum-v1"}, {"factory": Screen}, {"factory": Counter}
PIXELS = spaces.Box(0, 255, (16, 24, 3), np.uint8)
UNIT = {"type": "Box", "low": [-1, -1], "high": 1, "shape": [2]}


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("env", "wrapper", "options", "observation_space"),
    [
        (SCREEN, "ResizeObservation", {"shape": [8, 8]}, pixels(8, 8, 3)),
        (SCREEN, "ReshapeObservation", {"shape": [30, 3]}, pixels(30, 3)),
        (SCREEN, "DtypeObservation", {"dtype": "float32"}, spaces.Box(0, 255, (6, 5, 3))),
        (
            PENDULUM,
            "RescaleObservation",
            {"min_obs": [0, 0, 0], "max_obs": [1, 1, 1]},
            spaces.Box(0, 1, (3,)),
        ),
        (PENDULUM, "FrameStackObservation", {"stack_size": 2, "padding_type": [0, 0, 1]}, None),
        (COUNTER, "StickyAction", {"repeat_action_probability": 0.5, "repeat_action_duration": [1, 2]}, None),
        (COUNTER, "AddRenderObservation", {}, PIXELS),
        (
            COUNTER,
            "TransformObservation",
            {"func": "numpy:tanh", "observation_space": UNIT},
            spaces.Box(-1, 1, (2,)),
        ),
    ],
)
def test_a_wrapper_gets_its_arguments_in_the_types_that_it_needs(env, wrapper, options, observation_space):
    with Environments(env | {"wrappers": [{"type": wrapper, **options}]}, 1, 0) as envs:
        step = envs.step([envs.action_space.sample()])
        assert step.next_obs[0] in (observation_space or envs.observation_space)
        assert observation_space in (None, envs.observation_space)


def test_rescale_action_takes_lists():
    wrapper = {"type": "RescaleAction", "min_action": [0], "max_action": [10]}
    with make_env(PENDULUM | {"wrappers": [wrapper]}) as env:
        assert env.action_space == spaces.Box(0, 10, (1,))
        env.reset(seed=0)
        env.step([7.5])
        assert env.unwrapped.last_u == pytest.approx(1)


def train(env):
    return twinrl.train({"env": env, "algorithm": PPO, "steps": 32, "evaluation": False}, "torch")


def rendered(render_mode=None):
    return gym.wrappers.AddRenderObservation(Counter(render_mode=render_mode))


@pytest.mark.parametrize(
    ("settings", "env"),
    [({"id": "Counter-v0", "wrappers": ["AddRenderObservation"]}, None), ({"factory": rendered}, rendered)],
)
def test_a_model_that_observes_rendered_frames_evaluates(settings, env):
    model = train(settings | {"options": {"render_mode": "rgb_array"}})
    assert model.observation_space == PIXELS
    assert twinrl.evaluate(model, env, episodes=1).returns == (6,)


def test_a_function_that_a_saved_model_names_is_called_only_when_the_user_names_it_too():
    env = {"id": "Counter-v0", "wrappers": [{"type": "TransformReward", "func": "operator:neg"}]}
    model = train(env)
    with pytest.raises(twinrl.TwinRLError, match="never called without your consent"):
        twinrl.evaluate(model)
    assert twinrl.evaluate(model, env, episodes=1).returns == (-6,)
