"""The checks that `ci/gpu` runs. Each prints one line, and the exit status is 1 if any failed."""

import argparse
import functools
import importlib.util
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
from gymnasium import spaces

import twinrl
from twinrl.core.execution.compiling import CompileWarning

FRAMEWORK_MODULES = {"torch": "torch", "tf": "tensorflow"}
EXPORT_FORMATS = {  # For each backend: its formats, and a module that each needs.
    "torch": {"torch": "torch", "onnx": "onnxscript"},
    "tf": {"savedmodel": "tensorflow", "litert": "ai_edge_litert"},
}

VECTOR = spaces.Box(-1, 1, (256,), np.float32)  # Wide enough for TF32 to show in a product.
IMAGE = spaces.Box(0, 255, (84, 84, 4), np.uint8)
CHOICE = spaces.Discrete(4)
NORMS = ["batch_norm", {"type": "dense", "units": 64}, "layer_norm", "gelu", "dropout"]
RAINBOW = {"type": "q", "dueling": True, "noisy": True, "num_atoms": 11}
MODELS = {
    "dense": ({}, VECTOR, spaces.Box(-2, 2, (3,), np.float32)),
    "convolutional": ({}, IMAGE, CHOICE),
    "norms": (
        {"preprocessors": ["normalize"], "encoder": {"type": "stack", "layers": NORMS}},
        VECTOR,
        CHOICE,
    ),
    "nested": ({}, spaces.Dict(tag=CHOICE, items=spaces.Sequence(VECTOR)), spaces.MultiDiscrete([2, 3])),
    "lstm": ({"memory": {"type": "lstm", "size": 64, "prev_actions": 1}}, VECTOR, CHOICE),
    "gru": ({"memory": {"type": "gru", "size": 64}}, VECTOR, CHOICE),
    "gtrxl": ({"memory": {"type": "gtrxl", "size": 32, "window": 4}}, VECTOR, CHOICE),
    "rainbow": ({"head": RAINBOW}, VECTOR, CHOICE),
}

PPO = {"type": "ppo", "num_envs": 4, "rollout_steps": 32, "batch_size": 64, "epochs": 2}
REPLAY = {"batch_size": 32, "learning_starts": 64, "train_every": 8}
RUNS = {
    "ppo": {"env": "CartPole-v1", "algorithm": PPO | {"curiosity": True}},
    "ppo with memory": {
        "env": "CartPole-v1",
        "algorithm": PPO,
        "model": {"memory": "lstm"},
        "act_on": "backend",
    },
    "dqn": {"env": "CartPole-v1", "algorithm": {"type": "dqn", "prioritized": True, **REPLAY}},
    "sac": {"env": "Pendulum-v1", "algorithm": {"type": "sac", **REPLAY}},
    "discrete sac": {"env": "CartPole-v1", "algorithm": {"type": "sac", **REPLAY}},
    "compiled sac": {"env": "Pendulum-v1", "algorithm": {"type": "sac", **REPLAY}, "compile": True},
    "td3": {"env": "Pendulum-v1", "algorithm": {"type": "td3", **REPLAY}},
}
STEPS = 256
RUN_TOLERANCE = 0.02
"""How far a short run's weights may be from the same run's elsewhere, as a share of how far it moved them."""


def is_installed(module):
    return importlib.util.find_spec(module) is not None


def require_on_device(model, device):
    """A check that fell back to the CPU would prove nothing."""
    weight = next(model.parameters()) if hasattr(model, "parameters") else model.weights[0].value
    on_cpu = "cpu" in str(weight.device).lower()
    assert on_cpu == (device == "cpu"), f"asked for {device}, but the weights are on {weight.device}"


def flat_weights(model):
    return np.concatenate([x.ravel() for _, x in sorted(twinrl.get_weights(model).items())])


def require_same_run(model, expected):
    """Both began from seed 0. GPU kernels add in no fixed order, so they agree only up to rounding."""
    start = twinrl.build(expected.spec, expected.observation_space, expected.action_space, "numpy")
    moved = np.linalg.norm(flat_weights(expected) - flat_weights(start))
    apart = np.linalg.norm(flat_weights(expected) - flat_weights(model))
    assert moved > 0, "training changed no weight"
    assert apart <= RUN_TOLERANCE * moved, f"the runs are {apart:.3g} apart, and moved by {moved:.3g}"


def check_parity(name, backend, device, folder):
    model = twinrl.build(*MODELS[name], backend, device=device)
    require_on_device(model, device)
    report = twinrl.check_parity(model, twinrl.convert(model, backend, device="cpu"))
    assert report.ok, str(report)


def check_acting(backend, device, folder):
    model = twinrl.build(*MODELS["lstm"], backend, device=device)
    twinrl.save(model, folder / "model")
    policies = [twinrl.Policy(each, seed=0) for each in (model, twinrl.load(folder / "model", "numpy"))]
    for obs in np.random.default_rng(0).uniform(-1, 1, (20, *VECTOR.shape)).astype(np.float32):
        on_device, in_numpy = (policy.act(obs) for policy in policies)
        assert on_device == in_numpy


def check_training(name, backend, device, folder):
    """A run that is stopped and resumed on the device ends where an unbroken one on the CPU does."""
    config = {**RUNS[name], "steps": STEPS, "evaluation": None}
    train = functools.partial(twinrl.train, backend=backend, progress=False)
    train(
        config | {"log_every": STEPS // 2}, out=folder / "run", device=device, callback=lambda report: False
    )
    model = train(resume=folder / "run", device=device)
    require_on_device(model, device)
    require_same_run(model, train(config, device="cpu"))


def check_offline_training(algorithm, backend, device, folder):
    log = folder / "log.jsonl"
    twinrl.offline.record(None, "CartPole-v1", log, episodes=30)
    config = {"algorithm": algorithm, "steps": 100, "log_every": 50}
    train = functools.partial(twinrl.offline.train, backend=backend, progress=False)
    train(log, config, out=folder / "run", device=device, callback=lambda report: False)
    model = train(resume=folder / "run", device=device)
    require_on_device(model, device)
    require_same_run(model, train(log, config, device="cpu"))


def check_export(format, backend, device, folder):
    """`export` itself loads the file again, and raises unless it matches the model."""
    twinrl.export(twinrl.build(*MODELS["lstm"], backend, device=device), folder / "policy", format)
    assert (folder / "policy").exists()


def checks_for(backend):
    """The checks by name, and what is left out for want of a module."""
    checks = {f"parity, {name}": functools.partial(check_parity, name) for name in MODELS}
    checks["acting"] = check_acting
    checks |= {f"train and resume, {name}": functools.partial(check_training, name) for name in RUNS}
    needs = [
        (f"train and resume, {name} from a log", functools.partial(check_offline_training, name), "pyarrow")
        for name in ("cql", "bc", "iql")
    ]
    for format, module in EXPORT_FORMATS[backend].items():
        needs.append((f"export, {format}", functools.partial(check_export, format), module))
    checks |= {name: check for name, check, module in needs if is_installed(module)}
    return checks, [f"{name} (needs {module})" for name, _, module in needs if not is_installed(module)]


def passes(label, check, backend, device):
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        try:
            check(backend, device, Path(folder))
        except Exception:
            print(f"FAILED  {label}\n{traceback.format_exc()}", flush=True)
            return False
    print(f"ok      {label} ({time.perf_counter() - began:.0f} s)", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(prog="ci/gpu", description=__doc__)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--backend", choices=FRAMEWORK_MODULES, help="Default: each that is installed.")
    arguments = parser.parse_args()
    installed = [name for name, module in FRAMEWORK_MODULES.items() if is_installed(module)]
    backends = [arguments.backend] if arguments.backend else installed
    if not backends:
        sys.exit("Neither torch nor TensorFlow is installed.")

    warnings.simplefilter("error", CompileWarning)  # A fallback would hide a path that does not compile.
    results = []
    for backend in backends:
        try:
            twinrl.build({}, VECTOR, CHOICE, backend, device=arguments.device)
        except twinrl.TwinRLError as error:
            print(f"FAILED  {backend}: {error}")
            results.append(False)
            continue
        checks, left_out = checks_for(backend)
        results += [
            passes(f"{backend}: {name}", check, backend, arguments.device) for name, check in checks.items()
        ]
        for name in left_out:
            print(f"not run {backend}: {name}")
    print(f"{sum(results)} of {len(results)} checks passed on {arguments.device}.")
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
