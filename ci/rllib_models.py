"""Give RLlib's own models random weights, save them as RLlib does, import them, and compare the outputs.

    ci/matrix rllib

It needs Ray's package, torch, and TensorFlow with Keras 2. It only builds model classes, and never starts Ray.
A case's name, or a part of one, as an argument runs only those cases.
"""

import collections
import contextlib
import copy
import io
import os
import pickle
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

os.environ.update(RAY_ENABLE_AUTO_CONNECT="0", TF_USE_LEGACY_KERAS="1", TF_CPP_MIN_LOG_LEVEL="3")

import numpy as np
import ray
import tensorflow as tf
import torch
import tree
from gymnasium import spaces
from numpy.testing import assert_allclose
from ray.rllib.algorithms.dqn import dqn_tf_policy, dqn_torch_policy
from ray.rllib.algorithms.dqn.distributional_q_tf_model import DistributionalQTFModel
from ray.rllib.algorithms.dqn.dqn_torch_model import DQNTorchModel
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac.sac_tf_model import SACTFModel
from ray.rllib.algorithms.sac.sac_torch_model import SACTorchModel
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule
from ray.rllib.connectors.env_to_module import EnvToModulePipeline, FlattenObservations, MeanStdFilter
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.models import MODEL_DEFAULTS, ModelCatalog
from ray.rllib.utils.filter import get_filter
from ray.rllib.utils.serialization import space_to_dict
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space, unsquash_action

import twinrl

TOLERANCE = 1e-5
STEPS = 9

VECTOR = spaces.Box(-2, 2, (5,), np.float32)
IMAGE = spaces.Box(0, 3, (12, 10, 3), np.uint8)
UNSORTED = spaces.Dict(
    [("z", VECTOR), ("a", spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([2, 3])]))]
)
WITH_IMAGE = spaces.Dict(a=VECTOR, b=spaces.Discrete(3), c=IMAGE, d=spaces.Box(-1, 1, (2, 3), np.float32))
THREE = spaces.Discrete(3)
WIDE = spaces.Box(np.float32([-2, 0]), np.float32([2, 5]))
MIXED = spaces.Dict(move=WIDE, fire=spaces.Discrete(2))
TO_ONE_PIXEL = {"conv_filters": [[4, [3, 3], 2], [6, [6, 5], 1]]}
TO_SEVERAL_PIXELS = {"conv_filters": [[4, [4, 4], 2], [3, [3, 3], 2]]}
LSTM = {"use_lstm": True, "lstm_cell_size": 6, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
ATTENTION = {
    "use_attention": True,
    "attention_dim": 8,
    "attention_num_heads": 2,
    "attention_head_dim": 3,
    "attention_num_transformer_units": 2,
    "attention_memory_inference": 4,
    "attention_use_n_prev_actions": 2,
    "attention_use_n_prev_rewards": 3,
}
SEPARATE = {"vf_share_layers": False}
DQN = {"hiddens": [6], "dueling": True, "num_atoms": 1, "noisy": False, "v_min": -3.0, "v_max": 7.0}
SAC = {"twin_q": True, "policy_model_config": {"fcnet_hiddens": [4], "fcnet_activation": "swish"}}

# name: the observation space, the action space, the model's settings, the algorithm's settings
OLD_STACK = {
    "dense": (VECTOR, THREE, {}, {}),
    "dense separate": (VECTOR, WIDE, {**SEPARATE, "post_fcnet_hiddens": [4], "fcnet_activation": "elu"}, {}),
    "dense free_log_std": (VECTOR, WIDE, {**SEPARATE, "free_log_std": True}, {}),
    "dense no_final_linear": (THREE, spaces.MultiDiscrete([2, 3]), {"no_final_linear": True}, {}),
    "dense unsorted filtered": (UNSORTED, MIXED, {}, {"observation_filter": "MeanStdFilter"}),
    "dense unscaled": (VECTOR, WIDE, {}, {"normalize_actions": False}),
    "conv": (IMAGE, THREE, TO_ONE_PIXEL, {}),
    "conv default": (spaces.Box(0, 1, (42, 42, 2), np.float32), THREE, {}, {}),
    "conv post": (IMAGE, THREE, {**TO_ONE_PIXEL, **SEPARATE, "post_fcnet_hiddens": [5, 4]}, {}),
    "nested": (WITH_IMAGE, THREE, {**TO_SEVERAL_PIXELS, "post_fcnet_hiddens": [5, 4, 3]}, {}),
    "nested filtered": (WITH_IMAGE, WIDE, TO_SEVERAL_PIXELS, {"observation_filter": "MeanStdFilter"}),
    "lstm": (UNSORTED, THREE, LSTM, {}),
    "lstm box": (VECTOR, WIDE, {**LSTM, **SEPARATE}, {}),
    "lstm conv": (IMAGE, spaces.MultiDiscrete([2, 3]), {**LSTM, **TO_SEVERAL_PIXELS}, {}),
    "lstm nested": (WITH_IMAGE, THREE, {**LSTM, **TO_SEVERAL_PIXELS}, {}),
    "attention": (VECTOR, THREE, ATTENTION, {}),
    "attention box": (VECTOR, WIDE, {**ATTENTION, **SEPARATE}, {}),
    "dqn": (THREE, THREE, {}, DQN),
    "dqn plain": (VECTOR, THREE, SEPARATE, {**DQN, "dueling": False, "hiddens": [6, 4]}),
    "dqn no hiddens": (VECTOR, THREE, {}, {**DQN, "hiddens": []}),
    "dqn atoms": (IMAGE, THREE, TO_ONE_PIXEL, {**DQN, "num_atoms": 5}),
    "dqn noisy": (VECTOR, THREE, {}, {**DQN, "noisy": True}),
    "dqn layer norm": (VECTOR, THREE, {}, {**DQN, "add_layer_norm": True}),
    "sac": (VECTOR, WIDE, {}, SAC),
    "sac discrete": (VECTOR, THREE, SEPARATE, SAC),
}
NORMED = {"fcnet_use_layernorm": True, "head_fcnet_hiddens": [4], "head_fcnet_use_layernorm": True}
Q_MODULE = {"dueling": True, "double_q": True, "num_atoms": 1, "epsilon": 0.1, "head_fcnet_hiddens": [4]}
# name: the observation space, the action space, the module's class, its model_config
NEW_STACK = {
    "ppo": (VECTOR, THREE, DefaultPPOTorchRLModule, {}),
    "ppo normed": (VECTOR, WIDE, DefaultPPOTorchRLModule, {**NORMED, **SEPARATE, "log_std_clip_param": 0.1}),
    "ppo free_log_std": (VECTOR, WIDE, DefaultPPOTorchRLModule, {"free_log_std": True}),
    "ppo flattened filtered": (UNSORTED, MIXED, DefaultPPOTorchRLModule, {}),
    "ppo conv": (IMAGE, THREE, DefaultPPOTorchRLModule, {**TO_SEVERAL_PIXELS, "head_fcnet_hiddens": [4]}),
    "ppo lstm": (VECTOR, THREE, DefaultPPOTorchRLModule, {**SEPARATE, "use_lstm": True, "lstm_cell_size": 6}),
    "ppo lstm conv": (IMAGE, WIDE, DefaultPPOTorchRLModule, {**TO_SEVERAL_PIXELS, "use_lstm": True}),
    "dqn": (VECTOR, THREE, DefaultDQNTorchRLModule, Q_MODULE),
    "dqn atoms": (
        VECTOR,
        THREE,
        DefaultDQNTorchRLModule,
        {**Q_MODULE, "num_atoms": 5, "v_min": -3.0, "v_max": 7.0},
    ),
    "sac": (VECTOR, WIDE, DefaultSACTorchRLModule, {"twin_q": True, "fcnet_activation": "relu"}),
}


def random_like(shape, rng):
    fan_in = np.prod(shape) / min(shape[0], shape[-1]) if len(shape) > 1 else 4
    return rng.normal(0, fan_in**-0.5, shape).astype(np.float32)


class Lstm(torch.nn.LSTM):
    """RLlib passes a NumPy integer for the input's size, which torch refuses."""

    def __init__(self, input_size, *arguments, **options):
        super().__init__(int(input_size), *arguments, **options)


def randomize(module, rng):
    """RLlib's noisy layers always add their noise, so those get none."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.copy_(torch.tensor(random_like(parameter.shape, rng) * ("sigma" not in name)))


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(pickle.dumps(content))


def episode(observation_space, action_space, rng):
    """Return observations; actions as RLlib's network gave them, within [-1, 1]; and rewards."""
    observation_space.seed(0)
    action_space.seed(0)
    is_box = isinstance(action_space, spaces.Box)
    actions = [
        rng.uniform(-1, 1, 2).astype(np.float32) if is_box else action_space.sample() for _ in range(STEPS)
    ]
    return (
        [observation_space.sample() for _ in range(STEPS)],
        actions,
        rng.normal(size=STEPS).astype(np.float32),
    )


def in_own_order(obs):
    """RLlib flattens a `Dict` in the order of its space only if it gets an `OrderedDict`."""
    return collections.OrderedDict(obs) if isinstance(obs, dict) else obs


class OldModel:
    """One of the old API stack's models, with random weights. `framework` is torch, tf2, or tf for a graph."""

    def __init__(self, framework, flat_space, action_space, config, rng):
        self.framework = framework
        self.config = config
        self.action_space = action_space
        self.model = self._build(flat_space, action_space, copy.deepcopy(config))
        self.session = tf.compat.v1.Session() if framework == "tf" else None
        if framework == "torch":
            randomize(self.model, rng)
            self.weights = {name: x.numpy() for name, x in self.model.state_dict().items()}
            return
        variables = self.model.variables()
        values = [random_like(tuple(each.shape), rng) * ("sigma" not in each.name) for each in variables]
        self.to_numpy([each.assign(value) for each, value in zip(variables, values, strict=True)])
        named = {each.name.removesuffix(":0"): value for each, value in zip(variables, values, strict=True)}
        self.weights = named if framework == "tf" else values

    def _build(self, flat_space, action_space, config):
        is_torch = self.framework == "torch"
        model_config = config["model"]
        _, outputs = ModelCatalog.get_action_dist(action_space, model_config, framework=self.framework)
        options = {}
        if "dueling" in config:
            if config["hiddens"]:
                outputs = model_config["fcnet_hiddens"][-1]
                model_config["no_final_linear"] = True
            options = {key: config[key] for key in ("dueling", "num_atoms", "v_min", "v_max")}
            options |= {"q_hiddens": config["hiddens"], "use_noisy": config["noisy"]}
            options |= {"add_layer_norm": config.get("add_layer_norm", False)}
            options["model_interface"] = DQNTorchModel if is_torch else DistributionalQTFModel
        elif "twin_q" in config:
            outputs = None
            options = {"policy_model_config": model_config | config["policy_model_config"], "twin_q": True}
            options |= {
                "q_model_config": model_config,
                "default_model": SACTorchModel if is_torch else SACTFModel,
            }
        with contextlib.redirect_stdout(io.StringIO()):
            return ModelCatalog.get_model_v2(
                flat_space, action_space, outputs, model_config, self.framework, **options
            )

    def to_numpy(self, tensors):
        if self.session:
            return self.session.run(tensors)
        return tree.map_structure(lambda x: x.detach().numpy() if torch.is_tensor(x) else x.numpy(), tensors)

    def tensor(self, x):
        return torch.tensor(np.asarray(x)) if self.framework == "torch" else tf.constant(np.asarray(x))

    def outputs(self, observations, actions, rewards):
        """Return the outputs for each step of an episode, by twinrl's names."""
        batch = {"obs": self.tensor(np.float32(observations))}
        if "dueling" in self.config:
            policies = dqn_torch_policy if self.framework == "torch" else dqn_tf_policy
            return {"q_values": self.to_numpy(policies.compute_q_values(self, self.model, batch)[0])}
        if "twin_q" in self.config:
            return {
                "dist_inputs": self.to_numpy(self.model.get_action_model_outputs(self.model(batch)[0])[0])
            }
        if self.config["model"]["use_lstm"] or self.config["model"]["use_attention"]:
            return self._step_through(observations, actions, rewards)
        logits, _ = self.model(batch)
        return self.to_numpy({"dist_inputs": logits, "value": self.model.value_function()})

    def _step_through(self, observations, actions, rewards):
        """As RLlib's sampler does, this fills all that lies before the episode with zeros."""
        config = self.config["model"]
        attends = config["use_attention"]
        window = config["attention_memory_inference"]
        state = [np.zeros((1, window, 8) if attends else (1, 6), np.float32)] * 2
        steps = []
        for step, obs in enumerate(observations):
            batch = {"obs": np.float32([obs])}
            for key, series in (("actions", actions), ("rewards", rewards)):
                count = config[f"attention_use_n_prev_{key}"] if attends else 1
                earlier = np.array([np.zeros_like(series[0])] * count + list(series[:step]))[-count:]
                batch[f"prev_{key}"] = earlier[None] if attends else earlier
            inputs = tree.map_structure(self.tensor, (batch, state, np.int32([1])))
            logits, new_state = self.model(*inputs)
            logits, value, new_state = self.to_numpy((logits, self.model.value_function(), new_state))
            steps.append({"dist_inputs": logits[0], "value": value[0]})
            if attends:
                new_state = [
                    np.concatenate([old[:, 1:], new[:, None]], 1)
                    for old, new in zip(state, new_state, strict=True)
                ]
            state = new_state
        return tree.map_structure(lambda *each: np.array(each), *steps)

    def best_actions(self, dist_inputs):
        """RLlib's distributions do not differ between its frameworks, so torch's serves all."""
        distribution, _ = ModelCatalog.get_action_dist(
            self.action_space, self.config["model"], framework="torch"
        )
        best = distribution(torch.tensor(dist_inputs), None)
        return tree.map_structure(torch.Tensor.numpy, best.deterministic_sample())


def check_old_stack(folder, framework, observation_space, action_space, model_config, settings):
    rng = np.random.default_rng(0)
    config = {"normalize_actions": True, **settings}
    config["model"] = {**MODEL_DEFAULTS, "fcnet_hiddens": [7, 7], **model_config}
    if (
        framework != "torch" and observation_space is WITH_IMAGE
    ):  # There, an inner model must end in one pixel.
        config["model"] |= TO_ONE_PIXEL
    preprocessor = ModelCatalog.get_preprocessor_for_space(observation_space)
    flat_space = preprocessor.observation_space
    observations, actions, rewards = episode(observation_space, action_space, rng)
    flat = [preprocessor.transform(in_own_order(obs)) for obs in observations]
    obs_filter = get_filter(config.get("observation_filter", "NoFilter"), flat_space.shape)
    for _ in range(50):
        obs_filter(preprocessor.transform(in_own_order(observation_space.sample())))

    with contextlib.ExitStack() as graph:
        if framework == "tf":
            graph.enter_context(tf.Graph().as_default())
            graph.enter_context(tf.compat.v1.variable_scope("default_policy"))
        theirs = OldModel(framework, flat_space, action_space, config, rng)
        expected = theirs.outputs([obs_filter(x, update=False) for x in flat], actions, rewards)
        best = None if "dueling" in config else theirs.best_actions(expected["dist_inputs"])
    if "twin_q" in config and isinstance(action_space, spaces.Box):
        best = np.tanh(best)

    spec = {
        "observation_space": space_to_dict(flat_space),
        "action_space": space_to_dict(action_space),
        "config": config,
    }
    write(
        folder / "policies/default_policy/policy_state.pkl", {"weights": theirs.weights, "policy_spec": spec}
    )
    write(folder / "algorithm_state.pkl", {"worker": {"filters": {"default_policy": obs_filter}}})
    compare(
        folder, (observations, actions, rewards), expected, best, action_space, config["normalize_actions"]
    )


def check_new_stack(folder, uses_msgpack, observation_space, action_space, module_class, model_config):
    rng = np.random.default_rng(0)
    observations, actions, rewards = episode(observation_space, action_space, rng)
    connectors = (
        [FlattenObservations(), MeanStdFilter(clip_by_value=1.5)] if observation_space is UNSORTED else []
    )
    pipeline = EnvToModulePipeline(
        input_observation_space=observation_space, input_action_space=action_space, connectors=connectors
    )

    def through_pipeline(obs):
        played = SingleAgentEpisode(
            observations=[obs], observation_space=observation_space, len_lookback_buffer=0
        )
        for connector in connectors:
            connector(rl_module=None, batch={}, episodes=[played])
        return played.get_observations(-1)

    for _ in range(50):
        through_pipeline(observation_space.sample())
    for connector in connectors:
        connector._update_stats = False
    module_space = pipeline.observation_space if connectors else observation_space
    model_config = {"fcnet_hiddens": [7, 7], **model_config}
    module = module_class(
        observation_space=module_space, action_space=action_space, model_config=model_config
    )
    if hasattr(module, "make_target_networks"):
        module.make_target_networks()
    randomize(module, rng)

    batch = {"obs": torch.tensor(np.float32([through_pipeline(obs) for obs in observations]))}
    if module.is_stateful():
        batch = tree.map_structure(lambda x: x[None], batch | {"state_in": module.get_initial_state()})
    with torch.no_grad():
        if module_class is DefaultDQNTorchRLModule:
            expected = {"q_values": module.compute_q_values(batch)["qf_preds"]}
        else:
            expected = {"dist_inputs": module.forward_inference(dict(batch))["action_dist_inputs"]}
        if module_class is DefaultPPOTorchRLModule:
            expected["value"] = module.compute_values(dict(batch))
    expected = {name: x[0] if module.is_stateful() else x for name, x in expected.items()}
    best = None
    if "dist_inputs" in expected:
        distribution = module.get_inference_action_dist_cls().from_logits(expected["dist_inputs"])
        best = tree.map_structure(torch.Tensor.numpy, distribution.to_deterministic().sample())

    module.save_to_path(folder / "learner_group/learner/rl_module/default_policy", use_msgpack=uses_msgpack)
    pipeline.save_to_path(
        folder / "env_runner/env_to_module_connector", state=pipeline.get_state(), use_msgpack=uses_msgpack
    )
    expected = tree.map_structure(torch.Tensor.numpy, expected)
    compare(folder, (observations, actions, rewards), expected, best, action_space, normalizes_actions=True)


def compare(folder, played, expected, best, action_space, normalizes_actions):
    """Import `folder`, and compare its outputs and best actions over an episode with RLlib's."""
    observations, actions, rewards = played
    model, _ = twinrl.import_rllib(folder, backend="numpy", assume_defaults=True)

    def to_env(action):
        return (
            unsquash_action(action, get_base_struct_from_space(action_space))
            if normalizes_actions
            else action
        )

    obs = tree.map_structure(lambda *each: np.array(each), *observations)
    if model.spec.memory is None:
        outputs = twinrl.predict(model, obs)
    else:
        history = {"prev_action": to_env(np.array(actions)), "prev_reward": rewards}
        takes = {"prev_action": model.spec.memory.prev_actions, "prev_reward": model.spec.memory.prev_rewards}
        history = {name: np.roll(x, 1, axis=0)[None] for name, x in history.items() if takes[name]}
        whole = twinrl.predict(model, tree.map_structure(lambda x: x[None], obs), **history)
        outputs = {name: x[0] for name, x in whole.items() if name != "state"}

    distribution = None if best is None else twinrl.distribution(model, outputs)
    limit = getattr(getattr(model.spec.head, "distribution", None), "options", None)
    if (
        getattr(limit, "max_log_std", 20) < 1
    ):  # RLlib's new stack clips in the module, and twinrl in the distribution.
        outputs["dist_inputs"][:, 2:] = outputs["dist_inputs"][:, 2:].clip(
            limit.min_log_std, limit.max_log_std
        )
    for name, value in expected.items():
        assert np.ptp(value, axis=0).max() > 100 * TOLERANCE, f"{name} hardly depends on the observation"
        assert_allclose(outputs[name], value, rtol=TOLERANCE, atol=TOLERANCE, err_msg=name)
    if distribution is not None:
        leaves = tree.flatten(get_base_struct_from_space(action_space))
        for leaf, own, theirs in zip(
            leaves, tree.flatten(distribution.mode()), tree.flatten(to_env(best)), strict=True
        ):
            if isinstance(leaf, spaces.Box):
                own, theirs = np.clip(own, leaf.low, leaf.high), np.clip(theirs, leaf.low, leaf.high)
            assert_allclose(own, theirs, rtol=TOLERANCE, atol=TOLERANCE, err_msg="action")


def main():
    warnings.simplefilter("ignore")
    torch.nn.LSTM = Lstm
    cases = {}
    for name, case in OLD_STACK.items():
        cases |= {
            f"{framework} {name}": (check_old_stack, framework, *case) for framework in ("torch", "tf2", "tf")
        }
    for name, case in NEW_STACK.items():
        cases |= {
            f"module {kind} {name}": (check_new_stack, kind == "msgpack", *case)
            for kind in ("pickle", "msgpack")
        }
    # With tf2, RLlib itself loses some of GTrXL's weights when it saves.
    cases = {name: case for name, case in cases.items() if not name.startswith("tf2 attention")}
    chosen = [name for name in cases if not sys.argv[1:] or any(part in name for part in sys.argv[1:])]
    failed = 0
    for name in chosen:
        check, *arguments = cases[name]
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(Path(folder), *arguments)
            except Exception:
                failed += 1
                print(f"FAILED {name}\n{traceback.format_exc(limit=-3)}")
    assert not ray.is_initialized()
    print(f"{len(chosen) - failed} of {len(chosen)} of Ray {ray.__version__}'s models match to {TOLERANCE}")
    return 1 if failed or not chosen else 0


if __name__ == "__main__":
    sys.exit(main())
