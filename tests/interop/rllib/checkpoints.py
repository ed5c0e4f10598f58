"""Write small checkpoints in RLlib's layouts, with no Ray. `ci/rllib_models.py` checks against RLlib's own models."""

import base64
import io
import itertools
import pickle
import sys
import types
import zlib
from unittest import mock

import numpy as np
from gymnasium import spaces

OBS = spaces.Box(-3, 3, (4,), np.float32)
TWO = spaces.Discrete(2)
WIDE = spaces.Box(np.float32([-2, 0]), np.float32([2, 5]))
ROWS = np.random.default_rng(1).uniform(-3, 3, (6, 4)).astype(np.float32)
_CLASSES = {}


def ray_class(dotted):
    """A class that pickles under this name."""
    module, _, name = dotted.rpartition(".")
    return _CLASSES.setdefault(dotted, type(name, (), {"__module__": module}))


def ray_object(dotted, **attributes):
    made = ray_class(dotted)()
    vars(made).update(attributes)
    return made


def dumps(content):
    modules = {}
    for cls in _CLASSES.values():
        for name in (cls.__module__, cls.__module__.partition(".")[0]):
            modules.setdefault(name, types.ModuleType(name))
        setattr(modules[cls.__module__], cls.__name__, cls)
    with mock.patch.dict(sys.modules, modules):
        return pickle.dumps(content)


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(dumps(content))
    return file


def packed(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return base64.b64encode(zlib.compress(stream.getvalue())).decode()


def as_dict(space):
    if isinstance(space, spaces.Dict):
        return {"space": "dict", "spaces": {key: as_dict(part) for key, part in space.items()}}
    if isinstance(space, spaces.Discrete):
        return {"space": "discrete", "n": int(space.n)}
    return {"space": "box", "low": packed(space.low), "high": packed(space.high), "dtype": space.dtype.str}


def layers(*sizes, seed=0):
    """Return `(kernel, bias)` for each layer of a network of these widths."""
    rng = np.random.default_rng(seed)
    return [
        (np.float32(rng.normal(0, inputs**-0.5, (inputs, outputs))), np.float32(rng.normal(0, 0.3, outputs)))
        for inputs, outputs in itertools.pairwise(sizes)
    ]


def run(network, x, activation=np.tanh):
    """The last layer has no activation."""
    for kernel, bias in network[:-1]:
        x = activation(x @ kernel + bias)
    return x @ network[-1][0] + network[-1][1]


def torch_named(named_layers):
    return {
        f"{name}.{key}": value
        for name, (kernel, bias) in named_layers.items()
        for key, value in (("weight", kernel.T), ("bias", bias))
    }


def tf_named(named_layers, scope="default_policy"):
    return {
        f"{scope}/{name}/{key}": value
        for name, layer in named_layers.items()
        for key, value in zip(("kernel", "bias"), layer, strict=True)
    }


def torch_dense(network, prefix=""):
    """The old stack's fully connected model, whose value shares the hidden layers."""
    named = {f"{prefix}_hidden_layers.{index}._model.0": layer for index, layer in enumerate(network[:-1])}
    named[f"{prefix}_logits._model.0"] = network[-1]
    named[f"{prefix}_value_branch._model.0"] = layers(len(network[-1][0]), 1, seed=9)[0]
    return torch_named(named)


def policy_folder(root, weights, config=None, obs=OBS, actions=TWO, name="default_policy", **state):
    """Write the layout of Ray 2.x's old stack. Return the checkpoint's folder."""
    observation_space = {"space": as_dict(obs)}
    if not isinstance(obs, spaces.Box):
        flat = spaces.Box(-1, 1, (spaces.flatdim(obs),), np.float32)
        observation_space = {"space": as_dict(flat), "original_space": {"space": as_dict(obs)}}
    spec = {
        "observation_space": observation_space,
        "action_space": {"space": as_dict(actions)},
        "config": {"model": {}, **(config or {})},
    }
    write(root / "policies" / name / "policy_state.pkl", {"weights": weights, "policy_spec": spec, **state})
    return root


def single_file(root, states, filters=None, number=5):
    """Write the layout of Ray 0.8. Return the file."""
    worker = dumps({"state": states, "filters": filters or {}})
    return write(root / f"checkpoint_{number}" / f"checkpoint-{number}", {"worker": worker})


def module_folder(
    root, weights, model_config=None, obs=OBS, actions=TWO, cls="ray.rllib.algorithms.ppo.Module"
):
    """Write a module of the new stack inside the checkpoint `root`. Return the module's folder."""
    folder = root / "learner_group/learner/rl_module/default_policy"
    arguments = {"observation_space": obs, "action_space": actions, "model_config": model_config or {}}
    write(
        folder / "class_and_ctor_args.pkl", {"class": ray_class(cls), "ctor_args_and_kwargs": ((), arguments)}
    )
    write(folder / "module_state.pkl", weights)
    write(folder.parent / "module_state.pkl", {})
    return folder


def pipeline(root, connectors, obs=OBS):
    """Write the connectors from the environment to the module. Return their folder."""
    folder = root / "env_runner/env_to_module_connector"
    entries = [(ray_class(name), (), {}) for name in connectors]
    write(folder / "class_and_ctor_args.pkl", {"ctor_args_and_kwargs": ((obs, TWO), {"connectors": entries})})
    write(folder / "state.pkl", {})
    return folder
