"""An environment that bends Gymnasium's interface gets one message, and never wrong numbers."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from tests.envs.probes import Screen, Told
from twinrl.core.errors import InputError, RunError, SpecError
from twinrl.envs import EnvConfig, Environments, batches, make_env


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": [0, -np.inf, -np.inf]}, "1 for an allowed action"),
        ({"mask": [0, 1, 2]}, "1 for an allowed action"),
        ({"mask": [[1, 0], [1]]}, "1 for an allowed action"),
        ({"mask": [1, 0, 0], "masked_at_first": False}, "not at its first reset"),
        ({"final": 3}, r"observation is 3, which is not in its space, Discrete\(3\)"),
        ({"reward": None}, "one number as the reward"),
    ],
)
def test_what_would_be_misread_is_refused(options, message):
    with pytest.raises(RunError, match=message), Environments(lambda: Told(**options), 2, 0) as envs:
        envs.step([0, 0])


@pytest.mark.parametrize(
    ("space", "inside", "outside"),
    [
        (spaces.Discrete(2, start=-1), [-1, 0], [-2, 1]),
        (spaces.MultiDiscrete([2, 3], start=[0, 5]), [[0, 5], [1, 7]], [[2, 5], [0, 4], [0, 8]]),
        (spaces.MultiBinary(2), [[0, 1]], [[0, 2], [-1, 0]]),
    ],
)
def test_choices_are_checked_at_both_ends(space, inside, outside):
    assert batches.Stacker(space)(inside).tolist() == inside
    for value in outside:
        with pytest.raises(ValueError, match="not in its space"):
            batches.Stacker(space)([*inside, value])


@pytest.mark.parametrize("wrapper", [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward])
def test_a_factory_may_not_normalise_unless_its_statistics_are_frozen(wrapper):
    def make(running=True):
        env = wrapper(gym.make("CartPole-v1"))
        env.update_running_mean = running
        return gym.wrappers.TimeLimit(env, 9)

    with pytest.raises(SpecError, match=f"{wrapper.__name__} keeps statistics"):
        Environments(make, 1, 0)
    Environments(lambda: make(running=False), 1, 0).close()


def test_an_environment_needs_its_spaces():
    with pytest.raises(InputError, match="observation_space"):
        make_env(gym.Env)


def test_an_attribute_of_the_environment_is_not_taken_for_frame_stacking():
    with Environments(Told, 1, 0) as envs:
        assert envs.stacking is None


@pytest.mark.parametrize(("shape", "stacked"), [((8, 10, 10), (16, 10, 10)), ((3, 3, 8), (3, 3, 16))])
def test_frames_are_joined_where_the_model_sees_channels(shape, stacked):
    assert make_env({"factory": lambda: Screen(shape), "frame_stack": 2}).observation_space.shape == stacked


def test_an_infinite_option_is_refused_since_it_would_come_back_as_text():
    with pytest.raises(SpecError, match=r"wrappers\[0\].options: an infinity"):
        EnvConfig.of({"id": "CartPole-v1", "wrappers": [{"type": "ClipReward", "max_reward": np.inf}]})
