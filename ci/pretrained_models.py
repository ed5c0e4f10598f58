"""Import pretrained backbones through `transformers`, and hold them to their sources. It is a row of `ci/matrix`.

    python ci/pretrained_models.py [MODEL ...]

It needs twinrl[torch,litert] and transformers. The models are downloaded as safetensors.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from gymnasium import spaces

import twinrl

MODELS = ("microsoft/resnet-50", "facebook/dinov2-small")
PIXELS = spaces.Box(-3, 3, (3, 224, 224))
"""Normalised, as both models take them."""
MOST_SECONDS = 120
MOST_GIGABYTES = 4
MOST_TIME_RATIO = 1.3
MOST_ERROR = 1e-4
"""As a share of the largest feature. The import and the export also apply twinrl's own, finer rule."""
TIMED_BATCHES = (1, 8)
TIMED_ROUNDS = 9


def report(what, found, limit):
    """Print a figure beside its limit, and return whether it is within that."""
    print(f"  {what}: {found:.3g}, of at most {limit:g}{'' if found <= limit else '  FAILS'}", flush=True)
    return found <= limit


def error(found, expected):
    return np.abs(np.asarray(found) - expected).max() / np.abs(expected).max()


def time_ratio(model, source, images):
    """Return the median of the model's time over its source's. They take turns, so a busy machine slows both."""

    def seconds(network):
        start = time.perf_counter()
        network(images)
        return time.perf_counter() - start

    ratios = [seconds(model) / seconds(source) for _ in range(TIMED_ROUNDS + 1)]
    return statistics.median(ratios[1:])


def on_torch(name, folder):
    """Import the model and time it. Leave it in `folder`, with some images and the source's features for them."""
    import torch
    from transformers import AutoModel

    source = AutoModel.from_pretrained(name, use_safetensors=True).eval()
    start = time.perf_counter()
    model, notes = twinrl.import_native(source, PIXELS, spaces.Discrete(2), head=None, backend="torch")
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"  notes: {' '.join(notes)}")
    results = [
        report("seconds to import", seconds, MOST_SECONDS),
        report("gigabytes at the peak", peak / 1e9, MOST_GIGABYTES),
    ]

    images = (
        np.random.default_rng(0).standard_normal((max(TIMED_BATCHES), *PIXELS.shape), np.float32).clip(-3, 3)
    )
    model.eval()
    with torch.no_grad():
        tensors = torch.from_numpy(images)
        expected = source(tensors).pooler_output.flatten(1).numpy()
        results.append(report("error on torch", error(model(tensors)["features"], expected), MOST_ERROR))
        for rows in TIMED_BATCHES:
            ratio = time_ratio(model, source, tensors[:rows])
            results.append(report(f"times its source's time, for a batch of {rows}", ratio, MOST_TIME_RATIO))
    twinrl.save(model, folder / "model")
    np.savez(folder / "expected.npz", images=images, features=expected)
    return all(results)


def on_tensorflow(name, folder):
    """Hold what `on_torch` has left to the source's features, as a Keras model and as a LiteRT file."""
    from ai_edge_litert.interpreter import Interpreter

    saved = np.load(folder / "expected.npz")
    images, expected = saved["images"], saved["features"]
    model = twinrl.load(folder / "model", "tf")
    in_keras = report("error on TensorFlow", error(model(images)["features"], expected), MOST_ERROR)
    file = twinrl.export(model, folder / "model.tflite", "litert").path
    found = Interpreter(model_path=str(file)).get_signature_runner()(obs=images)["features"]
    return report("error in LiteRT", error(found, expected), MOST_ERROR) and in_keras


STAGES = {"torch": on_torch, "tf": on_tensorflow}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--stage", choices=STAGES, help="run only this half, in this process")
    parser.add_argument("--folder", type=Path, help="where that half leaves or finds the model")
    arguments = parser.parse_args()
    if arguments.stage:
        return STAGES[arguments.stage](arguments.models[0], arguments.folder)

    codes = []
    for name in arguments.models:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            for stage in STAGES:  # Each has a process of its own, so that the peak of memory is the import's.
                codes.append(
                    subprocess.call([sys.executable, __file__, name, "--stage", stage, "--folder", folder])
                )
    return not any(codes)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
