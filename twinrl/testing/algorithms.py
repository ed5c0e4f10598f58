"""Check that an algorithm gives one run, on each framework and however often it is stopped."""

import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import twinrl
from twinrl.core.errors import InputError
from twinrl.core.ops import Array
from twinrl.core.specs.arguments import checked
from twinrl.core.specs.options import Size
from twinrl.training.algorithm import (
    Algorithm,
    LogAlgorithm,
    ReplayAlgorithm,
    RolloutAlgorithm,
    choose_algorithm,
)
from twinrl.training.runs import RunFolder

_TOLERANCE = 1e-6
"""Between frameworks, in float64. Adam makes rounding in near-zero gradients much larger than it is."""
_LOGGED_EPISODES = 5


@checked
def assert_algorithm(
    algorithm: Any,
    env: Any,
    *,
    model: Any = None,
    rounds: Size = 4,
    backends: Sequence[str] = ("torch", "tf"),
) -> None:
    """Train briefly in float64, and raise an `AssertionError` unless the backends agree and the run resumes.

    Every network's weights, optimiser and target are compared. A run that is stopped halfway must end bit for bit
    where an unbroken one does; and close to there, if it goes on in another framework.

    Args:
        algorithm: As a config gives one: a name, a class, an instance, or `{"type": ..., option: value}`.
        env: A Gymnasium id, or a function that makes an environment. For an algorithm that only learns from logs,
            some random episodes are recorded in it.
        model: The model's spec. Left out, it is the algorithm's default.
        rounds: How long each half of the run is: that many rounds of updates, or a quarter as many rollouts.
        backends: The frameworks to train on.
    """
    if isinstance(backends, str) or not isinstance(backends, Sequence) or not backends:
        raise InputError(
            f"backends: expected a list of frameworks, such as ['torch', 'tf'], got {backends!r:.80}."
        )
    try:
        chosen = choose_algorithm(algorithm)
    except ValueError as error:
        raise InputError(f"algorithm: {error}") from None
    first = backends[0]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        start, resume = _trainers(chosen, env, model, rounds, folder)

        start(first, folder / "unbroken", halfway=False)
        expected = _vectors(folder / "unbroken")
        for backend in backends:
            start(backend, folder / backend, halfway=True)
            halfway = _vectors(folder / backend)
            resume(first, folder / backend)
            what = (
                f"a run that is resumed on {first}" if backend == first else f"a run that begins on {backend}"
            )
            _compare(
                _vectors(folder / backend), expected, 0.0 if backend == first else _TOLERANCE, what, first
            )
            if np.array_equal(halfway["model"], expected["model"]):
                raise AssertionError(
                    "the model did not change in the second half of the run. Give more `rounds`."
                )


def _trainers(
    algorithm: Algorithm, env: Any, model: Any, rounds: int, folder: Path
) -> tuple[Callable[..., None], Callable[[str, Path], None]]:
    """Return `start(backend, run, halfway)` and `resume(backend, run)`."""
    config: dict[str, Any] = {"dtype": "float64"} | ({} if model is None else {"model": model})
    train: Callable[..., Any]
    if isinstance(algorithm, LogAlgorithm):
        log = twinrl.offline.record(None, env, folder / "log.jsonl", episodes=_LOGGED_EPISODES)
        half = rounds
        config |= {"algorithm": algorithm, "holdout": 0}
        train = functools.partial(twinrl.offline.train, log, progress=False)
    else:
        if isinstance(algorithm, ReplayAlgorithm):
            algorithm = algorithm.replace(
                learning_starts=min(algorithm.learning_starts, 2 * algorithm.num_envs)
            )
            half = rounds * max(algorithm.train_every, algorithm.num_envs) + algorithm.learning_starts
        else:
            assert isinstance(algorithm, RolloutAlgorithm)
            half = max(rounds // 4, 1) * algorithm.rollout_steps * algorithm.num_envs
        config |= {"algorithm": algorithm, "env": env, "evaluation": False}
        train = functools.partial(twinrl.train, progress=False)
    config |= {"steps": 2 * half, "log_every": half}

    def start(backend: str, run: Path, halfway: bool) -> None:
        train(config, backend, run, callback=lambda report: not halfway)

    def resume(backend: str, run: Path) -> None:
        # A run in an environment needs its config again, if that holds a function.
        train(config if "env" in config else None, backend, resume=run)

    return start, resume


def _vectors(run: Path) -> Mapping[str, Array]:
    checkpoint = RunFolder.read_checkpoint(run)
    assert checkpoint is not None
    return {name: np.array(vector) for name, vector in checkpoint.state["trainer"]["vectors"].items()}


def _compare(
    found: Mapping[str, Array], expected: Mapping[str, Array], tolerance: float, what: str, first: str
) -> None:
    for name, vector in expected.items():
        error = float(np.abs(found[name] - vector).max() / max(1.0, np.abs(vector).max()))
        if not error <= tolerance:
            raise AssertionError(
                f"{what} differs from an unbroken one on {first}: {name} is off by {error:.2g}. "
                "An update must keep no state of its own, and take all its randomness from the learner."
            )
