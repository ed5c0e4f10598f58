"""Use an installed twinrl from the command line, doing whatever its extras allow. `ci/matrix` runs this."""

import importlib.metadata
import importlib.resources
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def has(module):
    return importlib.util.find_spec(module) is not None


def twinrl(*arguments, status=0):
    command = [Path(sys.executable).with_name("twinrl"), *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, f"twinrl {arguments} gave {done.returncode}:\n{done.stderr}"
    assert done.stderr.count("\n") == (status == 2), f"twinrl {arguments} was not quiet:\n{done.stderr}"
    return done.stderr if status else json.loads(done.stdout)


for name in ("py.typed", "spec.schema.json"):
    assert (importlib.resources.files("twinrl") / name).is_file(), name
assert twinrl("summary", ROOT / "examples/specs/mlp.yaml", "--env", "CartPole-v1")["parameters"] == 9155
assert twinrl("evaluate", ROOT / "tests/golden/1/ppo", "--backend", "numpy")["mean_return"] > 0

frameworks = [name for name, module in (("torch", "torch"), ("tf", "tensorflow")) if has(module)]
for backend in ("torch", "tf"):
    train = ("train", "ppo", "--env", "CartPole-v1", "--steps", 1024, "--backend", backend, "--out", backend)
    if backend not in frameworks:
        assert "pip install" in twinrl(*train, status=2)
        continue
    twinrl(*train)
    assert twinrl("train", "--resume", backend, "--steps", 2048, "--backend", frameworks[0])["steps"] == 2048
    assert twinrl(
        "export",
        backend,
        "--format",
        {"torch": "torch", "tf": "savedmodel"}[backend],
        "--out",
        f"{backend}-out",
    )["ok"]

if frameworks:
    chores = ("--env", "Chores-v0", "--import", ROOT / "examples/chores.py")
    assert twinrl("parity", ROOT / "examples/specs/everything.yaml", *chores)["ok"]
    for format, module in (("onnx", "onnxruntime"), ("litert", "ai_edge_litert")):
        answer = twinrl(
            "export", frameworks[0], "--format", format, "--out", format, status=0 if has(module) else 2
        )
        assert answer["ok"] if has(module) else "pip install" in answer

if has("pyarrow"):
    twinrl(
        "offline",
        "record",
        "--model",
        "torch",
        "--env",
        "CartPole-v1",
        "--episodes",
        20,
        "--out",
        "log.jsonl",
    )
    assert twinrl("offline", "inspect", "log.jsonl")["episodes"] == 20
    twinrl("plot", *frameworks, "--out", "curves.png")

versions = [
    f"{name} {importlib.metadata.version(name)}" for name in ("gymnasium", "torch", "tensorflow") if has(name)
]
print("ok:", ", ".join(versions))
