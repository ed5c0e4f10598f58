"""Every form of environment, against every promise that the manual makes for plain ones.

A form is an entry of `FORMS`: it turns a function that makes one plain environment into the `env` of a config.
A promise is a test that takes `form`. Where a form cannot keep a promise, its entry says how it is refused.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import twinrl
from tests.envs.stand_ins import Native, OlderStyle
from twinrl.envs import Environments
from twinrl.training.runs import RunFolder, read_metrics

COPIES = 2
NEXT_STEP, SAME_STEP, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
SMALL = {"encoder": {"type": "mlp", "hidden": [4]}}
PPO = {"type": "ppo", "num_envs": COPIES, "rollout_steps": 8, "batch_size": 16, "epochs": 1}
DQN = {"type": "dqn", "num_envs": COPIES, "learning_starts": 8, "batch_size": 4, "replay_size": 100}


class Task(gym.Env):
    """Observes `[day, time, luck]`. Even days end after 2 steps, and odd days are cut off at 3.

    `reset()` goes to the next of four days, and a seed goes back to the first. A step pays 10 times the day's number
    plus one, whatever the action. One of the three actions is illegal at each step.

    Args:
        days: Whether it goes through its days. If not, each is drawn.
        masks: `info`, `method`, or `misfit` for a method with too few flags.
        reuses: Whether every observation is written into one array.
        fault: What happens at a copy's 20th step: `raise`, `nan` or `die`.
    """

    observation_space = spaces.Box(0, 9, (3,))
    action_space = spaces.Discrete(3)

    def __init__(self, days=True, masks=None, reuses=False, fault=None):
        self.days, self.masks, self.reuses, self.fault = days, masks, reuses, fault
        self.day, self.steps, self.is_terminal, self.buffer = -1, 0, False, np.zeros(3, np.float32)
        if masks in ("method", "misfit"):
            self.action_masks = self._flags

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        next_day = (self.day + 1) % 4 if seed is None else 0
        self.day = next_day if self.days else int(self.np_random.integers(4))
        self.time, self.is_terminal = 0, False
        return self._observe(), self._info()

    def step(self, action):
        assert not self.masks or self._flags()[action], "an illegal action"
        self.time, self.steps = self.time + 1, self.steps + 1
        fault = self.fault if self.steps == 20 else None
        if fault == "raise":
            raise OSError("the simulator is gone")
        if fault == "die":
            os._exit(7)
        self.is_terminal = self.day % 2 == 0 and self.time == 2
        reward = np.nan if fault == "nan" else 10.0 * (self.day + 1)
        return self._observe(), reward, self.is_terminal, self.time == 3, self._info()

    def _flags(self):
        assert not self.is_terminal, "a terminal state has no mask"
        return (np.arange(3) != (self.day + self.time) % 3)[: 2 if self.masks == "misfit" else 3]

    def _observe(self):
        self.buffer[:] = self.day, self.time, self.np_random.random()
        return self.buffer if self.reuses else self.buffer.copy()

    def _info(self):
        masks = {"action_mask": self._flags()} if self.masks == "info" and not self.is_terminal else {}
        return {"is_success": self.day == 1, "time": self.time, **masks}


RETURNS = (20, 60, 60, 120)
"""Of the four days."""


def steered():
    """A `Task` whose actions lie within 2 of zero."""
    return gym.wrappers.TransformAction(Task(), lambda action: 0, spaces.Box(-2, 2, (1,)))


class Form(NamedTuple):
    """How an environment is given.

    Attributes:
        source: Takes a function that makes one plain environment, and an `ExitStack` for what must be closed.
        refuses: By a promise's name, the message with which this form is refused where it cannot keep that.
        lacks: What it does not have, so that the promises about that say nothing.
        is_slow: Whether it starts fresh interpreters.
    """

    source: Callable
    refuses: Mapping[str, str] = {}
    lacks: tuple[str, ...] = ()
    is_slow: bool = False


def registered(make, stack):
    gym.registry.pop("Conforming-v0", None)
    gym.register("Conforming-v0", make)
    stack.callback(gym.registry.pop, "Conforming-v0", None)
    return "Conforming-v0"


def made(kind, *arguments, wrapper=lambda env: env, **options):
    """A factory that returns a vector environment."""
    return lambda make, _: lambda: wrapper(kind([make] * COPIES, *arguments, **options))


def lent(kind, **options):
    """A vector environment that the user holds."""
    return lambda make, stack: stack.enter_context(contextlib.closing(kind([make] * COPIES, **options)))


VECTOR = ("replay",)
IN_ONE_PROCESS = ("workers",)
OPAQUE = (*VECTOR, *IN_ONE_PROCESS, "wrapped copies", "methods")
HIDES_REWARD = {"own reward": "hides the environment's own reward"}
REUSED = {"reused arrays": "seem to reuse one array"}

FORMS = {
    "id": Form(registered, lacks=IN_ONE_PROCESS),
    "factory": Form(lambda make, _: make, lacks=IN_ONE_PROCESS),
    "processes": Form(lambda make, _: {"factory": make, "processes": 1}, is_slow=True),
    "sync, lent": Form(lent(SyncVectorEnv), lacks=VECTOR + IN_ONE_PROCESS),
    **{
        f"sync, {mode.name}": Form(made(SyncVectorEnv, autoreset_mode=mode), lacks=VECTOR + IN_ONE_PROCESS)
        for mode in AutoresetMode
    },
    "async, lent": Form(lent(AsyncVectorEnv), HIDES_REWARD, VECTOR),
    "async, NEXT_STEP": Form(made(AsyncVectorEnv), HIDES_REWARD, VECTOR),
    "async, SAME_STEP": Form(made(AsyncVectorEnv, autoreset_mode=SAME_STEP), HIDES_REWARD | REUSED, VECTOR),
    "async, DISABLED": Form(made(AsyncVectorEnv, autoreset_mode=DISABLED), HIDES_REWARD, VECTOR),
    "async, no shared memory": Form(made(AsyncVectorEnv, shared_memory=False), HIDES_REWARD, VECTOR),
    "wrapped": Form(
        made(SyncVectorEnv, wrapper=gym.wrappers.vector.RecordEpisodeStatistics),
        lacks=VECTOR + IN_ONE_PROCESS,
    ),
    **{
        f"infos as a list, {mode.name}": Form(
            made(SyncVectorEnv, autoreset_mode=mode, wrapper=gym.wrappers.vector.DictInfoToList),
            lacks=VECTOR + IN_ONE_PROCESS,
        )
        for mode in (NEXT_STEP, SAME_STEP)
    },
    "native": Form(made(Native), lacks=OPAQUE),
    "native, older style": Form(made(OlderStyle), REUSED, OPAQUE),
}


class Given(NamedTuple):
    """A form, within one test."""

    form: Form
    stack: contextlib.ExitStack

    def env(self, make=Task, **options):
        return self.form.source(functools.partial(make, **options), self.stack)

    def keeping(self, promise):
        """Return a context that expects this form's refusal of the promise, if it has one."""
        message = self.form.refuses.get(promise)
        return pytest.raises(twinrl.TwinRLError, match=message) if message else contextlib.nullcontext()


def every_form(having=None):
    """Run a promise on each form that has the thing that it is about."""
    forms = [
        pytest.param(form, id=name, marks=[pytest.mark.slow] if form.is_slow else [])
        for name, form in FORMS.items()
        if having not in form.lacks
    ]
    return pytest.mark.parametrize("form", forms, indirect=True)


@pytest.fixture
def form(request):
    with contextlib.ExitStack() as stack:
        yield Given(request.param, stack)


def model_for(env=Task):
    return twinrl.build(SMALL, env.observation_space, env.action_space, "numpy")


def train(env, out=None, algorithm=PPO, **settings):
    config = {"env": env, "algorithm": algorithm, "model": SMALL, "steps": 32, "evaluation": None, **settings}
    return twinrl.train(config, "torch", out, progress=False)


def steps_of(env, count=40, seed=0):
    """Return the first copy's true steps, as `(obs, reward, next_obs, terminated, truncated)`, and all episodes."""
    steps, episodes = [], []
    with Environments(env, COPIES, seed) as envs:
        for _ in range(count):
            obs = envs.observations[0].tolist()
            step = envs.step(np.zeros((COPIES, *envs.action_space.shape), envs.action_space.dtype))
            episodes += step.episodes
            if step.taken is None or step.taken[0]:
                steps.append(
                    (obs, step.rewards[0], step.next_obs[0].tolist(), step.terminated[0], step.truncated[0])
                )
    return steps, episodes


def assert_goes_through_the_days(steps):
    seen = [(obs[:2], reward, next_obs[:2], *flags) for obs, reward, next_obs, *flags in steps]
    expected = [
        ([day, time], 10 * (day + 1), [day, time + 1], (day % 2, time) == (0, 1), time == 2)
        for day in range(4)
        for time in range(2 + day % 2)
    ]
    assert len(seen) > 2 * len(expected)
    assert seen == list(itertools.islice(itertools.cycle(expected), len(seen)))


@every_form()
def test_training_sees_every_day_and_no_transition_crosses_episodes(form):
    steps, episodes = steps_of(form.env())
    assert_goes_through_the_days(steps)
    assert set(episodes) == set(zip(RETURNS, (2, 3, 2, 3), strict=True))


@every_form()
def test_an_environment_may_reuse_its_array(form):
    with form.keeping("reused arrays"):
        assert_goes_through_the_days(steps_of(form.env(reuses=True))[0])


@every_form()
def test_the_runs_seed_decides_the_episodes(form):
    env = form.env(days=False)
    assert steps_of(env, 6, seed=1) == steps_of(env, 6, seed=1) != steps_of(env, 6, seed=2)


@every_form()
def test_evaluation_keeps_its_seeds_where_they_decide_the_episode(form):
    days = [int(Task(days=False).reset(seed=seed)[0][0]) for seed in range(3, 10)]
    result = twinrl.evaluate(model_for(), form.env(days=False), episodes=7, seed=3)
    assert result.returns == tuple(RETURNS[day] for day in days)
    assert result.lengths == tuple(2 + day % 2 for day in days)


@every_form()
def test_evaluation_covers_every_day_and_reads_the_last_info(form):
    result = twinrl.evaluate(model_for(), form.env(), episodes=4, info_keys="time")
    assert result.returns == RETURNS
    assert result.metrics == {"success_rate": 0.25, "info/time": 2.5}


@every_form()
def test_evaluating_leaves_training_untouched(form, tmp_path):
    env = form.env(days=False)
    alone = twinrl.get_weights(train(env))
    beside = twinrl.get_weights(train(env, tmp_path, evaluation={"every": 10, "episodes": 2}))
    np.testing.assert_equal(beside, alone)
    assert len(read_metrics(tmp_path)["eval_return"][0]) > 1


@every_form()
@pytest.mark.parametrize(("masks", "algorithm"), [("info", PPO), ("method", DQN)], ids=["info", "method"])
def test_no_masked_action_is_taken(form, masks, algorithm):
    model = train(form.env(masks=masks), algorithm=algorithm, evaluation={"episodes": 3})
    with pytest.raises(twinrl.TwinRLError, match="trained with action masks"):
        twinrl.evaluate(model, Task, episodes=1)


@every_form()
def test_masks_of_a_wrong_size_are_refused(form):
    with pytest.raises(twinrl.TwinRLError, match="gives 2 flags, and a mask for these actions has 3"):
        train(form.env(masks="misfit"))


@every_form("wrapped copies")
def test_returns_are_the_environments_own_though_a_wrapper_clips(form):
    env = form.env(lambda: gym.wrappers.ClipReward(Task(), -1, 1))
    with form.keeping("own reward"):
        steps, episodes = steps_of(env)
        assert {reward for _, reward, *_ in steps} == {1}
        assert {episode_return for episode_return, _ in episodes} == set(RETURNS)
        assert twinrl.evaluate(model_for(), env, episodes=4).returns == RETURNS


@every_form("wrapped copies")
def test_clip_action_hides_no_bounds(form):
    with Environments(form.env(lambda: gym.wrappers.ClipAction(steered())), COPIES, seed=0) as envs:
        assert envs.action_space == spaces.Box(-2, 2, (1,))


@every_form("wrapped copies")
@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward"])
def test_statistics_that_cannot_be_saved_are_refused(form, wrapper):
    with pytest.raises(twinrl.TwinRLError, match=f"{wrapper} keeps statistics"):
        train(form.env(lambda: getattr(gym.wrappers, wrapper)(Task())))


def assert_keeps_the_last_update(form, fault, message, algorithm, run):
    settings = {"algorithm": algorithm, "steps": 200, "model": SMALL, "evaluation": None}
    with pytest.raises(twinrl.TwinRLError, match=rf"step \d+: .*{message}"):
        train(form.env(fault=fault), run, **settings)
    saved = RunFolder.read_checkpoint(run).step
    assert 24 <= saved < 40
    twinrl.train(settings | {"env": form.env(), "steps": saved + 8}, resume=run, progress=False)
    assert RunFolder.read_checkpoint(run).step >= saved + 8


@every_form()
@pytest.mark.parametrize(
    ("fault", "message", "algorithm"),
    [("raise", "the simulator is gone", PPO), ("nan", "the reward NaN", DQN)],
    ids=["raise", "nan"],
)
def test_a_failure_keeps_the_last_finished_update(form, fault, message, algorithm, tmp_path):
    assert_keeps_the_last_update(form, fault, message, algorithm, tmp_path)


@every_form("workers")
def test_a_dead_worker_keeps_the_last_finished_update(form, tmp_path):
    assert_keeps_the_last_update(form, "die", "", PPO, tmp_path)


@every_form("replay")
def test_a_resumed_run_ends_where_an_unbroken_one_does(form, tmp_path):
    env = form.env(days=False)
    train(env, tmp_path)
    config = {"env": env, "algorithm": PPO, "model": SMALL, "steps": 64, "evaluation": None}
    resumed = twinrl.train(config, resume=tmp_path, progress=False)
    np.testing.assert_equal(twinrl.get_weights(resumed), twinrl.get_weights(train(env, steps=64)))


@every_form("methods")
def test_a_callback_reaches_every_copy(form):
    answers = []
    config = {"env": form.env(), "algorithm": PPO, "model": SMALL, "steps": 8, "evaluation": None}
    twinrl.train(
        config, "torch", callback=lambda report: answers.append(report.call("_info")), progress=False
    )
    assert [list(answer) for answer in answers[0]] == [["is_success", "time"]] * COPIES
