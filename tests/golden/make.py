"""Write the golden files of a new format version: `python -m tests.golden.make VERSION`. Old ones never change."""

import contextlib
import functools
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces
from safetensors.numpy import save_file

import twinrl
from tests.interop.test_export import MODELS
from tests.models import build
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.parity.samples import sample_call

TINY = {"encoder": {"type": "mlp", "hidden": [4]}}
REPLAY = {"learning_starts": 16, "batch_size": 8, "replay_size": 64, "train_every": 8}
RUNS = {
    "ppo": {
        "env": "CartPole-v1",
        "model": {
            **TINY,
            "preprocessors": ["normalize"],
            "memory": {"type": "lstm", "size": 3, "prev_actions": 1},
        },
        "algorithm": {"type": "ppo", "num_envs": 2, "rollout_steps": 16, "batch_size": 16, "epochs": 1},
    },
    "dqn": {
        "env": "CartPole-v1",
        "model": {**TINY, "head": {"type": "q", "noisy": True, "dueling": True, "num_atoms": 3}},
        "algorithm": {"type": "dqn", **REPLAY, "prioritized": True, "curiosity": {**TINY, "hidden": [3]}},
    },
    "sac": {
        "env": "Pendulum-v1",
        "model": TINY,
        "algorithm": {"type": "sac", **REPLAY, "critic": {"hidden": [4]}},
    },
}
STEPS, RESUMED_STEPS = 32, 64
SMALL_CNN = {"type": "cnn", "filters": [[2, 3, 2]]}


def outputs_of(model, inputs):
    outputs = model.twinrl_runtime.predict(inputs)
    state = outputs.pop("state", {})
    if model.spec.head is not None:
        dist, to_numpy = twinrl.distribution(model, outputs), model.twinrl_runtime.ops.to_numpy
        actions = model.plan.actions
        modes = zip(actions.fields, actions.flatten(dist.mode()), strict=True)
        outputs |= {field.name: to_numpy(x) for field, x in modes}
        outputs["log_prob"] = to_numpy(dist.log_prob(dist.mode()))
    return {f"out:{key}": np.ascontiguousarray(x) for key, x in (outputs | state).items()}


def write_model(name, spec, observations, actions):
    if "encoder" not in spec:
        images = [
            key for key, part in observations.items() if isinstance(part, spaces.Box) and len(part.shape) == 3
        ]
        spec = {**spec, "encoder": {"type": "multi_input", "inputs": dict.fromkeys(images, SMALL_CNN)}}
    model = build(spec, observations, actions, dtype="float32")
    arguments = sample_call(model.plan, np.random.default_rng(0), training=False)
    del arguments["training"]
    inputs = model.plan.gather(NUMPY_OPS, **arguments)
    twinrl.save(model, name)
    arrays = {f"in:{key}": np.ascontiguousarray(x) for key, x in inputs.items()}
    save_file(arrays | outputs_of(model, inputs), f"{name}.outputs.safetensors")


def resume(name, backend):
    """The weights after more training, in a copy of the golden folder that is the working folder."""
    train = functools.partial(twinrl.offline.train, "log.csv") if name == "offline" else twinrl.train
    return twinrl.get_weights(train(resume=name, steps=RESUMED_STEPS, backend=backend))


def serve(run):
    """What a model from a log answers to raw records, and how sure it is."""
    records = [{"city": "Oslo", "age": 0.3}, {"city": "Rome", "age": "0.9"}, {"city": "Lima"}]
    decision = twinrl.Policy(twinrl.load(run, "numpy"), temperature=0.1).step(records, deterministic=True)
    return {"actions": decision.action.tolist(), "log_probs": decision.log_prob.tolist()}


def write_runs():
    shared = {"steps": STEPS, "dtype": "float64"}
    for name, config in RUNS.items():
        twinrl.train({**config, **shared, "evaluation": False}, "torch", name, progress=False)
    rng = np.random.default_rng(0)
    rows = [
        f"{rng.choice(['Oslo', 'Rome'])},{rng.random():.2f},{rng.choice(['coat', 'hat'])},{rng.integers(2)},0.5\n"
        for _ in range(40)
    ]
    Path("log.csv").write_text("city,age,action,reward,propensity\n" + "".join(rows))
    twinrl.offline.train("log.csv", {**shared, "model": TINY, "batch_size": 8}, "torch", "offline")
    config = Path("offline/config.json")  # It holds the log's absolute path.
    config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
    Path("offline.served.json").write_text(json.dumps(serve("offline")) + "\n")
    for name in (*RUNS, "offline"):
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copytree(".", scratch, dirs_exist_ok=True)
            with contextlib.chdir(scratch):
                weights = resume(name, "torch")
        save_file(weights, f"{name}.resumed.safetensors")
    for litter in (*Path().rglob("events.out.*"), *Path().rglob(".lock")):
        litter.unlink()


if __name__ == "__main__":
    (folder := Path(__file__).parent / sys.argv[1]).mkdir()
    with contextlib.chdir(folder):
        for entry in sorted(set(MODELS) - {"policy"}):
            write_model(entry, *MODELS[entry])
        write_runs()
