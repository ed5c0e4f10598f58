"""Models that users stored in their framework's own format with a released twinrl still open, and still work."""

import pickle
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import twinrl
import twinrl.tf_backend
from tests.golden.make import outputs_of
from twinrl.parity.comparing import error

HERE = Path(__file__).parent


def from_state_dict(file, saved):
    model = twinrl.build(saved.spec, saved.observation_space, saved.action_space, "torch")
    model.load_state_dict(torch.load(file))
    return model


OPENERS = {
    "keras": lambda file, saved: keras.models.load_model(file),
    "state_dict.pt": from_state_dict,
    "model.pt": lambda file, saved: torch.load(file, weights_only=False),
    "numpy.pickle": lambda file, saved: pickle.loads(file.read_bytes()),
    "jax.pickle": lambda file, saved: pickle.loads(file.read_bytes()),
    "policy.pickle": lambda file, saved: pickle.loads(file.read_bytes()).model,
}


@pytest.mark.parametrize(
    "file", sorted(HERE.glob("*/native/*")), ids=lambda file: f"{file.parts[-3]}-{file.name}"
)
def test_it_gives_its_outputs_and_saves_as_the_same_model(file, tmp_path):
    name, _, kind = file.name.partition(".")
    golden = file.parents[1]
    saved = twinrl.load(golden / name, "numpy")
    model = OPENERS[kind](file, saved)

    arrays = load_file(golden / f"{name}.outputs.safetensors")
    inputs = {key.removeprefix("in:"): x for key, x in arrays.items() if key.startswith("in:")}
    assert max(error(arrays[key], x, np.max) for key, x in outputs_of(model, inputs).items()) < 1e-5

    twinrl.save(model, tmp_path / "again")
    again = twinrl.load(tmp_path / "again", "numpy")
    assert again.spec.to_dict() == saved.spec.to_dict()
    np.testing.assert_equal(twinrl.get_weights(again), twinrl.get_weights(saved))


def test_a_pickled_policy_goes_on_acting():
    policy = pickle.loads((HERE / "1/native/joint.policy.pickle").read_bytes())
    obs = (np.linspace(-1, 1, 4, dtype=np.float32), np.ones(9, np.int8))
    expected = twinrl.Policy(twinrl.load(HERE / "1/joint", "numpy")).act(obs)
    np.testing.assert_equal(policy.act(obs), expected)


POLICIES = {
    f"{file.parent.name}-{name}": entry
    for file in sorted(HERE.glob("*/policies.pickle"))
    for name, entry in pickle.loads(file.read_bytes()).items()
}


@pytest.mark.parametrize("name", POLICIES)
def test_a_pickled_policy_takes_the_decision_that_it_would_have(name):
    pickled, obs, action, log_prob = POLICIES[name]
    decision = pickle.loads(pickled).step(obs)
    np.testing.assert_allclose(decision.log_prob, log_prob, atol=1e-5)
    np.testing.assert_equal(rounded(decision.action), rounded(action))


def rounded(actions):
    if isinstance(actions, dict):
        return {key: rounded(part) for key, part in actions.items()}
    if isinstance(actions, tuple):
        return tuple(map(rounded, actions))
    actions = np.asarray(actions)
    return actions.round(3) if actions.dtype.kind == "f" else actions


@pytest.mark.slow
def test_a_process_that_has_not_imported_twinrl_opens_them():
    code = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb')).model.spec).__name__)"
    command = [sys.executable, "-c", code, HERE / "1/native/joint.policy.pickle"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "ModelSpec\n"
