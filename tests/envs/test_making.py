import subprocess
import sys

import numpy as np
import pytest

from tests.envs.probes import Counter, Screen
from twinrl.core.errors import InputError, SpecError
from twinrl.core.specs.options import Options
from twinrl.envs import EnvConfig, make_env

PROBES = "tests.envs.probes"


class Holder(Options):
    env: EnvConfig


def test_a_config_takes_an_id_a_mapping_or_a_factory():
    assert (
        Holder(env="CartPole-v1").env == Holder(env={"ID": "CartPole-v1"}).env == EnvConfig(id="CartPole-v1")
    )
    assert Holder(env=Counter).env.factory is Counter


def test_a_config_survives_json():
    wrappers = ["FlattenObservation", {"type": "TimeLimit", "max_episode_steps": 2}]
    config = EnvConfig.of({"id": "A-v0", "atari": True, "wrappers": wrappers})
    assert EnvConfig.of(config.to_dict()) == config
    assert config.wrappers[1].options == {"max_episode_steps": 2}


def test_a_saved_factory_is_found_again_by_its_name():
    assert isinstance(make_env(EnvConfig.of(Counter).to_dict()).unwrapped, Counter)
    with pytest.raises(SpecError, match="cannot be imported"):
        make_env(EnvConfig.of(lambda: Counter()).to_dict())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({}, "either an `id`"),
        ({"id": "CartPole-v1", "factory": Counter}, "either an `id`"),
        ({"id": "CartPole-v1", "frame_stak": 4}, "Did you mean 'frame_stack'"),
        ({"id": "CartPole-v1", "wrappers": ["NormalizeObservation"]}, "type: normalize"),
        ({"id": "CartPole-v1", "wrappers": ["TimeLimt"]}, "Did you mean 'TimeLimit'"),
        ({"id": "CartPole-v1", "wrappers": [{"size": 3}]}, r"wrappers\[0\].type: is required"),
        ({"id": "Taxi", "frame_stack": 2}, "needs Box observations"),
        (Counter(), "a function that returns a fresh one"),
        ("CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("Acrobot-v0", "Did you mean 'Acrobot-v1'"),
        ("Warehouse-v7", "--import"),
        ("MyCartPole-v1", "Did you mean.*--import"),
    ],
)
def test_a_bad_config_says_what_to_do(source, message):
    with pytest.raises(SpecError, match=message):
        make_env(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"id": "CartPole-v1", "options": {"gravity": 3}}, "CartPole-v1 cannot be made.*gravity"),
        ({"id": "CartPole-v1", "wrappers": ["TimeLimit"]}, "wrapper TimeLimit.*max_episode_steps"),
        ({"id": "CartPole-v1", "atari": True}, "Atari preprocessing of CartPole-v1"),
        (lambda: 3, "returned int"),
    ],
)
def test_what_cannot_be_made_is_named(source, message):
    with pytest.raises(InputError, match=message):
        make_env(source)


@pytest.mark.parametrize("typed", ["CartPole-v1", "cartpole-V1", " CartPole "])
def test_an_id_may_be_typed_loosely(typed):
    assert make_env(typed).spec.id == "CartPole-v1"


def test_options_and_wrappers_apply():
    wrappers = [f"{PROBES}:Doubled", {"type": "TimeLimit", "max_episode_steps": 2}]
    env = make_env({"id": "Counter-v0", "options": {"length": 9}, "wrappers": wrappers})
    env.reset()
    assert [env.step(0)[1:4] for _ in range(2)] == [(2, False, False), (4, False, True)]


@pytest.mark.slow
def test_known_packages_are_imported_for_their_ids():
    script = """
from twinrl.envs import make_env
env = make_env({"id": "MiniGrid-Empty-5x5-v0", "wrappers": ["minigrid.wrappers.ImgObsWrapper"]})
print(env.reset()[0].shape)
env = make_env({"id": "ALE/Pong-v5", "atari": {"noop_max": 0}, "frame_stack": 4})
env.reset(seed=0)
observation, *_, info = env.step(0)
print(observation.shape, observation.dtype, info["episode_frame_number"])
"""
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.splitlines()
    assert lines[-2:] == ["(7, 7, 3)", "(84, 84, 4) uint8 4"]


def test_frames_stack_oldest_first_and_repeat_the_first():
    env = make_env({"factory": Counter, "frame_stack": 3})
    assert env.reset()[0].tolist() == [0] * 6
    assert env.step(1)[0].tolist() == [0, 0, 0, 0, 1, 1]
    assert env.step(0)[0].tolist() == [0, 0, 1, 1, 2, 0]
    assert env.reset()[0].tolist() == [0] * 6


@pytest.mark.parametrize(
    ("shape", "stacked"), [([8, 8], (8, 8, 2)), ([8, 8, 3], (8, 8, 6)), ([3, 8, 8], (6, 8, 8)), ([], (2,))]
)
def test_a_stacked_image_is_still_an_image(shape, stacked):
    env = make_env({"factory": Screen, "options": {"shape": shape}, "frame_stack": 2})
    observation, _ = env.reset(seed=0)
    assert (observation.shape, observation.dtype) == (stacked, np.uint8)
    assert env.observation_space.contains(observation)
