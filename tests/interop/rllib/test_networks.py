"""Imported models against forward passes written by hand."""

from collections import OrderedDict

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import twinrl
from tests.interop.rllib import checkpoints as saving
from tests.interop.rllib.checkpoints import ROWS, WIDE, layers, policy_folder, run, torch_dense, torch_named
from twinrl.core.errors import FormatError

RNG = np.random.default_rng(0)
MEAN = np.array([0.5, -1, 0, 2])
SQUARED_DEVIATIONS = np.array([40, 10, 1e-4, 90])
COUNT = 11
FILTERED = (ROWS - MEAN) / (np.sqrt(SQUARED_DEVIATIONS / (COUNT - 1)) + 1e-6)
FILTER = "ray.rllib.utils.filter.MeanStdFilter"


def imported(path, **options):
    return twinrl.import_rllib(path, backend="numpy", **options)[0]


def assert_gives(model, obs, **expected):
    outputs = twinrl.predict(model, obs)
    for name, value in expected.items():
        assert_allclose(outputs[name], value, rtol=1e-4, atol=1e-5)


def best_action(model, obs):
    return twinrl.Policy(model).step(obs, deterministic=True).action


def relu(x):
    return np.maximum(x, 0)


def layer_norm(x, epsilon):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)


def module(network, encoder="encoder.encoder", head="pi"):
    return torch_named({f"{encoder}.net.mlp.0": network[0], f"{head}.net.mlp.0": network[1]})


def packed_stats(count=COUNT, mean=MEAN, squared_deviations=SQUARED_DEVIATIONS):
    return [
        {
            "num_pushes": count,
            "mean_array": saving.packed(mean),
            "std_array": saving.packed(squared_deviations),
        }
    ]


def filter_connector(**stats):
    state = {"demean": True, "destd": True, "clip": None, "running_stats": packed_stats(**stats)}
    return {"agent": ("AgentConnectorPipeline", [("MeanStdObservationFilterAgentConnector", state)])}


def test_a_filter_is_found_in_each_of_its_three_homes(tmp_path):
    network = layers(4, 3, 2)
    linear = {"model": {"fcnet_activation": "linear"}, "observation_filter": "MeanStdFilter"}
    expected = run(network, FILTERED, lambda x: x)
    policy_folder(tmp_path / "a", torch_dense(network), linear, connector_configs=filter_connector())
    assert_gives(imported(tmp_path / "a"), ROWS, dist_inputs=expected)

    stats = saving.ray_object("ray.rllib.utils.filter.RunningStat", _n=COUNT, _M=MEAN, _S=SQUARED_DEVIATIONS)
    filters = {"default_policy": saving.ray_object(FILTER, demean=True, destd=True, clip=None, rs=stats)}
    policy_folder(tmp_path / "b", torch_dense(network), linear)
    saving.write(tmp_path / "b/algorithm_state.pkl", {"worker": {"filters": filters}})
    assert_gives(imported(tmp_path / "b/policies/default_policy"), ROWS, dist_inputs=expected)

    saving.module_folder(tmp_path / "c", module(network))
    folder = saving.pipeline(tmp_path / "c", ["ray.rllib.connectors.env_to_module.MeanStdFilter"])
    state = {
        "de_mean_to_zero": True,
        "de_std_to_one": True,
        "clip_by_value": 10.0,
        "running_stats": packed_stats(),
    }
    saving.write(folder / "MeanStdFilter/state.pkl", {None: state})
    assert_gives(imported(tmp_path / "c"), ROWS, dist_inputs=run(network, FILTERED.clip(-10, 10)))


def test_a_filter_that_has_seen_nothing_is_left_out_only_on_request(tmp_path):
    network = layers(4, 3, 2)
    empty = filter_connector(count=0, mean=np.zeros(4), squared_deviations=np.zeros(4))
    policy_folder(tmp_path, torch_dense(network), connector_configs=empty)
    with pytest.raises(twinrl.TwinRLError, match="the filter has seen nothing"):
        twinrl.import_rllib(tmp_path, backend="numpy")
    model = imported(tmp_path, assume_defaults=True)
    assert_gives(model, ROWS, dist_inputs=run(network, ROWS))


def test_a_dict_is_flattened_in_its_own_order_and_filtered_with_its_one_hots(tmp_path):
    space = spaces.Dict([("z", spaces.Box(-3, 3, (1,), np.float32)), ("a", spaces.Discrete(3))])
    network = layers(4, 3, 2)
    squared_deviations = np.array([40.0, 10, 2, 90])
    connectors = filter_connector(squared_deviations=squared_deviations)
    model = imported(policy_folder(tmp_path, torch_dense(network), obs=space, connector_configs=connectors))
    obs = {"z": ROWS[:3, :1], "a": np.arange(3)}
    flat = (np.c_[obs["z"], np.eye(3)] - MEAN) / np.sqrt(squared_deviations / (COUNT - 1))
    assert_gives(model, obs, dist_inputs=run(network, flat))


@pytest.mark.parametrize("normalizes", [True, False])
def test_normalize_actions_stretches_the_gaussian_over_the_bounds(tmp_path, normalizes):
    network = layers(4, 3, 4)
    model = imported(
        policy_folder(tmp_path, torch_dense(network), {"normalize_actions": normalizes}, actions=WIDE)
    )
    mean, log_std = np.split(run(network, ROWS), 2, axis=1)
    centre, radius = ([0, 2.5], [2, 2.5]) if normalizes else (0, 1)
    assert_allclose(best_action(model, ROWS), np.clip(centre + mean * radius, WIDE.low, WIDE.high), atol=1e-5)
    entropy = (log_std + np.log(radius) + 0.5 * np.log(2 * np.pi * np.e)).sum(1)
    assert_allclose(twinrl.distribution(model, twinrl.predict(model, ROWS)).entropy(), entropy, atol=1e-5)


def test_a_box_of_whole_numbers_gets_a_categorical(tmp_path):
    network = layers(4, 3, 6)
    model = imported(policy_folder(tmp_path, torch_dense(network), actions=spaces.Box(-1, 1, (2,), np.int64)))
    assert_allclose(best_action(model, ROWS), run(network, ROWS).reshape(-1, 2, 3).argmax(2) - 1)


def test_sacs_settings_are_its_policy_models_and_only_the_old_stack_squashes_the_mode(tmp_path):
    network = layers(4, 3, 4)
    mean = run(network, ROWS, lambda x: x * expit(x))[:, :2]
    config = {
        "model": {"fcnet_hiddens": [256, 256]},
        "policy_model_config": {"fcnet_hiddens": [3], "fcnet_activation": "swish"},
    }
    weights = (
        torch_dense(network, "action_model.")
        | torch_dense(layers(6, 3, 1), "q_net.")
        | {"log_alpha": np.zeros(1)}
    )
    old = imported(policy_folder(tmp_path / "old", weights, config, actions=WIDE))
    assert_allclose(best_action(old, ROWS), [0, 2.5] + np.tanh(mean) * [2, 2.5], atol=1e-5)
    new = imported(
        saving.module_folder(
            tmp_path / "new", module(network, "pi_encoder"), {"fcnet_activation": "swish"}, actions=WIDE
        ),
        assume_defaults=True,
    )
    assert_allclose(best_action(new, ROWS), [0, 2.5] + mean.clip(-1, 1) * [2, 2.5], atol=1e-5)


@pytest.mark.parametrize("framework", ["torch", "tf", "tf2"])
def test_a_dueling_head_normalises_after_its_activation(tmp_path, framework):
    trunk, unused_value = layers(4, 5, 1)
    streams = {"A": layers(5, 6, 2, seed=1), "V": layers(5, 6, 1, seed=2)}
    norm = (np.ones(6, np.float32), np.zeros(6, np.float32))
    if framework == "torch":
        weights = torch_named({"_hidden_layers.0._model.0": trunk, "_value_branch._model.0": unused_value})
        for (letter, (hidden, output)), name in zip(
            streams.items(), ("advantage_module", "value_module"), strict=True
        ):
            named = {
                f"dueling_{letter}_0._model.0": hidden,
                f"LayerNorm_{letter}_0": norm,
                f"{letter}._model.0": output,
            }
            weights |= torch_named({f"{name}.{key}": layer for key, layer in named.items()})
    else:
        in_order = [each for hidden, output in streams.values() for each in (hidden, norm, output)]
        named = {"fc_out": trunk, "value_out": layers(4, 1)[0]} | {
            f"dense_{i}": each for i, each in enumerate(in_order)
        }
        weights = saving.tf_named(named) if framework == "tf" else list(saving.tf_named(named).values())
    config = {"dueling": True, "hiddens": [6], "model": {"fcnet_hiddens": [5], "vf_share_layers": True}}

    features = np.tanh(ROWS @ trunk[0] + trunk[1])
    epsilon = 1e-5 if framework == "torch" else 1e-3
    advantages, value = (
        run(each, features, lambda x: layer_norm(relu(x), epsilon)) for each in streams.values()
    )
    expected = value + advantages - advantages.mean(1, keepdims=True)
    assert_gives(imported(policy_folder(tmp_path, weights, config)), ROWS, q_values=expected)


def test_the_new_stacks_state_value_cancels_among_atoms(tmp_path):
    network = layers(4, 3, 2 * 5)
    weights = module(network, "encoder", "af") | torch_named({"vf.net.mlp.0": layers(3, 1)[0]})
    model = imported(saving.module_folder(tmp_path, weights, {"num_atoms": 5, "v_min": -2.0, "v_max": 6.0}))
    assert_gives(
        model, ROWS, q_values=softmax(run(network, ROWS).reshape(-1, 2, 5), axis=2) @ np.linspace(-2, 6, 5)
    )


def test_the_new_stacks_layer_norm_has_its_own_epsilon(tmp_path):
    network = layers(4, 3, 2)
    weights = module(network) | torch_named({"encoder.encoder.net.mlp.1": (np.ones(3), np.zeros(3))})
    expected = run(network, ROWS / 100, lambda x: np.tanh(layer_norm(x, 1e-3)))
    assert_gives(imported(saving.module_folder(tmp_path, weights)), ROWS / 100, dist_inputs=expected)


def test_each_stack_pads_and_flattens_convolutions_in_its_own_way(tmp_path):
    space = spaces.Box(0, 255, (5, 4, 2), np.uint8)
    images = RNG.integers(0, 4, (3, 5, 4, 2), np.uint8)
    weight, bias = np.float32(RNG.normal(0, 0.3, (3, 2, 3, 3))), np.float32(RNG.normal(size=3))
    filters = {"conv_filters": [[3, 3, 1]]}

    def convolved(padding):
        x = torch.tensor(images).float().permute(0, 3, 1, 2)
        return torch.conv2d(x, torch.tensor(weight), torch.tensor(bias), padding=padding).relu()

    (output,) = layers(3 * 3 * 2, 2)
    weights = {"cnn_0._convs.0._model.0.weight": weight, "cnn_0._convs.0._model.0.bias": bias}
    weights |= torch_named({"logits_layer._model.0": output, "value_layer._model.0": layers(18, 1)[0]})
    old = imported(
        policy_folder(tmp_path / "old", weights, {"model": filters}, obs=spaces.Dict(camera=space))
    )
    assert_gives(old, {"camera": images}, dist_inputs=run([output], convolved(0).flatten(1).numpy()))

    (output,) = layers(5 * 4 * 3, 2)
    weights = {"encoder.encoder.net.0.cnn.1.weight": weight, "encoder.encoder.net.0.cnn.1.bias": bias}
    weights |= torch_named({"pi.net.mlp.0": output})
    new = imported(saving.module_folder(tmp_path / "new", weights, filters, obs=space))
    assert_gives(new, images, dist_inputs=run([output], convolved(1).permute(0, 2, 3, 1).flatten(1).numpy()))
    with pytest.raises(FormatError, match="does not hold the convolutions' strides"):
        imported(saving.module_folder(tmp_path / "new", weights, obs=space))


@pytest.mark.parametrize("action_space", [spaces.Discrete(2), WIDE])
def test_an_lstm_starts_from_rllibs_first_action(tmp_path, action_space):
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(3 + 2 + 1, 4)
    (hidden,), (output,) = layers(4, 3), layers(4, 4 if action_space is WIDE else 2)
    weights = {f"lstm.{name}": x.numpy() for name, x in lstm.state_dict().items()}
    weights |= torch_named(
        {
            "_hidden_layers.0._model.0": hidden,
            "_logits_branch._model.0": output,
            "_value_branch._model.0": layers(4, 1)[0],
        }
    )
    config = {"model": {"use_lstm": True, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}}
    model = imported(policy_folder(tmp_path, weights, config, actions=action_space))

    rewards = np.float32([0, 1, -2, 0, 3, 1])
    if action_space is WIDE:
        encoded = np.r_[np.zeros((1, 2)), RNG.uniform(-1, 1, (5, 2))]
        actions = [0, 2.5] + encoded * [2, 2.5]
    else:
        actions = np.array([0, 1, 1, 0, 1, 0])
        encoded = np.eye(2)[actions]
    inputs = np.c_[np.tanh(ROWS @ hidden[0] + hidden[1]), encoded, rewards]
    expected = run([output], lstm(torch.tensor(inputs).float())[0].detach().numpy())
    found = twinrl.predict(model, ROWS[None], prev_action=actions[None], prev_reward=rewards[None])
    assert_allclose(found["dist_inputs"][0], expected, atol=1e-5)


def test_gtrxls_zero_padding_equals_a_window_filled_with_zeros():
    def built(zero_padding):
        memory = {
            "type": "gtrxl",
            "size": 4,
            "layers": 2,
            "heads": 2,
            "window": 3,
            "zero_padding": zero_padding,
        }
        model = twinrl.build({"memory": memory}, saving.OBS, saving.TWO, "numpy")
        rng = np.random.default_rng(0)
        twinrl.set_weights(
            model, {name: rng.normal(0, 0.5, x.shape) for name, x in twinrl.get_weights(model).items()}
        )
        return model

    plain = built(False)
    state = twinrl.initial_state(plain, 1)
    state["memory.filled"] = np.ones_like(state["memory.filled"])
    expected = [
        twinrl.predict(plain, rows[None], state=state)["dist_inputs"][0] for rows in (ROWS[:2], ROWS[2:])
    ]
    starts = np.array([[True, False, True, False, False, False]])
    found = twinrl.predict(built(True), ROWS[None], episode_start=starts)["dist_inputs"][0]
    assert_allclose(found, np.concatenate(expected), atol=1e-5)


@pytest.mark.parametrize("form", ["named", "listed"])
def test_a_target_network_among_tensorflows_weights_is_left_behind(tmp_path, form):
    def network(seed):
        return [
            *layers(4, 5, seed=seed),
            *layers(4, 1),
            *layers(5, 6, 2, seed=seed),
            *layers(5, 6, 1, seed=seed + 1),
        ]

    names = (
        "fc_out value_out hidden_0 dense dense_1 dense_2",
        "fc_out_1 value_out_1 hidden_0_1 dense_3 dense_4 dense_5",
    )
    online = network(0)
    weights = saving.tf_named(dict(zip(" ".join(names).split(), online + network(7), strict=True)))
    weights = (
        dict(sorted(weights.items())) | {"default_policy/eps": 0.1}
        if form == "named"
        else list(weights.values())
    )
    config = {"dueling": True, "hiddens": [6], "model": {"fcnet_hiddens": [5], "vf_share_layers": True}}
    features = np.tanh(run(online[:1], ROWS))
    advantages, value = run(online[2:4], features, relu), run(online[4:], features, relu)
    expected = value + advantages - advantages.mean(1, keepdims=True)
    assert_gives(imported(policy_folder(tmp_path, weights, config)), ROWS, q_values=expected)


def test_with_no_config_each_algorithms_own_activation_is_assumed(tmp_path):
    sac = torch_dense(layers(4, 3, 2), "action_model.")
    dqn = torch_named({"_hidden_layers.0._model.0": layers(4, 3)[0]})
    dqn |= torch_named(
        dict(
            zip(
                ("advantage_module.dueling_A_0._model.0", "advantage_module.A._model.0"),
                layers(3, 5, 2),
                strict=True,
            )
        )
    )
    for weights, activation in ((sac, "relu"), (dqn, "tanh")):
        file = saving.single_file(tmp_path, {"default_policy": weights})
        model, notes = twinrl.import_rllib(file, "CartPole-v1", backend="numpy", assume_defaults=True)
        assert model.spec.encoder.layers[0].activation == activation
        assert any(f"Assumed that fcnet_activation was {activation}" in note for note in notes)


def test_a_policy_for_whole_numbers_plays_in_its_environment(tmp_path):
    class Counting(gym.Env):
        observation_space, action_space = saving.OBS, spaces.Box(-1, 1, (2,), np.int64)

        def reset(self, *, seed=None, options=None):
            return ROWS[0], {}

        def step(self, action):
            assert action in self.action_space
            return ROWS[0], float(action.sum()), True, False, {}

    model = imported(policy_folder(tmp_path, torch_dense(layers(4, 3, 6)), actions=Counting.action_space))
    assert twinrl.evaluate(model, Counting, episodes=1).mean_return == best_action(model, ROWS[:1]).sum()


class Gives(gym.Env):
    def __init__(self, space, make_observation=lambda obs: obs):
        self.observation_space, self.action_space = space, saving.TWO
        self.make_observation = make_observation

    def reset(self, *, seed=None, options=None):
        return self.make_observation(self.observation_space.sample()), {}


PAIR = spaces.Box(-3, 3, (2,))
POSITION_AND_GOAL = spaces.Dict([("position", PAIR), ("goal", PAIR)])


@pytest.mark.parametrize(
    ("kind", "order"), [(dict, ["goal", "position"]), (OrderedDict, ["position", "goal"])]
)
def test_the_environment_decides_the_order_of_a_dicts_parts(tmp_path, kind, order):
    network = layers(4, 3, 2)
    policy_folder(tmp_path, torch_dense(network), obs=POSITION_AND_GOAL)
    model = imported(tmp_path, env=lambda: Gives(POSITION_AND_GOAL, kind))
    obs = {"position": ROWS[:, :2], "goal": ROWS[:, 2:]}
    assert_gives(model, obs, dist_inputs=run(network, np.hstack([obs[key] for key in order])))


def test_with_no_environment_a_dict_whose_order_matters_is_refused(tmp_path):
    policy_folder(tmp_path, torch_dense(layers(4, 3, 2)), obs=POSITION_AND_GOAL)
    with pytest.raises(twinrl.TwinRLError, match=r"position, goal in that order.*Pass --env"):
        imported(tmp_path)


def test_a_policy_on_flat_observations_is_not_given_a_dict_in_a_guessed_order(tmp_path):
    policy_folder(tmp_path, torch_dense(layers(4, 3, 2)))
    with pytest.raises(twinrl.TwinRLError, match="Wrap it as in training, or leave --env out"):
        imported(tmp_path, env=lambda: Gives(POSITION_AND_GOAL))


@pytest.mark.parametrize("clipping", [{"clip_rewards": True}, {"clip_rewards": 2.0}, {"env": "ALE/Pong-v5"}])
def test_a_memory_that_was_fed_clipped_rewards_is_refused(tmp_path, clipping):
    weights = {f"lstm.{name}": x.numpy() for name, x in torch.nn.LSTM(3 + 1, 4).state_dict().items()}
    names = ("_hidden_layers.0", "_logits_branch", "_value_branch")
    weights |= torch_named(
        {f"{name}._model.0": layers(4, size)[0] for name, size in zip(names, (3, 2, 1), strict=True)}
    )
    config = {"model": {"use_lstm": True, "lstm_use_prev_reward": True}}
    assert imported(policy_folder(tmp_path, weights, config)).spec.memory.prev_rewards == 1
    with pytest.raises(twinrl.TwinRLError, match="clip_rewards"):
        imported(policy_folder(tmp_path, weights, config | clipping))


def test_an_early_checkpoint_on_a_box_that_rllib_takes_for_atari_ram_is_refused(tmp_path):
    file = saving.single_file(tmp_path, {"default_policy": torch_dense(layers(128, 3, 2))})
    (tmp_path / "params.json").write_text('{"model": {}}')
    with pytest.raises(twinrl.TwinRLError, match="AtariRamPreprocessor"):
        imported(file, env=lambda: Gives(spaces.Box(-1, 1, (128,))))


def test_a_memory_takes_the_previous_action_unclipped_as_in_rllib(tmp_path):
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(3 + 2, 4)
    (hidden,), (output,) = layers(4, 3), layers(4, 4)
    output = (30 * output[0], output[1])
    weights = {f"lstm.{name}": x.numpy() for name, x in lstm.state_dict().items()}
    dense = {"_hidden_layers.0": hidden, "_logits_branch": output, "_value_branch": layers(4, 1)[0]}
    weights |= torch_named({f"{name}._model.0": layer for name, layer in dense.items()})
    config = {"model": {"use_lstm": True, "lstm_use_prev_action": True}}
    policy = twinrl.Policy(imported(policy_folder(tmp_path, weights, config, actions=WIDE)))

    means, state = [np.zeros(2)], None
    for row in ROWS:
        inputs = np.r_[np.tanh(row @ hidden[0] + hidden[1]), means[-1]]
        features, state = lstm(torch.tensor(inputs).float()[None], state)
        means.append(run([output], features.detach().numpy())[0, :2])
        assert_allclose(policy.act(row, True), [0, 2.5] + means[-1].clip(-1, 1) * [2, 2.5], atol=1e-3)
    assert np.abs(means).max() > 1.5
