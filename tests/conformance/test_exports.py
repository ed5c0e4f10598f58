"""Every format plays the bare environment, from its own observations to its own actions, as `evaluate` scores it.

A row of `CASES` is a task, its wrappers, and a spec. Each row is played by the function that files are made from, and
those in `IN_EVERY_FORMAT`, which cover every held wrapper between them, also by each format in its real runtime.
"""

from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import twinrl
from tests.interop.runtimes import open_export
from tests.training.cases import PPO

FORMATS = ["onnx", "torch", "litert", "savedmodel", "c"]
EPISODES = 3
HERE = __name__

LEVELS = spaces.Box(0, 40, (2,))
HEATER = spaces.Box(16, 30, (2,))
PARTS = spaces.Dict(
    [
        ("z", LEVELS),
        ("gear", spaces.Discrete(3, start=1)),
        ("a", spaces.MultiDiscrete([2, 3])),
        ("note", spaces.Text(3)),
    ],
    **({"sort_keys": False} if hasattr(spaces.Dict(), "sort_keys") else {}),
)
OBSERVATIONS = {
    "levels": LEVELS,
    "scalar": spaces.Box(-5, 5, ()),
    "parts": PARTS,
    "pair": spaces.Tuple([spaces.MultiBinary(2), LEVELS, spaces.Sequence(LEVELS)]),
    "image": spaces.Box(0, 255, (6, 5, 3), np.uint8),
    "channels first": spaces.Box(0, 255, (3, 6, 5), np.uint8),
    "grey": spaces.Box(0, 255, (6, 5), np.uint8),
}
ACTIONS = {"heater": HEATER, "three": spaces.Discrete(3), "tenth": spaces.Box(-0.1, 0.1, (2,), np.float64)}


class Task(gym.Env):
    """Shows random observations, refuses an action outside its space, and pays a sum in which each action counts."""

    def __init__(self, sees="levels", does="heater"):
        self.observation_space, self.action_space = OBSERVATIONS[sees], ACTIONS[does]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def step(self, action):
        if isinstance(self.action_space, spaces.Box):
            assert np.all((self.action_space.low <= action) & (action <= self.action_space.high))
        self.steps += 1
        reward = self.np_random.uniform(-1, 1, np.size(action)) @ np.ravel(action)
        return self.observe(), float(reward), self.steps == 6, False, {}


gym.register("Exported-v0", Task, max_episode_steps=8)


class Counting(gym.Wrapper):
    def step(self, action):
        *results, info = self.env.step(action)
        return *results, info | {"counted": True}


class Halving(gym.Wrapper):
    def step(self, action):
        obs, *rest = self.env.step(action)
        return obs / 2, *rest


class Repeating(gym.Wrapper):
    def step(self, action):
        results = self.env.step(action)
        return results if results[2] else self.env.step(action)


class Bonus(gym.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward + 1, *rest


class OwnRescale(gym.wrappers.RescaleObservation):
    def observation(self, observation):
        return -super().observation(observation)


RESCALE_OBS = {"type": "RescaleObservation", "min_obs": [-1, 0], "max_obs": [1, 0.5]}
RESCALE_ACTION = {"type": "RescaleAction", "min_action": -1, "max_action": 1}
NO_NOTE = {"type": "FilterObservation", "filter_keys": ["z", "gear", "a"]}
FLAT = {"encoder": {"type": "stack", "layers": ["flatten"]}}
REMEMBERS = {"memory": {"type": "gru", "size": 3, "prev_actions": 1, "prev_rewards": 1}}


class Case(NamedTuple):
    task: dict
    wrappers: tuple = ()
    settings: dict = {}  # noqa: RUF012
    spec: dict = {}  # noqa: RUF012


def stack(size, padding="reset"):
    return {"type": "FrameStackObservation", "stack_size": size, "padding_type": padding}


CASES = {
    "no wrappers, float64 bounds": Case({"does": "tenth"}),
    "rescaled": Case({}, [RESCALE_OBS, RESCALE_ACTION]),
    "clipped inside rescaled": Case({}, [RESCALE_OBS, RESCALE_ACTION, "ClipAction"]),
    "frame_stack": Case({}, [RESCALE_OBS, RESCALE_ACTION], {"frame_stack": 3}),
    "frame_stack of a scalar": Case({"sees": "scalar", "does": "three"}, [], {"frame_stack": 2}),
    "frame_stack of colours": Case({"sees": "image", "does": "tenth"}, [], {"frame_stack": 2}, FLAT),
    "frame_stack of channels first": Case(
        {"sees": "channels first"}, [RESCALE_ACTION], {"frame_stack": 2}, FLAT
    ),
    "frame_stack of greys": Case({"sees": "grey"}, [RESCALE_ACTION], {"frame_stack": 3}, FLAT),
    "stacked with zeros": Case({}, [RESCALE_OBS, RESCALE_ACTION, stack(3, "zero")], {}, FLAT),
    "stacked with a value": Case({}, [RESCALE_OBS, RESCALE_ACTION, stack(2, [0.5, 0.25])], {}, FLAT),
    "a stack of one": Case({}, [RESCALE_OBS, RESCALE_ACTION, stack(1)], {}, FLAT),
    "stacked parts": Case({"sees": "parts"}, [NO_NOTE, RESCALE_ACTION, stack(2)]),
    "flattened": Case({"sees": "parts"}, [NO_NOTE, "FlattenObservation", RESCALE_ACTION]),
    "filtered, with a sequence": Case(
        {"sees": "pair"}, [{"type": "FilterObservation", "filter_keys": [2, 0]}, RESCALE_ACTION]
    ),
    "whole numbers": Case(
        {"sees": "scalar"}, [{"type": "DtypeObservation", "dtype": "int32"}, RESCALE_ACTION]
    ),
    "timed": Case({}, [RESCALE_OBS, RESCALE_ACTION, "TimeAwareObservation"]),
    "timed parts": Case(
        {"sees": "parts"}, [NO_NOTE, RESCALE_ACTION, {"type": "TimeAwareObservation", "flatten": False}]
    ),
    "bins for each component": Case(
        {}, [RESCALE_OBS, {"type": "DiscretizeAction", "bins": 3, "multidiscrete": True}]
    ),
    "changing nothing": Case(
        {}, [RESCALE_OBS, f"{HERE}:Counting", f"{HERE}:Bonus", "RecordEpisodeStatistics", RESCALE_ACTION]
    ),
    "clipped rewards": Case({"does": "three"}, [RESCALE_OBS], {"reward_clip": 0.2}, REMEMBERS),
    "rewards clipped by a wrapper": Case(
        {"does": "three"},
        [RESCALE_OBS, {"type": "ClipReward", "min_reward": 0, "max_reward": 0.3}],
        {},
        REMEMBERS,
    ),
    "memory behind everything": Case(
        {},
        [
            {"type": "DtypeObservation", "dtype": "int32"},
            {"type": "DtypeObservation", "dtype": "float32"},
            RESCALE_OBS,
            {"type": "DelayObservation", "delay": 1},
            {"type": "ReshapeObservation", "shape": [2, 1]},
            RESCALE_ACTION,
            "ClipAction",
        ],
        {"frame_stack": 2, "reward_clip": 3},
        FLAT | REMEMBERS,
    ),
    "parts and bins": Case(
        {"sees": "parts"},
        [
            NO_NOTE,
            {"type": "TimeAwareObservation", "normalize_time": True},
            stack(2, "zero"),
            "FlattenObservation",
            {"type": "DiscretizeAction", "bins": [3, 4]},
        ],
    ),
}
IN_EVERY_FORMAT = ["frame_stack of colours", "memory behind everything", "parts and bins"]
REFUSED = {
    "Halving": Case({}, [f"{HERE}:Halving"]),
    "Repeating": Case({}, [f"{HERE}:Repeating"]),
    "Bonus": Case({}, [f"{HERE}:Bonus"], {}, REMEMBERS),
    "OwnRescale": Case({}, [{"type": f"{HERE}:OwnRescale", "min_obs": -1, "max_obs": 1}]),
    "StickyAction": Case({}, [{"type": "StickyAction", "repeat_action_probability": 0.01}]),
    "MaxAndSkipObservation": Case({}, ["MaxAndSkipObservation"]),
    "GrayscaleObservation": Case({"sees": "image"}, ["GrayscaleObservation"], {}, FLAT),
    "DtypeObservation": Case({}, [{"type": "DtypeObservation", "dtype": "float16"}]),
    "TransformObservation": Case(
        {}, [{"type": "TransformObservation", "func": "numpy:sqrt", "observation_space": None}]
    ),
}


def env_of(case):
    return {"id": "Exported-v0", "options": case.task, "wrappers": list(case.wrappers), **case.settings}


def model_of(case):
    """A model as a run leaves it, with weights that make each action depend on all that it has seen."""
    spec = {"encoder": {"type": "mlp", "hidden": [4]}, "preprocessors": []} | case.spec
    if case.task.get("does") != "three" and "Action" not in str(case.wrappers):
        spec.setdefault("head", {"distribution": "squashed_gaussian"})
    if case.task.get("sees") in ("parts", "pair"):
        del spec["encoder"]
    config = {"env": env_of(case), "model": spec, "algorithm": PPO, "steps": 1, "evaluation": False}
    model = twinrl.convert(twinrl.train(config, "torch", progress=False), "numpy")
    rng = np.random.default_rng(0)
    weights = twinrl.get_weights(model)
    kernels = {name: rng.normal(0, x.shape[0] ** -0.5, x.shape) for name, x in weights.items() if x.ndim == 2}
    twinrl.set_weights(model, weights | kernels)
    return model


def part_of(obs, name):
    """The array that an input's name stands for: `obs_2_length` is the length of `obs[2]`."""
    for key in name.split("_")[1:]:
        if key in ("length", "values"):
            return len(obs) if key == "length" else np.reshape([*obs, *[[0, 0]] * (64 - len(obs))], (64, 2))
        obs = obs[int(key) if isinstance(obs, tuple) else key]
    return obs


def returns_of(run, inputs, env):
    """Play as the manual tells a caller to, who knows nothing but the file's inputs."""
    returns = []
    for seed in range(EPISODES):
        feed = {name: np.zeros((1, *shape), dtype) for name, (dtype, shape) in inputs.items()}
        obs, done, total = env.reset(seed=seed)[0], False, 0.0
        while not done:
            feed |= {
                name: np.array([part_of(obs, name)], inputs[name][0])
                for name in feed
                if name.startswith("obs")
            }
            outputs = run(feed)
            obs, reward, done, _, _ = env.step(outputs["action"][0].astype(env.action_space.dtype))
            total += reward
            known = {f"prev_{name}": x for name, x in (outputs | {"reward": np.float32([reward])}).items()}
            known |= {
                name.removeprefix("next_"): x for name, x in outputs.items() if name.startswith("next_")
            }
            feed |= {name: x for name, x in known.items() if name in feed}
        returns.append(total)
    return returns


def assert_scores_as_evaluate(model, case, run, inputs):
    expected = np.array(twinrl.evaluate(model, episodes=EPISODES).returns)
    bonus = 6 * (f"{HERE}:Bonus" in case.wrappers)
    assert returns_of(run, inputs, Task(**case.task)) == pytest.approx(expected - bonus, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_the_function_behind_every_file_plays_the_bare_environment(name):
    from twinrl.core.model.serving import Serving
    from twinrl.interop.export.reference import Reference
    from twinrl.interop.export.unwrapping import unwrap
    from twinrl.interop.export.verification import verify

    model = model_of(CASES[name])
    serving = Serving(model.plan, wrappers=unwrap(model, None).wrappers)
    reference = Reference(serving, model)
    inputs = {port.name: (port.dtype, port.shape) for port in serving.inputs}
    assert_scores_as_evaluate(model, CASES[name], reference.outputs, inputs)
    assert verify(reference, reference.outputs, "itself") <= 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", IN_EVERY_FORMAT)
def test_every_format_plays_the_bare_environment(tmp_path, name, format):
    model = model_of(CASES[name])
    done = twinrl.export(model, tmp_path / "policy", format, action_only=True)
    assert_scores_as_evaluate(model, CASES[name], open_export(done), done.inputs)


@pytest.mark.slow
def test_a_float64_action_is_inside_its_space(tmp_path):
    model = model_of(CASES["no wrappers, float64 bounds"])
    twinrl.set_weights(model, {name: 100 * x for name, x in twinrl.get_weights(model).items()})
    run = open_export(twinrl.export(model, tmp_path / "policy", "torch"))
    largest = np.abs(run({"obs": np.float32([[0, 40], [40, 0]])})["action"].astype(np.float64)).max()
    assert 0.1 - 1e-8 < largest <= 0.1


@pytest.mark.slow
def test_the_check_plays_the_bare_environment_and_parity_takes_either_form(cli, tmp_path):
    case = CASES["frame_stack"]
    twinrl.save(model := model_of(case), tmp_path / "model")
    done = twinrl.export(model, tmp_path / "held.onnx", "onnx", env="Exported-v0")
    assert done.inputs["obs"] == ("float32", (2,))
    assert done.return_before == pytest.approx(twinrl.evaluate(model).mean_return)
    assert (done.return_after, done.changed_actions) == (pytest.approx(done.return_before, rel=1e-4), 0)

    status, out, _ = cli("export", tmp_path / "model", "--out", tmp_path / "plain.onnx", "--no-wrappers")
    assert (status, "[batch, 6]" in out, "state" in out) == (0, True, False)
    for file, note in (("held.onnx", "holds the model's wrappers"), ("plain.onnx", "holds none")):
        status, out, _ = cli("parity", tmp_path / "model", "--against", tmp_path / file)
        assert (status, note in out) == (0, True)
    twinrl.set_weights(
        model, {name: -x if "head" in name else x for name, x in twinrl.get_weights(model).items()}
    )
    twinrl.save(model, tmp_path / "model")
    assert cli("parity", tmp_path / "model", "--against", tmp_path / "held.onnx")[0] == 1


@pytest.mark.slow
def test_a_drawn_actions_log_prob_is_in_the_environments_units(tmp_path):
    model = model_of(CASES["rescaled"]._replace(spec={"head": {"distribution": "gaussian"}}))
    twinrl.set_weights(model, {name: 0 * x for name, x in twinrl.get_weights(model).items()})
    run = open_export(twinrl.export(model, tmp_path / "policy", "torch", sample=True))
    found = run({"obs": np.float32([[3, 4]]), "noise": np.float32([[0.5, -0.25]])})
    assert found["action"][0] == pytest.approx([23 + 3.5, 23 - 1.75])
    assert found["log_prob"][0] == pytest.approx(stats.norm(23, 7).logpdf(found["action"]).sum())


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("name", REFUSED)
def test_a_wrapper_that_a_file_cannot_hold_is_refused_by_name(tmp_path, name):
    model = model_of(REFUSED[name])
    for env in (None, env_of(REFUSED[name])):
        with pytest.raises(twinrl.TwinRLError, match=f"{name}.*--no-wrappers"):
            twinrl.export(model, tmp_path / "policy", "onnx", env=env)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_function_of_the_rewards_does_not_stand_in_the_way(tmp_path):
    case = Case({}, [RESCALE_OBS, {"type": "TransformReward", "func": "math:tanh"}, RESCALE_ACTION])
    run = open_export(twinrl.export(model_of(case), tmp_path / "policy", "torch"))
    assert run({"obs": np.float32([[3, 4]])})["action"][0] in HEATER


@pytest.mark.parametrize("env", ["Exported-v0", {"id": "Exported-v0", "info_keys": []}, {"factory": Task}])
def test_init_evaluate_and_record_keep_the_wrappers(tmp_path, env):
    twinrl.save(model := model_of(CASES["rescaled"]), tmp_path / "model")
    expected = twinrl.evaluate(model, episodes=EPISODES).mean_return
    assert twinrl.evaluate(model, env, episodes=EPISODES).mean_return == expected

    evaluation = {"episodes": EPISODES, "seed": 0}
    config = {"env": env, "init": tmp_path / "model", "algorithm": PPO, "steps": 1, "evaluation": evaluation}
    twinrl.train(config, "torch", tmp_path / "run", progress=False)
    at_the_start = np.genfromtxt(tmp_path / "run" / "metrics.csv", delimiter=",", names=True)[0]
    assert (at_the_start["step"], at_the_start["eval_return"]) == (0, pytest.approx(expected, rel=1e-4))
    twinrl.train(config, resume=tmp_path / "run", steps=64, progress=False)

    log = twinrl.offline.record(model, env, tmp_path / "log.jsonl", episodes=1)
    assert len(log.read_text().splitlines()) >= 6


def test_a_config_may_drop_the_wrappers_but_not_lose_them(tmp_path):
    twinrl.save(model := model_of(CASES["rescaled"]._replace(wrappers=[RESCALE_OBS])), tmp_path / "model")
    config = {"init": tmp_path / "model", "algorithm": PPO, "steps": 1, "evaluation": False}
    for env in (
        {"id": "Exported-v0", "wrappers": ["RecordEpisodeStatistics"]},
        gym.make_vec("Exported-v0", 2),
    ):
        with pytest.raises(twinrl.TwinRLError, match=r"wrapper RescaleObservation.*lacks it"):
            twinrl.train(config, "torch", env=env)
        with pytest.raises(twinrl.TwinRLError, match=r"wrapper RescaleObservation.*lacks it"):
            twinrl.evaluate(model, env)
    bare = twinrl.train(config, "torch", env={"id": "Exported-v0", "wrappers": []}, progress=False)
    assert twinrl.model_env(bare).observation_space == LEVELS


def rescaling_factory():
    return gym.wrappers.RescaleObservation(Task(), -1, 1)


@pytest.mark.parametrize("processes", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_an_id_that_lacks_a_factorys_own_wrapper_is_refused(tmp_path, processes):
    config = {"algorithm": PPO, "steps": 1, "evaluation": False}
    model = twinrl.train(
        config, "torch", tmp_path, env={"factory": rescaling_factory, "processes": processes}
    )
    with pytest.raises(twinrl.TwinRLError, match="factory applied the wrapper RescaleObservation"):
        twinrl.evaluate(model, "Exported-v0")
    with pytest.raises(twinrl.TwinRLError, match="factory applied the wrapper RescaleObservation"):
        twinrl.train(config | {"init": tmp_path}, "torch", env="Exported-v0")
    with pytest.raises(twinrl.TwinRLError, match="factory applied the wrapper RescaleObservation"):
        twinrl.train(config | {"init": tmp_path}, "torch", env=lambda: gym.make("Exported-v0"))
    listed = {"id": "Exported-v0", "wrappers": [{"type": "RescaleObservation", "min_obs": -1, "max_obs": 1}]}
    assert twinrl.evaluate(model, listed).returns == twinrl.evaluate(model, rescaling_factory).returns
    twinrl.evaluate(model, {"id": "Exported-v0", "wrappers": []})
