import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector.utils import batch_space
from numpy.testing import assert_array_equal, assert_equal

from tests.envs.probes import Counter, Nested
from twinrl.core.errors import InputError, RunError
from twinrl.envs import Environments, batches, group
from twinrl.training.runs.checkpoints import read_checkpoint, write_checkpoint


def counters(count=2, **options):
    return Environments({"factory": Counter, "options": options}, count, seed=0)


def play(envs, steps, seed=0):
    actions = batch_space(envs.action_space, envs.count)
    actions.seed(seed)
    return [(envs.step(actions.sample()), envs.observations, envs.masks, envs.starts) for _ in range(steps)]


@pytest.mark.parametrize(
    ("end", "flags"), [("terminated", (True, False)), ("truncated", (False, True)), ("both", (True, False))]
)
def test_the_step_that_ends_an_episode_gives_its_final_observation_and_resets(end, flags):
    envs = counters(length=2, end=end)
    first = envs.step([1, 0])
    assert (first.episodes, envs.starts.tolist()) == ([], [False, False])
    last = envs.step([0, 1])
    assert first.next_obs.tolist() == [[1, 1], [1, 0]]
    assert last.next_obs.tolist() == [[2, 0], [2, 1]]
    assert (envs.observations.tolist(), envs.starts.tolist()) == ([[0, 0], [0, 0]], [True, True])
    assert (last.terminated[0], last.truncated[0]) == flags
    assert (last.rewards.tolist(), last.episodes, envs.steps) == ([2, 2], [(3, 2), (3, 2)], 4)


def test_each_copy_matches_a_plain_environment_that_is_seeded_once():
    envs, plain = Environments("Taxi", 3, seed=5), gym.make("Taxi")
    observation, info = plain.reset(seed=group.episode_seed(5, 2, 0))
    for action in np.random.default_rng(0).integers(6, size=200):
        assert_equal((envs.observations[2], envs.masks[2]), (observation, info["action_mask"]))
        step = envs.step([0, 0, action])
        observation, reward, _, truncated, info = plain.step(action)
        assert_equal((step.next_obs[2], step.next_masks[2]), (observation, info["action_mask"]))
        assert (step.rewards[2], step.truncated[2]) == (reward, truncated)
    assert truncated
    assert envs.observations[2] == plain.reset()[0]
    assert envs.masks.dtype == bool


def test_masks_can_be_turned_off():
    assert Environments({"id": "Taxi", "masks": False}, 1, seed=0).masks is None


def test_training_seeds_differ_and_stay_clear_of_small_ones():
    seeds = {group.episode_seed(*index) for index in np.ndindex(4, 4, 50)}
    assert len(seeds) == 800
    assert 2**30 <= min(seeds) <= max(seeds) < 2**31


def test_shares_of_the_copies_equal_the_whole():
    whole, share = Environments("CartPole-v1", 4, seed=1), Environments("CartPole-v1", 2, seed=1, first=2)
    for _ in range(30):
        assert_array_equal(whole.step([0] * 4).terminated[2:], share.step([0] * 2).terminated)
    assert_array_equal(whole.observations[2:], share.observations)


def test_box_actions_are_clipped_and_the_callers_array_is_left_alone():
    wild = np.array([[9.0]])
    steps = [Environments("Pendulum-v1", 1, seed=0).step(action) for action in (wild, [[2.0]])]
    assert_equal(*steps)
    assert wild[0, 0] == 9


def test_clipping_rewards_leaves_the_return_whole():
    envs = Environments({"factory": Counter, "reward_clip": 1.5}, 1, seed=0)
    steps = [envs.step([0]) for _ in range(3)]
    assert ([step.rewards[0] for step in steps], steps[-1].episodes) == ([1, 1.5, 1.5], [(6, 3)])


@pytest.mark.parametrize("source", [Nested, "Taxi", {"id": "Pendulum-v1", "frame_stack": 2}])
def test_a_restored_snapshot_goes_on_exactly(source, tmp_path):
    envs, twin = Environments(source, 4, seed=3), Environments(source, 4, seed=3)
    play(envs, 13)
    write_checkpoint(tmp_path / "saved", envs.snapshot())
    assert twin.restore(read_checkpoint(tmp_path / "saved")) == []
    assert_equal((twin.observations, twin.starts, twin.steps), (envs.observations, envs.starts, 52))
    assert_equal(play(twin, 12, seed=1), play(envs, 12, seed=1))


def test_an_environment_that_ignores_its_seed_is_reported_and_begins_afresh():
    envs, twin = (Environments({"factory": Nested, "options": {"seeded": False}}, 2, seed=0) for _ in "ab")
    play(envs, 3)
    assert twin.restore(envs.snapshot()) == [0, 1]
    assert twin.starts.all()
    assert twin.observations["rest"][0].tolist() == [0, 0]


def test_an_endless_episode_does_not_keep_its_actions_for_ever(monkeypatch):
    monkeypatch.setattr(group, "MAX_REPLAYED_STEPS", 4)
    envs = counters(length=99)
    play(envs, 4)
    assert counters(length=99).restore(envs.snapshot()) == []
    play(envs, 1)
    assert counters(length=99).restore(envs.snapshot()) == [0, 1]


@pytest.mark.slow
def test_processes_give_the_same_run_and_take_the_same_snapshot():
    def noisy():
        print("this must stay out of the pipe")
        return Nested()

    here = Environments(noisy, 3, seed=2)
    with Environments({"factory": noisy, "processes": 2}, 3, seed=2) as apart:
        assert_equal(play(apart, 10), play(here, 10))
        assert_equal(apart.snapshot(), here.snapshot())
        play(here, 5)
        assert apart.restore(here.snapshot()) == []
        assert_equal(play(apart, 10), play(here, 10))


@pytest.mark.parametrize(
    ("fault", "length", "processes", "message"),
    [
        ("raise", 9, 0, "raised KeyError: 'the simulator broke'"),
        ("raise", 9, 2, "raised KeyError: 'the simulator broke'"),
        ("die", 9, 2, "was in a process that died with status 7"),
        ("reward", 9, 0, "gave the reward NaN"),
        ("observation", 9, 0, "gave bad data: observation holds a NaN"),
        ("observation", 2, 0, "gave bad data: observation holds a NaN"),
        ("shape", 9, 0, r"gave bad data: observation has the shape \(1,\)"),
    ],
)
def test_a_fault_is_reported_with_its_step_and_cause(fault, length, processes, message):
    config = {"id": "Counter-v0", "options": {"fault": fault, "length": length}, "processes": processes}
    with Environments(config, 2, seed=0) as envs:
        envs.step([0, 0])
        with pytest.raises(RunError, match=rf"step 4: Counter-v0 \(copy 1\) {message}"):
            envs.step([0, 2])


def test_a_worker_that_cannot_make_its_environment_says_why():
    with pytest.raises(InputError, match=r"cannot be made.*colour"):
        Environments({"id": "CartPole-v1", "options": {"colour": 1}, "processes": 1}, 1, seed=0)


def test_a_factory_that_hands_out_one_object_is_refused():
    only = Counter()
    with pytest.raises(RunError, match="same object"):
        Environments(lambda: only, 2, seed=0)


def test_values_that_a_cast_would_change_are_refused():
    with pytest.raises(ValueError, match="does not fit"):
        batches.Stacker(gym.spaces.Discrete(3))([1.5])
    with pytest.raises(ValueError, match=r"observation\.rest\[1\] holds a NaN"):
        batches.Stacker(Nested().observation_space)([{"at": np.zeros(2), "rest": (0, (np.array([np.nan]),))}])
