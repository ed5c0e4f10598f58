"""Vector environments, in each autoreset mode, against plain copies of the same environment."""

import contextlib
import gc
import json
import subprocess
import sys
import textwrap

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import twinrl
from tests.envs.stand_ins import OlderStyle, SeededAsMade, make_pool
from twinrl.envs import Environments, evaluate
from twinrl.training.config.online import read_config
from twinrl.training.runs import RunFolder, read_metrics
from twinrl.training.session import session

MODES = list(AutoresetMode)
GAMMA = 0.5
SMALL = {"encoder": {"type": "mlp", "hidden": [8]}}
PPO = {"type": "ppo", "rollout_steps": 12, "batch_size": 12, "epochs": 1, "gamma": GAMMA}
DQN = {"type": "dqn", "learning_starts": 20, "batch_size": 8, "replay_size": 300, "gamma": GAMMA}


class Countdown(gym.Env):
    """Observes `[episode, time]` in one reused buffer. Even episodes end after 2 steps; odd ones are cut off at 3."""

    observation_space = spaces.Box(0, 1000, (2,))
    action_space = spaces.Discrete(3)

    def __init__(self, masked=False):
        self.masked, self.episode, self.buffer, self.closed = masked, -1, np.zeros(2, np.float32), False

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self._seen(False)

    def step(self, action):
        assert not self.masked or action != self.time % 3
        self.time += 1
        terminated = self.episode % 2 == 0 and self.time == 2
        obs, info = self._seen(terminated)
        return obs, float(self.time), terminated, self.time == 3, info

    def _seen(self, terminated):
        self.buffer[:] = self.episode, self.time
        mask = (np.arange(3) != self.time % 3) & (not terminated)
        return self.buffer.copy(), {"action_mask": mask} if self.masked else {}

    def close(self):
        self.closed = True


def vector(mode=AutoresetMode.NEXT_STEP, copies=2, **options):
    makers = [lambda: Countdown(**options)] * copies
    return gym.vector.SyncVectorEnv(makers, copy=False, autoreset_mode=mode)


def opened(env, algorithm, **more):
    config = read_config({"env": env, "algorithm": algorithm, "model": SMALL, "evaluation": None, **more})
    return session(config, "torch", None, None)


def stored(env, copies, n_step):
    """Every transition of the first six episodes that a DQN run has in its replay."""
    with opened(env, DQN | {"num_envs": copies, "n_step": n_step}, steps=22 * copies) as run:
        run.run(show_progress=False)
        assert len(run.trainer.replay) == run.trainer.steps
        drawn = run.trainer.replay.sample(np.random.default_rng(0), (2000,))
    masks = drawn.obs["action_mask"], drawn.next_obs["action_mask"]
    rows = np.column_stack([drawn.obs["obs"], drawn.next_obs["obs"], drawn.reward, drawn.discount, *masks])
    return {tuple(row) for row in rows.tolist() if row[0] < 6}


@pytest.mark.parametrize(("copies", "n_step"), [(1, 1), (3, 2)])
@pytest.mark.parametrize("mode", MODES)
def test_a_replay_stores_the_transitions_of_plain_environments(mode, copies, n_step):
    plain = stored(lambda: Countdown(masked=True), copies, n_step)
    assert len(plain) == 15
    assert (1, 2, 1, 3, 3, GAMMA) in {row[:6] for row in plain}  # The time limit keeps its future.
    assert stored(vector(mode, copies, masked=True), copies, n_step) == plain


def learned(env, model):
    """The steps of the first four episodes that PPO's first update gives any weight, with their value targets."""
    algorithm = PPO | {"num_envs": 2, "rollout_steps": 16, "batch_size": 32, "normalize_rewards": False}
    with opened(env, algorithm, model=model) as run:
        seen = []
        update = run.trainer.updater.run
        run.trainer.updater.run = lambda batch, *more: seen.append(batch) or update(batch, *more)
        run.trainer.advance()
        (batch,) = seen
        assert (batch.weight > 0).sum() == run.trainer.steps
    assert batch.weight.sum() == pytest.approx(1)
    has_weight = batch.weight > 0
    rows = np.column_stack([batch.obs["obs"][has_weight], batch.returns[has_weight]])
    return np.array(sorted(row for row in rows.tolist() if row[0] < 4)), batch


@pytest.mark.parametrize("memory", [None, {"type": "gru", "size": 4}])
@pytest.mark.parametrize("mode", MODES)
def test_a_rollout_gives_the_targets_of_plain_environments(mode, memory):
    plain, _ = learned(Countdown, SMALL | {"memory": memory})
    rows, batch = learned(vector(mode), SMALL | {"memory": memory})
    assert len(plain) == 20
    np.testing.assert_allclose(rows, plain, atol=1e-6)
    if memory is None:  # No final observation is there at all, even without weight.
        episode, time = batch.obs["obs"].reshape(-1, 2).T
        assert (time < 2 + episode % 2).all()


@pytest.mark.parametrize("algorithm", [PPO, DQN], ids=["ppo", "dqn"])
def test_a_step_that_only_resets_is_in_no_statistic(algorithm):
    algorithm = algorithm | {"normalize_rewards": True, "curiosity": True}
    with opened(vector(), algorithm, model=SMALL | {"preprocessors": ["normalize"]}, steps=200) as run:
        reports = []
        run.run(reports.append, show_progress=False)
        weights = twinrl.get_weights(run.trainer.state.model())
        assert run.trainer.snapshot()["additions"]["reward_scale"]["moments"][0] == pytest.approx(
            run.trainer.steps, abs=1e-3
        )
    (mean,) = (x for name, x in weights.items() if name.endswith("mean"))
    assert mean[1] == pytest.approx(0.8, abs=0.02)  # The times that are acted on are 0, 1 and 0, 1, 2.
    assert reports[-1].metrics["reward"] == pytest.approx(1.8, abs=0.02)
    assert reports[-1].metrics["length"] == pytest.approx(2.5, abs=0.02)


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("mode", MODES)
def test_an_evaluation_plays_the_episodes_of_a_plain_environment(mode, copies):
    env = gym.make_vec("CartPole-v1", copies, "sync", vector_kwargs={"autoreset_mode": mode})
    spec = SMALL | {"memory": {"type": "gru", "size": 4}}
    model = twinrl.build(spec, env.single_observation_space, env.single_action_space, backend="numpy")
    plain = evaluate(model, "CartPole-v1", episodes=7, seed=3)
    assert len(set(plain.returns)) > 1
    assert evaluate(model, env, episodes=7, seed=3) == plain
    assert evaluate(model, env, episodes=2, max_steps=3).unfinished == 2


@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_an_evaluation_counts_the_illegal_actions_of_a_plain_environment(mode, masks):
    env = gym.make_vec("Taxi", 3, "sync", vector_kwargs={"autoreset_mode": mode}, max_episode_steps=9)
    model = twinrl.build(SMALL, env.single_observation_space, env.single_action_space, backend="numpy")
    plain = evaluate(model, {"id": "Taxi", "options": {"max_episode_steps": 9}, "masks": masks}, episodes=4)
    assert (plain.illegal_actions == 0) == masks
    assert evaluate(model, {"factory": lambda: env, "masks": masks}, episodes=4) == plain


@pytest.mark.slow
def test_the_native_form_trains_is_saved_and_resumes_with_fresh_episodes(framework, tmp_path, capsys):
    env = {"id": "CartPole-v1", "vector": "Native"}
    config = {"env": env, "algorithm": PPO | {"num_envs": 4}, "steps": 200, "evaluation": {"episodes": 2}}
    twinrl.train(config, framework, tmp_path, progress=False)
    model = twinrl.train(resume=tmp_path, steps=400, progress=False)
    assert (
        "4 of 4 episodes cannot be replayed in a vector environment, and start afresh"
        in capsys.readouterr().err
    )
    assert len(read_metrics(tmp_path)["eval_return"][0]) == 2
    result = evaluate(model, episodes=3)
    assert result.returns == result.lengths
    with twinrl.model_env(model) as single:
        assert single.reset(seed=0)[0].shape == (4,)


@pytest.mark.slow
def test_ales_own_vector_form_trains():
    env = {"id": "ALE/Pong-v5", "vector": "native", "options": {"img_height": 36, "img_width": 36}}
    config = {"env": env, "algorithm": PPO | {"num_envs": 2}, "steps": 24}
    model = twinrl.train(config | {"evaluation": {"episodes": 1, "max_steps": 5}}, "torch", progress=False)
    assert model.observation_space.shape == (4, 36, 36)


def test_a_lent_environment_sets_the_number_of_copies_and_stays_open(tmp_path):
    env = vector(copies=3)
    config = {"env": env, "algorithm": PPO, "steps": 60, "evaluation": {"every": 20, "episodes": 2}}
    twinrl.train(config, "torch", tmp_path, progress=False)
    gc.collect()
    assert read_metrics(tmp_path)["eval_return"][1].tolist() == [4.5] * 3
    assert not any(each.closed for each in env.envs)
    with pytest.raises(twinrl.SpecError, match="Hand it over again in Python"):
        twinrl.train(resume=tmp_path, steps=120)
    twinrl.train(config, resume=tmp_path, steps=120, progress=False)


def test_one_that_cannot_be_copied_is_evaluated_at_the_end_only():
    config = {"env": gym.wrappers.vector.ClipReward(vector(), 0, 1), "algorithm": PPO, "steps": 60}
    reports = []
    twinrl.train(config | {"log_every": 1}, "torch", callback=reports.append, progress=False)
    assert ["eval_return" in report.metrics for report in reports] == [False] * (len(reports) - 1) + [True]
    with pytest.raises(twinrl.SpecError, match="would cut its training episodes short"):
        twinrl.train(config | {"evaluation": {"every": 20}}, "torch")


def mislabelled(mode, label):
    env = gym.vector.VectorWrapper(vector(mode))
    env.env.step, env.env.autoreset_mode = vector(mode).step, label
    env.env.reset = env.env.step.__self__.reset
    return env


def not_finite():
    return gym.wrappers.vector.TransformReward(vector(), lambda rewards: rewards * np.nan)


SHARED = vector()


@pytest.mark.parametrize(
    ("env", "algorithm", "message"),
    [
        (vector, {"num_envs": 4}, "num_envs: is 4, but the vector environment has 2 copies"),
        ({"id": "Pendulum-v1", "vector": "native"}, {}, "Pendulum-v1 has no vector form of its own"),
        ({"id": "CartPole-v1", "vector": "native", "processes": 2}, {}, "processes does not apply"),
        ({"factory": vector, "frame_stack": 2}, {}, "frame_stack does not apply"),
        ({"factory": vector, "vector": "native"}, {}, "applies to an `id`"),
        (lambda: gym.wrappers.vector.NormalizeReward(vector()), {}, "keeps statistics"),
        (lambda: SHARED, {}, "returns the same object each time"),
        (not_finite, {}, "step 2: .* gave the reward NaN"),
        (lambda: mislabelled(MODES[0], AutoresetMode.SAME_STEP), {}, "lacks info.'final_obs'"),
        (lambda: mislabelled(AutoresetMode.SAME_STEP, MODES[0]), {}, "has info.'final_obs'"),
    ],
)
def test_what_cannot_work_is_refused(env, algorithm, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.train({"env": env, "algorithm": PPO | algorithm, "steps": 50}, "torch", progress=False)


def counting_model(env):
    return twinrl.build(SMALL, env.single_observation_space, env.single_action_space, backend="numpy")


@pytest.mark.parametrize("collect", [list, iter])
def test_functions_that_return_existing_objects_leave_training_untouched(collect, tmp_path):
    def episodes_of_a_run(evaluation, out):
        copies = [Countdown(), Countdown()]
        env = gym.vector.SyncVectorEnv(collect([lambda copy=copy: copy for copy in copies]))
        twinrl.train({"env": env, "algorithm": PPO, "steps": 60, "evaluation": evaluation}, "torch", out)
        assert env.envs == copies
        return [(copy.episode, copy.closed) for copy in copies]

    assert episodes_of_a_run({"every": 20, "episodes": 2}, tmp_path) == episodes_of_a_run(None, None)
    assert len(read_metrics(tmp_path)["eval_return"][0]) > 1


def test_the_copies_may_share_one_array():
    shared = np.zeros(2, np.float32)

    def make(shift):
        def write(obs):
            shared[:] = obs + shift
            return shared

        return gym.wrappers.TransformObservation(Countdown(), write, Countdown.observation_space)

    with Environments(gym.vector.SyncVectorEnv([lambda: make(0), lambda: make(5)]), 2, seed=0) as envs:
        assert envs.observations.tolist() == [[0, 0], [5, 5]]


class Pays(gym.Env):
    """Pays `wage` for each of four steps."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, wage):
        self.wage = wage

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, self.wage, self.time == 4, False, {}


@pytest.mark.parametrize("form", ["lent", "factory"])
@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_copies_that_hold_different_tasks_count_alike(kind, form, tmp_path):
    def make():
        return kind([lambda: Pays(1), lambda: Pays(3)])

    with contextlib.closing(make()) as lent:
        twinrl.train(
            {"env": lent if form == "lent" else make, "algorithm": PPO, "steps": 8}, "torch", tmp_path
        )
    assert read_metrics(tmp_path)["eval_return"][1].tolist() == [8]


def test_same_step_resets_that_show_no_final_observation_are_refused():
    def make():
        return OlderStyle([lambda: Pays(1)] * 2, final_key=None)

    with pytest.raises(twinrl.TwinRLError, match="names no autoreset mode"):
        twinrl.train({"env": make, "algorithm": PPO, "steps": 24}, "torch")


INVADERS = {"id": "ALE/SpaceInvaders-v5", "vector": "native", "options": {"img_height": 36, "img_width": 36}}


@pytest.fixture(scope="module")
def gunner():
    import ale_py  # noqa: F401

    with contextlib.closing(
        gym.make_vec(INVADERS["id"], 1, "vector_entry_point", **INVADERS["options"])
    ) as env:
        return twinrl.build(SMALL, env.single_observation_space, env.single_action_space, backend="numpy")


@pytest.mark.slow
def test_ales_vector_form_reports_the_games_score_and_learns_from_clipped_rewards(gunner):
    settings = {"episodes": 1, "max_steps": 200, "deterministic": False}
    unclipped = INVADERS | {"options": INVADERS["options"] | {"reward_clipping": False}}
    (score,) = evaluate(gunner, INVADERS, **settings).returns
    assert score == evaluate(gunner, unclipped, **settings).returns[0] >= 15
    with Environments(INVADERS, 1, seed=0) as envs:
        assert max(envs.step(np.array([1])).rewards[0] for _ in range(200)) == 1


def test_ales_vector_form_gives_a_video(gunner, tmp_path):
    evaluate(gunner, INVADERS, episodes=1, max_steps=3, video=tmp_path / "game.gif")
    assert (tmp_path / "game.gif").read_bytes().startswith(b"GIF")


def test_ale_settings_that_would_be_misread_are_refused(gunner):
    with pytest.raises(twinrl.TwinRLError, match="life_loss_info"):
        evaluate(gunner, INVADERS | {"options": INVADERS["options"] | {"life_loss_info": True}}, max_steps=2)
    with pytest.raises(twinrl.TwinRLError, match="hides the game's score"):
        evaluate(gunner, lambda: gym.make_vec(INVADERS["id"], 1, **INVADERS["options"]), max_steps=2)


@pytest.mark.parametrize("form", ["lent", "closure", "factory", "another engine"])
def test_the_runs_seed_counts_in_an_engine_that_is_seeded_as_it_is_made(form):
    def source():
        if form == "lent":
            return make_pool()
        return {"closure": lambda: make_pool(), "factory": make_pool, "another engine": SeededAsMade}[form]

    def first_observations(seed):
        with Environments(source(), 2, seed) as envs:
            return envs.observations.tolist()

    assert first_observations(0) == first_observations(0) != first_observations(1)
    model = counting_model(make_pool())
    returns = [evaluate(model, source(), episodes=6, seed=seed).returns for seed in (0, 0, 100)]
    assert returns[0] == returns[1] != returns[2]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_to_the_group_of_an_async_environment_leaves_a_checkpoint(name, status, tmp_path):
    (tmp_path / "signalling.py").write_text(
        textwrap.dedent(f"""
        import os, signal
        import gymnasium as gym

        signal.signal(signal.SIGINT, signal.default_int_handler)

        class Signals(gym.vector.VectorWrapper):
            steps = 0

            def step(self, actions):
                self.steps += 1
                if self.steps == 30:
                    os.killpg(0, signal.{name})
                return self.env.step(actions)

        def make():
            return Signals(gym.make_vec("CartPole-v1", 2, "async"))
        """)
    )
    config = {"env": {"factory": "signalling.py:make"}, "algorithm": PPO, "steps": 10_000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "twinrl", "train", "config.json", "--backend", "torch", "--out", "run"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, start_new_session=True, timeout=100)
    assert done.returncode == status, done.stderr
    assert RunFolder.read_checkpoint(tmp_path / "run").step > 60


class Clock(gym.Env):
    """Each episode is one turn of the hand, so its final observation is the next one's first."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time % 4 / 4]), 1.0, False, self.time == 4, {}


def test_an_observation_that_goes_round_in_a_cycle_is_not_taken_for_a_reused_array():
    model = twinrl.build({}, Clock.observation_space, Clock.action_space, "numpy")
    with contextlib.closing(gym.vector.AsyncVectorEnv([Clock] * 2, autoreset_mode="SameStep")) as env:
        assert twinrl.evaluate(model, env).returns == (4,) * 10
