import numpy as np
import pytest
from gymnasium import spaces

import twinrl
from tests.models import THREE, VECTOR
from tests.parity import catalogue
from twinrl import ModelSpec, SpecError

FRAMES = spaces.Box(0, 255, (42, 42, 3), np.uint8)


def built(config, observations=VECTOR, actions=THREE):
    return twinrl.build(ModelSpec.from_rllib(config), observations, actions, "numpy")


def kernels(model):
    return [x.shape for name, x in twinrl.get_weights(model).items() if name.endswith("kernel")]


def test_the_empty_config_is_rllibs_default_network():
    model = built({})
    assert kernels(model) == [(4, 256), (256, 256), (256, 3), (256, 1)]
    assert [layer.activation for layer in model.spec.encoder.layers] == ["tanh", "tanh"]
    assert np.allclose(np.linalg.norm(twinrl.get_weights(model)["head.policy.output.kernel"], axis=0), 0.01)


def test_images_are_padded_but_for_the_last_convolution():
    model = built({"post_fcnet_hiddens": [8]}, FRAMES)
    assert kernels(model) == [(4, 4, 3, 16), (4, 4, 16, 32), (11, 11, 32, 256), (256, 8), (8, 3), (8, 1)]
    assert [layer.padding for layer in model.spec.encoder.layers[:3]] == ["same", "same", "valid"]


@pytest.mark.parametrize(("shape", "channels"), [((6, 7, 12), 12), ((6, 7, 7), 7), ((4, 84, 84), 4)])
def test_channels_are_last_but_in_a_stack_of_standard_frames(shape, channels):
    board, config = spaces.Box(0, 1, shape), {"conv_filters": [[2, [5, 5], 9]]}
    for space in (board, spaces.Dict(board=board)):
        assert kernels(built(config, space))[0] == (5, 5, channels, 2)


def test_post_fcnet_layers_get_the_activation_that_rllib_gives_them():
    def last(space, **config):
        return built({"post_fcnet_hiddens": [5], **config}, space).spec.encoder.layers[-1].activation

    assert (last(VECTOR), last(THREE), last(VECTOR, fcnet_hiddens=[])) == ("tanh", "tanh", "relu")
    assert last(spaces.Box(0, 1, (3, 4))) == "relu"
    assert last(VECTOR, post_fcnet_activation="relu") == "tanh"


def test_nested_observations_with_an_image_get_a_branch_each():
    config = {"fcnet_hiddens": [6], "conv_filters": [[2, [42, 42], 1]], "post_fcnet_hiddens": [5]}
    model = built(config, spaces.Dict(a=FRAMES, b=spaces.Tuple([THREE, VECTOR])))
    assert kernels(model) == [(42, 42, 3, 2), (3, 6), (4, 6), (14, 5), (5, 3), (5, 1)]


@pytest.mark.parametrize(("free", "outputs"), [(False, 8), (True, 4)])
def test_log_std(free, outputs):
    model = built({"fcnet_hiddens": [], "free_log_std": free, "log_std_clip_param": 3}, actions=VECTOR)
    options = model.spec.head.distribution.options
    assert kernels(model)[0] == (4, outputs)
    assert (options.min_log_std, options.max_log_std) == (-3, 3)


def test_no_final_linear_gives_the_last_layer_the_outputs_size():
    assert kernels(built({"fcnet_hiddens": [8, 9], "no_final_linear": True})) == [(4, 8), (8, 3), (3, 1)]


def test_memory():
    spec = ModelSpec.from_rllib({"use_lstm": True, "lstm_use_prev_action": True, "vf_share_layers": False})
    assert spec.value_tower == "shared"  # RLlib's value reads the policy's memory, whatever that key says.
    assert spec.head.output_init.type == spec.head.value_init.type == "glorot_uniform"
    assert (spec.memory.type, spec.memory.size, spec.memory.prev_actions, spec.memory.prev_rewards) == (
        "lstm",
        256,
        1,
        0,
    )
    memory = built(
        {"use_attention": True, "attention_use_n_prev_actions": 2, "attention_num_heads": 3}
    ).spec.memory
    assert (memory.size, memory.heads, memory.head_size, memory.mlp_size, memory.window) == (
        64,
        3,
        32,
        32,
        50,
    )
    assert memory.prev_actions == 2


def test_dqn_keys_give_a_q_head():
    config = {
        "model": {"fcnet_hiddens": [8]},
        "q_hiddens": (6,),
        "use_noisy": True,
        "num_atoms": 5,
        "v_max": 3,
    }
    head = built(config).spec.head
    assert built({"hiddens": [4]}).spec.head.init.type == "glorot_uniform"
    assert (head.type, head.hidden, head.dueling, head.noisy, head.num_atoms, head.v_max) == (
        "q",
        (6,),
        True,
        True,
        5,
        3,
    )


def test_custom_pieces():
    config = {
        "custom_model": "two_paths",
        "custom_model_config": {"width": 7},
        "custom_action_dist": "full_gaussian",
        "custom_preprocessor": "shift",
    }
    spec = built(config, actions=catalogue.BOUNDED).spec
    assert (spec.encoder.width, spec.head.distribution.type, spec.preprocessors[0].type) == (
        7,
        "full_gaussian",
        "shift",
    )


def test_initialisers_by_either_frameworks_name():
    for name in ("xavier_uniform_", "GlorotUniform"):
        assert built({"fcnet_weights_initializer": name}).spec.encoder.layers[0].init.type == "glorot_uniform"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"fcnet_hidens": [4]}, "Did you mean 'fcnet_hiddens'"),
        ({"grayscale": True, "_time_major": True}, "grayscale.*_time_major"),
        ({"fcnet_bias_initializer": "ones_"}, "fcnet_bias_initializer"),
        ({"custom_model": "two_paths", "fcnet_hiddens": [4]}, "fcnet_hiddens"),
        ({"custom_model": "two_paths", "custom_model_config": {"type": 1}}, "Rename that option"),
        ({"fcnet_weights_initializer": "uniform_"}, "one thing in torch"),
        ({"fcnet_weights_initializer_config": {"gain": 2}}, "cannot be honoured"),
        ({"head_fcnet_hiddens": [4]}, "new API stack"),
        ({"dim": np.array([1, 2])}, "dim"),
        ({"use_lstm": True, "use_attention": True}, "cannot both"),
        ({"use_attention": True, "attention_memory_training": 10}, "one window"),
        ({"custom_model": "nowhere"}, "register_encoder"),
    ],
)
def test_what_cannot_be_honoured_is_refused(config, message):
    with pytest.raises(SpecError, match=message):
        ModelSpec.from_rllib(config)


@pytest.mark.filterwarnings("error")
def test_a_key_that_would_not_change_rllibs_network_changes_nothing():
    assert ModelSpec.from_rllib({"max_seq_len": 64, "dim": 84}) == ModelSpec.from_rllib({})
    assert built({"conv_filters": [[4, 3, 1]]}).spec == built({}).spec
    assert built({"fcnet_hiddens": [7]}, FRAMES).spec == built({}, FRAMES).spec


def test_a_flag_is_not_text():
    with pytest.raises(SpecError, match="use_lstm: expected True or False"):
        ModelSpec.from_rllib({"use_lstm": "false"})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "keys",
    [
        {"_use_default_native_models": False},
        {"_use_default_native_models": True},
        {"custom_options": {}, "state_shape": None, "lstm_use_prev_action_reward": False},
        {"num_framestacks": "auto"},
    ],
)
def test_keys_of_earlier_versions_change_nothing(keys):
    assert ModelSpec.from_rllib({"fcnet_hiddens": [8], **keys}) == ModelSpec.from_rllib(
        {"fcnet_hiddens": [8]}
    )
