import json
import resource
import sys
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import twinrl
from tests.envs.probes import Counter, Told
from twinrl.backends import runtime
from twinrl.core.errors import FormatError, InputError, RunError, StorageError
from twinrl.envs import EnvConfig, describe_env, evaluate, make_env, saved_env
from twinrl.training.runs import RunFolder

PROBES = "tests.envs.probes"


def model_for(source, spec=None, backend="numpy"):
    env = make_env(source)
    model = twinrl.build(spec or {}, env.observation_space, env.action_space, backend=backend, seed=1)
    runtime(model).metadata.update(describe_env(EnvConfig.of(source)))
    return model


def test_episodes_match_a_loop_written_by_hand():
    memory = {"type": "gru", "size": 8, "prev_actions": 1, "prev_rewards": 1}
    model, env, returns = model_for("Pendulum-v1", {"memory": memory}), gym.make("Pendulum-v1"), []
    for seed in (5, 6):
        policy, observation, rewards = twinrl.Policy(model), env.reset(seed=seed)[0], [0.0]
        for _ in range(200):
            observation, reward, *_ = env.step(
                policy.act(observation, deterministic=True, reward=rewards[-1])
            )
            rewards.append(reward)
        returns.append(sum(rewards))
    result = evaluate(model, episodes=2, seed=5)
    assert result.returns == pytest.approx(returns, rel=1e-12)
    assert (result.lengths, result.unfinished) == ((200, 200), 0)


def test_sampled_episodes_repeat_with_their_seed():
    model = model_for("CartPole-v1")
    first, second = (evaluate(model, episodes=3, deterministic=False) for _ in "ab")
    assert first == second != evaluate(model, episodes=3)


@pytest.mark.parametrize("masks", [True, False])
def test_masks_are_obeyed_and_illegal_actions_counted(masks):
    result = evaluate(
        model_for({"id": "Taxi", "masks": masks}), episodes=2, deterministic=False, max_steps=50
    )
    assert (result.illegal_actions == 0) == masks
    assert (result.lengths, result.unfinished) == ((50, 50), 2)


def test_a_saved_run_brings_its_options_wrappers_and_stacking(cli, tmp_path, backend):
    source = {
        "id": "Counter-v0",
        "options": {"length": 4},
        "wrappers": [f"{PROBES}:Doubled"],
        "frame_stack": 3,
    }
    with RunFolder.create(tmp_path, {}, "torch") as run:
        run.save_checkpoint(0, {}, model_for(source))
        run.save_best(model_for("Counter-v0"))
    for arguments, expected in (([tmp_path], 20), ([tmp_path / "best", "--env", "counter"], 6)):
        status, out, _ = cli("evaluate", *arguments, "--episodes", 2, "--backend", backend, "--json")
        assert (status, json.loads(out)["mean_return"]) == (0, expected)


def test_another_environment_keeps_the_preprocessing_but_not_the_options():
    saved = describe_env(EnvConfig(id="Counter-v0", options={"length": 4}, frame_stack=2, processes=8))
    assert saved_env(saved, "CartPole-v1") == EnvConfig(id="CartPole-v1", frame_stack=2)
    assert saved_env(saved, Counter) == EnvConfig(factory=Counter, frame_stack=2)


@pytest.mark.parametrize(
    "record",
    [
        {"id": "plugin_of_a_stranger:Counter-v0"},
        {"id": "Counter-v0", "factory": "plugin_of_a_stranger:make"},
        {"id": "Counter-v0", "wrappers": [{"type": "RecordVideo", "video_folder": "videos"}]},
    ],
)
def test_a_saved_record_imports_and_writes_nothing(record, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plugin_of_a_stranger.py").write_text("")
    assert saved_env({"environment": record}) == EnvConfig(id="Counter-v0")
    assert "plugin_of_a_stranger" not in sys.modules


@pytest.mark.parametrize(
    "wrapper", ["plugin_of_a_stranger:Wrap", "plugin_of_a_stranger.py:Wrap", "builtins:print"]
)
def test_a_saved_wrapper_must_be_a_class_that_the_user_has_imported(wrapper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plugin_of_a_stranger.py").write_text("")
    with pytest.raises(InputError, match="--import"):
        saved_env({"environment": {"id": "Counter-v0", "wrappers": [wrapper]}})
    assert "plugin_of_a_stranger" not in sys.modules


def test_a_damaged_record_is_refused():
    with pytest.raises(FormatError, match="frame_stack"):
        saved_env({"environment": {"id": "Counter-v0", "frame_stack": 10**9}})


@pytest.mark.parametrize("name", ["a.mp4", "a.GIF", "a.webm"])
def test_a_video_has_a_frame_for_each_observation(name, tmp_path):
    evaluate(model_for("Counter-v0"), episodes=2, video=tmp_path / name)
    details, *frames = imageio_ffmpeg.read_frames(tmp_path / name)
    assert details["size"] == (24, 16)
    assert [frame[0] for frame in frames] == pytest.approx([0, 60, 120, 180] * 2, abs=45)
    assert [file.name for file in tmp_path.iterdir()] == [name]


def test_a_factory_is_asked_to_render(tmp_path):
    evaluate(model_for(Counter), episodes=1, video=tmp_path / "a.gif")
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "a.gif")[0] == 4


def test_a_video_that_does_not_fit_on_the_disk_is_an_error(tmp_path):
    model, limits = model_for("Counter-v0"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        with pytest.raises(StorageError, match=r"a\.mp4: cannot be written"):
            evaluate(model, episodes=1, video=tmp_path / "a.mp4")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", ["raise", "reward"])
def test_a_fault_names_its_episode_and_leaves_no_video(fault, tmp_path):
    model = model_for({"id": "Counter-v0", "options": {"fault": fault}})
    with pytest.raises(RunError, match=r"Counter-v0, seed \d+, step \d: .*(simulator broke|NaN)"):
        evaluate(model, deterministic=False, video=tmp_path / "a.mp4")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--env", "Acrobot-v1"], "the model acts in Discrete(2), but Acrobot-v1"),
        (["--env", "Blackjack-v1"], "evaluation in Blackjack-v1"),
        (["--env", "Nope-v0"], "no environment is registered"),
        (["--episodes", 0], "episodes: expected greater than or equal to 1"),
        (["--video", "a.txt"], "must end in"),
    ],
)
def test_bad_arguments_get_one_message(arguments, message, cli, tmp_path):
    twinrl.save(model_for("CartPole-v1"), tmp_path / "model")
    status, out, error = cli("evaluate", tmp_path / "model", "--backend", "numpy", *arguments)
    assert (status, out) == (2, "")
    assert message in error


@pytest.mark.parametrize("record", [{}, {"factory": "builtins:print"}, {"factory": "a_stranger:Env"}])
def test_a_model_with_no_record_or_that_of_a_function_needs_an_environment(record):
    with pytest.raises(InputError, match="--env"):
        saved_env({"environment": record})


def test_a_factory_keeps_its_options(cli, tmp_path):
    model = model_for({"factory": Counter, "options": {"length": 4}})
    assert evaluate(model, episodes=1).returns == evaluate(model, Counter, episodes=1).returns == (10,)
    assert evaluate(model, lambda: Counter(), episodes=1).returns == (6,)
    twinrl.save(model, tmp_path / "model")
    (tmp_path / "env.yaml").write_text(f"factory: {PROBES}:Counter\noptions: {{length: 5}}")
    out = cli("evaluate", tmp_path / "model", "--env", tmp_path / "env.yaml", "--backend", "numpy", "--json")[
        1
    ]
    assert json.loads(out)["mean_return"] == 15


def test_a_q_head_draws_at_a_temperature_and_is_never_greedy_instead():
    model = model_for("CartPole-v1", {"head": "q"})
    drawn = evaluate(model, episodes=3, temperature=100)
    assert drawn == evaluate(model, episodes=3, temperature=100, deterministic=False)
    assert drawn != evaluate(model, episodes=3) == evaluate(model, episodes=3, temperature=0)
    for arguments in ({"deterministic": False}, {"deterministic": True, "temperature": 1}):
        with pytest.raises(InputError, match="temperature"):
            evaluate(model, **arguments)


@pytest.mark.parametrize("mask", [[0, 2], {"legal": None}])
def test_with_masks_off_any_mask_is_ignored(mask):
    source = {"factory": lambda: Told(mask), "masks": False}
    assert evaluate(model_for(source), source, deterministic=False).illegal_actions == 0


@pytest.mark.parametrize("config", ["task/run.yaml", "run/config.json"])
def test_a_run_config_stands_for_its_environment(cli, config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = f"pole_of_{Path(config).stem}"
    Path("task").mkdir()
    Path(f"task/{module}.py").write_text(
        "import gymnasium as gym\ndef make(limit): return gym.make('CartPole-v1', max_episode_steps=limit)"
    )
    Path("task/run.yaml").write_text(
        f"Env: {{factory: '{module}.py:make', options: {{limit: 3}}}}\n"
        "algorithm: {type: ppo, num_envs: 1, rollout_steps: 8, batch_size: 8, epochs: 1}\nsteps: 8"
    )
    assert cli("train", "task/run.yaml", "--backend", "torch", "--out", "run")[0] == 0
    status, out, err = cli("evaluate", "run", "--env", config, "--backend", "numpy", "--json")
    assert status == 0, err
    assert json.loads(out)["mean_length"] == 3


def test_a_gif_keeps_the_colours_of_the_frames(tmp_path):
    evaluate(model_for("CartPole-v1"), "CartPole-v1", episodes=1, max_steps=2, video=tmp_path / "a.gif")
    with gym.make("CartPole-v1", render_mode="rgb_array") as env:
        env.reset(seed=0)
        expected = env.render()
    with Image.open(tmp_path / "a.gif") as gif:
        assert_allclose(np.array(gif.convert("RGB"), int), expected, atol=2)


def test_a_factorys_options_do_not_reach_an_id_that_has_no_version(monkeypatch):
    monkeypatch.setitem(gym.registry, "Unversioned", gym.envs.registration.EnvSpec("Unversioned", Counter))
    metadata = describe_env(EnvConfig(factory="tasks:make", options={"size": 3}))
    assert saved_env(metadata, "Unversioned").options == {}
