import base64
import io
import json
import os
import pickle
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose
from sb3_contrib import ARS, QRDQN, TQC, TRPO, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize, VecTransposeImage

import twinrl
from tests.interop.runtimes import open_export
from tests.models import THREE, VECTOR
from twinrl.core.graph.activations import SPELLINGS
from twinrl.interop import damage
from twinrl.interop.export.exporting import Export
from twinrl.interop.export.formats import FORMATS
from twinrl.interop.pickles import array, read_pickle

FRAME = spaces.Box(0, 255, (40, 44, 3), np.uint8)
WIDE = spaces.Box(np.float32([-2, 0]), np.float32([2, 5]))
MIXED = spaces.Dict([("z", VECTOR), ("frame", FRAME), ("a", THREE), ("m", spaces.MultiDiscrete([2, 3]))])
WARM = spaces.Box(20, 30, (2,))
SMALL = {"net_arch": [6, 5]}


class Blank(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def agent_file(tmp_path, algorithm, policy, env, settings=SMALL, **options):
    """An agent with large random weights, so that its actions depend on all of them."""
    replay = {"buffer_size": 1} if algorithm in (DQN, SAC, TD3, DDPG, TQC, QRDQN) else {}
    agent = algorithm(policy, env, policy_kwargs=dict(settings), seed=0, device="cpu", **replay, **options)
    with torch.no_grad():
        for parameter in agent.policy.parameters():
            parameter.normal_(0, 2 / parameter[0].numel() ** 0.5 if parameter.ndim > 1 else 0.3)
    agent.save(tmp_path / "agent.zip")
    return agent, tmp_path / "agent.zip"


def batch_of(space, count=40):
    batched = gym.vector.utils.batch_space(space, count)
    batched.seed(0)
    return batched.sample()


LSTM = {**SMALL, "lstm_hidden_size": 4, "n_lstm_layers": 2}
AGENTS = {
    "ppo": (
        PPO,
        "MlpPolicy",
        VECTOR,
        spaces.MultiDiscrete([2, 3]),
        {"net_arch": {"pi": [6], "vf": [3, 4]}},
        {},
    ),
    "ppo box": (PPO, "MlpPolicy", THREE, WIDE, {"net_arch": [], "activation_fn": torch.nn.ELU}, {}),
    "ppo sde": (PPO, "MlpPolicy", VECTOR, WIDE, {**SMALL, "squash_output": True}, {"use_sde": True}),
    "ppo flat image": (PPO, "MlpPolicy", spaces.Box(0, 255, (5, 4, 3), np.uint8), THREE, SMALL, {}),
    "ppo cnn": (PPO, "CnnPolicy", FRAME, THREE, {"share_features_extractor": False}, {}),
    "a2c mixed": (A2C, "MultiInputPolicy", MIXED, spaces.MultiBinary(3), SMALL, {}),
    "dqn": (DQN, "MlpPolicy", VECTOR, THREE, {**SMALL, "activation_fn": torch.nn.LeakyReLU}, {}),
    "dqn cnn": (DQN, "CnnPolicy", FRAME, THREE, {"normalize_images": False}, {}),
    "sac": (SAC, "MlpPolicy", VECTOR, WIDE, SMALL, {}),
    "sac sde": (SAC, "MultiInputPolicy", MIXED, WIDE, SMALL, {"use_sde": True}),
    "td3": (TD3, "MultiInputPolicy", MIXED, WIDE, SMALL, {}),
    "ddpg": (DDPG, "MlpPolicy", VECTOR, WIDE, {**SMALL, "activation_fn": torch.nn.Tanh}, {}),
    "tqc": (TQC, "MlpPolicy", VECTOR, WIDE, {**SMALL, "n_quantiles": 3, "n_critics": 3}, {}),
    "qr-dqn": (QRDQN, "MlpPolicy", VECTOR, THREE, {**SMALL, "n_quantiles": 4}, {}),
    "trpo": (TRPO, "MlpPolicy", VECTOR, WIDE, SMALL, {}),
    "lstm": (RecurrentPPO, "MlpLstmPolicy", VECTOR, WIDE, LSTM, {}),
    "lstm shared": (
        RecurrentPPO,
        "MultiInputLstmPolicy",
        spaces.Dict([("z", VECTOR), ("frame", FRAME)]),  # sb3-contrib cannot build this over a Discrete.
        THREE,
        {**LSTM, "shared_lstm": True, "enable_critic_lstm": False},
        {},
    ),
    "lstm actor": (RecurrentPPO, "CnnLstmPolicy", FRAME, THREE, {**LSTM, "enable_critic_lstm": False}, {}),
}


@pytest.mark.parametrize("name", AGENTS)
def test_an_imported_agent_gives_sb3s_own_actions_on_every_backend(tmp_path, name):
    algorithm, policy, observations, actions, settings, options = AGENTS[name]
    agent, file = agent_file(tmp_path, algorithm, policy, Blank(observations, actions), settings, **options)
    model, _ = twinrl.import_sb3(file, channels_last=True, backend="numpy")
    assert model.observation_space == observations
    for backend in ("numpy", "torch", "tf"):
        own, theirs, state = twinrl.Policy(twinrl.convert(model, backend)), None, None
        for _ in range(3):
            obs = batch_of(observations)
            expected, theirs = agent.predict(obs, state=theirs, deterministic=True)
            decision = own.step(obs, state, deterministic=True)
            state = decision.state
            assert_allclose(decision.action, expected, atol=1e-4)
    if algorithm in (PPO, A2C):
        values = agent.policy.predict_values(agent.policy.obs_to_tensor(obs)[0]).detach()[:, 0]
        assert_allclose(twinrl.predict(model, obs)["value"], values, atol=1e-4)


@pytest.mark.parametrize(
    "name", [name for name in torch.nn.modules.activation.__all__ if name.lower() in SPELLINGS]
)
def test_an_activation_that_has_a_name_here_computes_the_same(tmp_path, name):
    settings = {**SMALL, "activation_fn": getattr(torch.nn, name)}
    agent, file = agent_file(tmp_path, DQN, "MlpPolicy", Blank(VECTOR, THREE), settings)
    obs = 20 * batch_of(VECTOR)
    found = twinrl.predict(twinrl.import_sb3(file, backend="numpy")[0], obs)["q_values"]
    expected = agent.q_net(torch.tensor(obs)).detach().numpy()
    assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def test_qr_dqns_quantiles_are_carried_over(tmp_path):
    agent, file = agent_file(tmp_path, QRDQN, "MlpPolicy", Blank(VECTOR, THREE), {**SMALL, "n_quantiles": 4})
    expected = agent.quantile_net(torch.tensor(batch_of(VECTOR))).detach().transpose(1, 2)
    found = twinrl.predict(twinrl.import_sb3(file, backend="numpy")[0], batch_of(VECTOR))["quantiles"]
    assert_allclose(found, expected, atol=1e-5)


def test_sacs_spread_is_carried_over_too(tmp_path):
    agent, file = agent_file(tmp_path, SAC, "MlpPolicy", Blank(VECTOR, WIDE))
    mean, log_std, _ = agent.actor.get_action_dist_params(torch.tensor(batch_of(VECTOR)))
    found = twinrl.predict(twinrl.import_sb3(file, backend="numpy")[0], batch_of(VECTOR))["dist_inputs"]
    assert_allclose(
        np.c_[found[:, :2], found[:, 2:].clip(-20, 2)], torch.cat([mean, log_std], 1).detach(), atol=1e-5
    )


def test_a_maskable_agent_keeps_its_mask_through_export(tmp_path):
    agent, file = agent_file(tmp_path, MaskablePPO, "MlpPolicy", Blank(VECTOR, THREE))
    model, mask = twinrl.import_sb3(file, backend="numpy")[0], np.tile([[0, 1, 1], [1, 0, 1]], (20, 1))
    expected = agent.predict(batch_of(VECTOR), deterministic=True, action_masks=mask)[0]
    assert_allclose(
        twinrl.Policy(model).step(batch_of(VECTOR), deterministic=True, action_mask=mask).action, expected
    )
    assert "action_mask" in twinrl.export(model, tmp_path / "m.pt2", "torch").inputs


@pytest.mark.parametrize(("space", "keys"), [(VECTOR, None), (spaces.Dict(a=VECTOR, b=VECTOR), ["b"])])
def test_vecnormalize(tmp_path, space, keys):
    env = VecNormalize(DummyVecEnv([lambda: Blank(space, WIDE)]), clip_obs=1.5, norm_obs_keys=keys)
    agent, file = agent_file(tmp_path, A2C, "MultiInputPolicy" if keys else "MlpPolicy", env)
    agent.learn(20).save(file)
    env.save(tmp_path / "stats.pkl")
    model, _ = twinrl.import_sb3(file, vecnormalize=tmp_path / "stats.pkl", backend="numpy")
    expected = agent.predict(env.normalize_obs(batch_of(space)), deterministic=True)[0]
    assert_allclose(
        twinrl.Policy(model).step(batch_of(space), deterministic=True).action, expected, atol=1e-5
    )


def test_normalised_images_follow_the_environments_channels(tmp_path):
    frame = spaces.Box(0, 255, (5, 4, 3), np.uint8)
    env = VecNormalize(VecTransposeImage(DummyVecEnv([lambda: Blank(frame, WIDE)])))
    agent, file = agent_file(tmp_path, A2C, "MlpPolicy", env)
    agent.learn(10).save(file)
    env.save(stats := tmp_path / "stats.pkl")
    model, _ = twinrl.import_sb3(file, vecnormalize=stats, env=lambda: Blank(frame, WIDE), backend="numpy")
    obs = batch_of(frame)
    expected = agent.predict(env.normalize_obs(obs.transpose(0, 3, 1, 2)), deterministic=True)[0]
    assert_allclose(twinrl.Policy(model).step(obs, deterministic=True).action, expected, atol=1e-4)


def test_statistics_that_cannot_apply_are_refused(tmp_path):
    env, stats = VecNormalize(DummyVecEnv([lambda: Blank(VECTOR, WIDE)])), tmp_path / "stats.pkl"
    _, file = agent_file(tmp_path, A2C, "MlpPolicy", VecFrameStack(env, 2))
    for variance, message in ((1, "frames were stacked after normalising"), (-1, "a variance is negative")):
        env.obs_rms.var[0] = variance
        env.save(stats)
        with pytest.raises(twinrl.TwinRLError, match=f"stats.pkl: .*{message}"):
            twinrl.import_sb3(file, vecnormalize=stats)
    frame = spaces.Box(0, 255, (3, 5, 4), np.uint8)
    VecNormalize(DummyVecEnv([lambda: Blank(frame, WIDE)])).save(stats)
    with pytest.raises(twinrl.TwinRLError, match="still takes for pixels"):
        twinrl.import_sb3(agent_file(tmp_path, A2C, "MlpPolicy", Blank(frame, WIDE))[1], vecnormalize=stats)


@pytest.mark.parametrize(
    ("algorithm", "policy", "settings"),
    [(SAC, "MlpPolicy", SMALL), (RecurrentPPO, "MlpLstmPolicy", {**LSTM, "enable_critic_lstm": False})],
)
def test_an_agent_is_refused_without_the_statistics_that_it_needs(tmp_path, algorithm, policy, settings):
    env = VecNormalize(DummyVecEnv([lambda: Blank(WARM, WIDE)]))
    agent, file = agent_file(tmp_path, algorithm, policy, env, settings)
    agent.learn(0).save(file)
    with pytest.raises(twinrl.TwinRLError, match="--vecnormalize"):
        twinrl.import_sb3(file, backend="numpy")


@pytest.mark.parametrize("shift", [0, 100])
def test_an_off_policy_agent_that_needs_no_statistics_imports_even_if_its_bounds_are_wrong(tmp_path, shift):
    env = gym.wrappers.TransformObservation(
        Blank(WARM, WIDE), lambda x: {"x": x + shift}, spaces.Dict(x=WARM)
    )
    agent, file = agent_file(tmp_path, SAC, "MultiInputPolicy", env)
    agent.learn(3).save(file)
    assert twinrl.import_sb3(file, backend="numpy")[0].spec.preprocessors == ()


@pytest.mark.parametrize(
    ("agent_name", "statistics_name", "is_among_others"),
    [
        ("agent.zip", "stats.pkl", False),
        ("agent.zip", "agent.vecnormalize.pkl", True),
        ("agent.zip", "agent/vecnormalize.pkl", True),
        ("model_20_steps.zip", "model_vecnormalize_20_steps.pkl", True),
    ],
)
def test_statistics_beside_an_agent_are_found(tmp_path, agent_name, statistics_name, is_among_others):
    env = VecNormalize(DummyVecEnv([lambda: Blank(WARM, WIDE)]))
    agent, _ = agent_file(tmp_path, A2C, "MlpPolicy", env)
    folder = tmp_path / "run"
    (folder / statistics_name).parent.mkdir(parents=True)
    agent.learn(5).save(folder / agent_name)
    if is_among_others:
        agent.save(folder / "other.zip")
        env.save(folder / "vecnormalize.pkl")  # Nothing says whose that is.
        with pytest.raises(twinrl.TwinRLError, match="--vecnormalize"):
            twinrl.import_sb3(folder / agent_name, backend="numpy")
    env.save(folder / statistics_name)
    model, _ = twinrl.import_sb3(folder / agent_name, backend="numpy")
    expected = agent.predict(env.normalize_obs(batch_of(WARM)), deterministic=True)[0]
    assert_allclose(twinrl.Policy(model).step(batch_of(WARM), deterministic=True).action, expected, atol=1e-4)


def test_an_import_replaces_a_model_only_by_force(tmp_path, cli):
    _, file = agent_file(tmp_path, A2C, "MlpPolicy", Blank(VECTOR, WIDE))
    command = ["import", "sb3", file, "--out", tmp_path / "best"]
    twinrl.save(twinrl.build({}, VECTOR, THREE, "numpy"), tmp_path / "best")
    status, _, error = cli(*command)
    assert status != 0 and "--force" in error
    assert twinrl.load(tmp_path / "best", "numpy").action_space == THREE
    assert cli(*command, "--force")[0] == 0
    assert twinrl.load(tmp_path / "best", "numpy").action_space == WIDE


@pytest.mark.parametrize(
    ("algorithm", "actions"), [(PPO, spaces.Box(-3, 3, (2,), np.int32)), (MaskablePPO, spaces.MultiBinary(3))]
)
def test_actions_are_those_that_predict_gives_whatever_the_space_declares(tmp_path, algorithm, actions):
    agent, _ = agent_file(tmp_path, algorithm, "MlpPolicy", Blank(VECTOR, actions))
    model, notes = twinrl.import_sb3(tmp_path / "agent", backend="numpy")
    found = twinrl.Policy(model, masks=False).step(batch_of(VECTOR), deterministic=True).action
    assert_allclose(found, agent.predict(batch_of(VECTOR), deterministic=True)[0], atol=1e-5)
    assert notes[0].startswith("Actions are")


@pytest.mark.parametrize(
    "actions", [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3], start=[0, 1])]
)
def test_a_start_that_sb3_ignores_is_refused_with_or_without_the_environment(tmp_path, actions):
    _, file = agent_file(tmp_path, PPO, "MlpPolicy", Blank(VECTOR, actions))
    with pytest.raises(twinrl.TwinRLError, match="does not start at 0"):
        twinrl.import_sb3(file)
    for change in ({}, {"data": with_setting("action_space", None)}):
        rewrite(file, **change)
        with pytest.raises(twinrl.TwinRLError, match="does not start at 0"):
            twinrl.import_sb3(file, env=lambda: Blank(VECTOR, actions))


def test_an_environment_with_other_pixels_or_bounds_is_refused(tmp_path):
    frame = spaces.Box(0, 255, (3, 5, 4), np.uint8)
    _, file = agent_file(tmp_path, PPO, "MlpPolicy", Blank(frame, WIDE))
    for both in (
        (spaces.Box(0, 100, frame.shape, np.uint8), WIDE),
        (spaces.Box(0, 255, frame.shape, np.float32), WIDE),
        (frame, spaces.Box(-1, 1, (2,))),
    ):
        with pytest.raises(twinrl.TwinRLError, match="but the environment has"):
            twinrl.import_sb3(file, env=lambda both=both: Blank(*both))
    with pytest.raises(twinrl.TwinRLError, match="has them first"):
        twinrl.import_sb3(file, env=lambda: Blank(frame, WIDE), channels_last=True)


def test_the_squash_output_of_old_releases_that_did_not_squash_is_refused(tmp_path):
    _, file = agent_file(tmp_path, PPO, "MlpPolicy", Blank(VECTOR, WIDE))
    rewrite(file, data=with_setting("policy_kwargs", {"squash_output": True}))
    with pytest.raises(twinrl.TwinRLError, match="squash_output without use_sde"):
        twinrl.import_sb3(file)


@pytest.mark.slow
def test_a_trained_agent_earns_the_same_return_through_every_format(cli, tmp_path):
    def returns(act):
        env, totals = gym.make("CartPole-v1"), []
        for seed in range(3):
            (obs, _), done = env.reset(seed=seed), False
            totals.append(0)
            while not done:
                obs, reward, terminated, truncated, _ = env.step(int(act(obs[None])[0]))
                totals[-1], done = totals[-1] + reward, terminated or truncated
        return totals

    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=512, seed=0, device="cpu").learn(1024)
    agent.save(tmp_path / "agent.zip")
    expected = returns(lambda obs: agent.predict(obs, deterministic=True)[0])
    assert cli("import", "sb3", tmp_path / "agent.zip", "--out", tmp_path / "m")[0] == 0
    for format in FORMATS:
        status, out, err = cli(
            "export", tmp_path / "m", "--format", format, "--out", tmp_path / format, "--json"
        )
        assert (status, json.loads(out)["ok"], err) == (0, True, "")
        inputs, outputs = (
            {name: (dtype, tuple(shape)) for name, (dtype, shape) in json.loads(out)[side].items()}
            for side in ("inputs", "outputs")
        )
        run = open_export(Export(tmp_path / format, format, 0.0, inputs, outputs))
        assert returns(lambda obs, run=run: run({"obs": obs})["action"]) == expected


def rewrite(file, **changes):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, changes.get(name.partition(".")[0], lambda same: same)(content))


def with_setting(key, value):
    pickled = {":serialized:": base64.b64encode(pickle.dumps(value)).decode()}
    return lambda data: json.dumps({**json.loads(data), key: pickled})


def torch_bytes(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


@pytest.fixture
def cartpole(tmp_path):
    return agent_file(tmp_path, PPO, "MlpPolicy", "CartPole-v1")[1]


def test_weights_in_torchs_older_format(cartpole):
    expected = twinrl.get_weights(twinrl.import_sb3(cartpole, backend="numpy")[0])
    rewrite(
        cartpole,
        policy=lambda data: torch_bytes(torch.load(io.BytesIO(data)), _use_new_zipfile_serialization=False),
    )
    np.testing.assert_equal(twinrl.get_weights(twinrl.import_sb3(cartpole, backend="numpy")[0]), expected)


@pytest.mark.parametrize(
    "place", ["observation_space", "policy_kwargs", "policy_class", "weights", "vecnormalize"]
)
def test_a_pickles_code_never_runs(cartpole, tmp_path, place):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "stats.pkl").write_bytes(pickle.dumps(Marker()))
    if place == "weights":
        rewrite(cartpole, policy=lambda _: torch_bytes({"w": Marker()}))
    elif place != "vecnormalize":
        rewrite(cartpole, data=with_setting(place, Marker()))
    with pytest.raises(twinrl.TwinRLError, match="mkdir"):
        twinrl.import_sb3(cartpole, vecnormalize=tmp_path / "stats.pkl" if place == "vecnormalize" else None)
    assert not (tmp_path / "ran").exists()


def test_env_supplies_spaces_that_cannot_be_read_and_must_fit(cartpole):
    with pytest.raises(twinrl.TwinRLError, match="but the environment has"):
        twinrl.import_sb3(cartpole, env="Acrobot-v1")
    rewrite(cartpole, data=with_setting("observation_space", None))
    with pytest.raises(twinrl.TwinRLError, match="Pass --env"):
        twinrl.import_sb3(cartpole)
    assert twinrl.import_sb3(cartpole, env="CartPole-v1", backend="numpy")[0].observation_space.shape == (4,)


def test_what_is_not_supported_is_named(tmp_path):
    class Doubler(FlattenExtractor):
        def forward(self, observations):
            return 2 * super().forward(observations)

    for algorithm, settings, name in (
        (ARS, SMALL, "ARSPolicy"),
        (PPO, {"features_extractor_class": Doubler}, "custom feature extractor Doubler"),
        (PPO, {"activation_fn": torch.nn.Hardshrink}, "Hardshrink"),
    ):
        with pytest.raises(twinrl.TwinRLError, match=name):
            twinrl.import_sb3(agent_file(tmp_path, algorithm, "MlpPolicy", Blank(VECTOR, WIDE), settings)[1])


def test_damaged_and_oversized_archives(cli, cartpole, tmp_path, monkeypatch):
    (tmp_path / "cut.zip").write_bytes(cartpole.read_bytes()[:5000])
    status, _, err = cli("import", "sb3", tmp_path / "cut.zip", "--out", tmp_path / "m")
    assert (status, err.count("\n"), (tmp_path / "m").exists()) == (2, 1, False)
    monkeypatch.setattr(damage, "MAX_WEIGHT_BYTES", 100)
    with pytest.raises(twinrl.TwinRLError, match=r"policy\.pth unpacks to .* over the limit"):
        twinrl.import_sb3(cartpole)


def test_a_damaged_count_dtype_or_compression_is_a_clear_error(cartpole):
    rewrite(cartpole, data=with_setting("action_space", spaces.MultiDiscrete([2, 40_000_000])))
    with pytest.raises(twinrl.TwinRLError, match="40,000,002 values"):
        twinrl.import_sb3(cartpole)
    with pytest.raises(twinrl.TwinRLError, match="a dtype of numbers"):
        array(read_pickle(pickle.dumps(np.float32(1)).replace(b"f4", b"(,")))
    with zipfile.ZipFile(cartpole, "w", zipfile.ZIP_LZMA) as archive:
        archive.writestr("data", str(list(range(99))))
    cartpole.write_bytes((whole := cartpole.read_bytes())[:45] + b"\xff" * 10 + whole[55:])
    with pytest.raises(twinrl.TwinRLError, match="LZMAError"):
        twinrl.import_sb3(cartpole)


@pytest.mark.slow
def test_random_corruption_of_the_pickles_is_always_a_clear_error(cartpole):
    rng, whole, refused = np.random.default_rng(0), cartpole.read_bytes(), 0

    def spoil(data):
        data = bytearray(data)
        data[rng.integers(min(len(data), 1500))] = rng.integers(256)
        return bytes(data)

    def spoil_setting(data):
        settings = json.loads(data)
        entry = settings[rng.choice(["observation_space", "action_space", "policy_class"])]
        entry[":serialized:"] = base64.b64encode(spoil(base64.b64decode(entry[":serialized:"]))).decode()
        return json.dumps(settings)

    def spoil_weights(data):
        return spoil(torch_bytes(torch.load(io.BytesIO(data)), _use_new_zipfile_serialization=False))

    for trial in range(200):
        cartpole.write_bytes(whole)
        rewrite(cartpole, **({"data": spoil_setting} if trial % 2 else {"policy": spoil_weights}))
        try:
            twinrl.import_sb3(cartpole, backend="numpy")
        except twinrl.TwinRLError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_reads_as_itself(protocol):
    plain = {"a": [1, 2.5, None, True, ("x", 2**70)], 3: {}}
    assert read_pickle(pickle.dumps(plain, protocol)) == plain
    for value in (np.arange(6.0).reshape(2, 3).T, np.arange(3, dtype=">i4"), np.float32(2)):
        np.testing.assert_equal(array(read_pickle(pickle.dumps(value, protocol))), value)


@pytest.mark.parametrize(
    ("algorithm", "actions"),
    [
        (PPO, spaces.MultiDiscrete([3, 2], np.int32)),
        (PPO, spaces.Box(-3, 3, (2,), np.int32)),
        (MaskablePPO, spaces.MultiBinary(2)),
    ],
)
def test_an_agent_earns_sb3s_return_whatever_number_type_its_actions_have(tmp_path, algorithm, actions):
    mask = np.array([False, True, True, True])

    class Paid(Blank):
        def reset(self, *, seed=None, options=None):
            return np.zeros(VECTOR.shape, VECTOR.dtype), {}

        def step(self, action):
            assert isinstance(actions, spaces.Box) or action.dtype == actions.dtype
            return self.reset()[0], float(action @ [1, 10]), True, False, {}

        def action_masks(self):
            return mask

    agent, file = agent_file(tmp_path, algorithm, "MlpPolicy", env := Paid(VECTOR, actions))
    masks = {"action_masks": mask} if algorithm is MaskablePPO else {}
    action, _ = agent.predict(env.reset()[0], deterministic=True, **masks)
    model, _ = twinrl.import_sb3(file, backend="numpy")
    assert twinrl.evaluate(model, lambda: env, episodes=1).mean_return == pytest.approx(
        action @ [1, 10], abs=1e-4
    )


@pytest.mark.parametrize("space", [spaces.Box(-9, 9, (2,), np.float64), spaces.Box(0, 40_000, (20,))])
def test_an_off_policy_agent_shows_its_statistics_by_a_cast_or_by_a_value_below_wide_bounds(tmp_path, space):
    agent, file = agent_file(
        tmp_path, SAC, "MlpPolicy", VecNormalize(DummyVecEnv([lambda: Blank(space, WIDE)]))
    )
    agent.learn(5).save(file)
    with pytest.raises(twinrl.TwinRLError, match="--vecnormalize"):
        twinrl.import_sb3(file, backend="numpy")
    agent, file = agent_file(tmp_path, SAC, "MlpPolicy", Blank(space, WIDE))
    agent.learn(5).save(file)
    assert twinrl.import_sb3(file, backend="numpy")[0].spec.preprocessors == ()
