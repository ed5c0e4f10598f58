"""A Minari dataset's declared spaces count."""

import minari
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

import twinrl
from twinrl.offline import read_log, train

BOX = spaces.Box(-1, 1, (1,))
ZEROS = np.zeros((3, 1), np.float32)


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """Make a dataset of one episode, in which the second of two decisions pays."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def make(observation_space, observations, action_space, actions):
        episode = minari.data_collector.EpisodeBuffer(
            observations=observations,
            actions=actions,
            rewards=[0.0, 1.0],
            terminations=[False, True],
            truncations=[False, False],
        )
        with pytest.warns(UserWarning):
            return minari.create_dataset_from_buffers(
                "toy/spaces-v0", [episode], observation_space=observation_space, action_space=action_space
            )

    return make


def test_discrete_observations_are_categories(dataset):
    log = read_log(dataset(spaces.Discrete(500), np.array([328, 7, 499]), spaces.Discrete(6), [0, 3]))
    (feature,) = log.schema.features
    assert len(feature.categories) == 500
    assert [feature.categories[int(code)] for code in log.features[:2, 0]] == ["328", "7"]
    assert log.actions == (0, 1, 2, 3, 4, 5)


def test_discrete_parts_of_an_observation_are_categories(dataset):
    space = spaces.Dict(cell=spaces.MultiDiscrete([3, 4]), speed=BOX)
    observations = {"cell": np.array([[0, 1], [2, 3], [0, 0]]), "speed": ZEROS}
    log = read_log(dataset(space, observations, spaces.Discrete(2), [0, 1]))
    sizes = {feature.name: len(feature.categories or ()) for feature in log.schema.features}
    assert sizes == {"cell.0": 3, "cell.1": 4, "speed.0": 0}


def test_multi_discrete_actions_are_discrete(dataset):
    space = spaces.MultiDiscrete([3, 2])
    source = dataset(spaces.Discrete(9), np.array([4, 7, 8]), space, np.array([[0, 1], [2, 0]]))
    log = read_log(source)
    assert len(log.actions) == 6
    assert [log.actions[index] for index in log.choices.taken[:2]] == ["[0, 1]", "[2, 0]"]
    policy = twinrl.Policy(train(source, {"steps": 40, "learning_rate": 0.01}, "torch"))
    assert_array_equal([policy.act(4), policy.act(7)], [[0, 1], [2, 0]])


def test_box_actions_are_continuous_though_they_look_one_hot(dataset):
    assert read_log(dataset(BOX, ZEROS, spaces.Box(0, 1, (2,)), np.eye(2, dtype=np.float32))).continuous
