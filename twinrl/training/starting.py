"""What every run, online or offline, starts with: its backend, its workers and its folder."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from twinrl import backends
from twinrl.core.errors import InputError
from twinrl.core.execution.workers import Workers
from twinrl.training.runs import Checkpoint, RunFolder

_SAME_FOR_ALL_WORKERS = ("seed", "steps", "algorithm", "model", "dtype", "log_every", "checkpoint_every")


def training_backend(name: str | None, resume: str | os.PathLike[str] | None = None) -> str:
    """The backend to train on. A resumed run keeps its last one, if that is installed and none is named."""
    if name is None and resume is not None:
        name = next(
            (last for last in RunFolder.read_backends(resume)[-1:] if last in backends.installed()), None
        )
    if (backend := backends.resolve(name)) == backends.REFERENCE_BACKEND:
        raise InputError(_why_numpy_cannot_train(named=name is not None))
    return backend


def _why_numpy_cannot_train(named: bool) -> str:
    """The refusal, with the remedy that fits what is installed. `named` is whether the caller chose numpy."""
    cause = "the numpy backend has no gradients, so it cannot train."
    frameworks = [name for name in backends.installed() if name != backends.REFERENCE_BACKEND]
    if not frameworks:
        return (
            f"{cause} Training needs torch or tf, and neither is installed. "
            "In a clone of twinrl, run: pip install '.[torch]'"
        )
    chosen_by = "" if named else "TWINRL_BACKEND is numpy, but "
    return f"{chosen_by}{cause} Choose the backend {' or '.join(frameworks)}."


def join_workers(backend: str, timeout: float, device: str) -> Workers:
    """The workers that the backend's launcher has started, or this process alone.

    Call it before any model is built. `timeout` is how many seconds an exchange may take, and `device` is
    where the run trains.
    """
    workers: Workers = backends.load(backend, "workers").join(timeout, device)
    return workers


@contextlib.contextmanager
def run_folder(
    path: str | os.PathLike[str] | None,
    config: Mapping[str, Any],
    backend: str,
    workers: Workers,
    resume: bool,
) -> Iterator[tuple[RunFolder | None, Checkpoint | None]]:
    """The run's folder, for the first worker alone, and the checkpoint to start from, for all."""
    workers.require_same({name: config.get(name) for name in _SAME_FOR_ALL_WORKERS})
    if path is None:
        yield None, None
    elif workers.rank > 0:
        yield None, RunFolder.read_checkpoint(path) if resume else None
    else:
        with RunFolder.open(path, backend) if resume else RunFolder.create(path, config, backend) as folder:
            checkpoint = folder.resume()
            if resume and (earlier := folder.read_config(path)) != config:
                # A finished run is past its `steps` by the rest of a rollout.
                if (
                    checkpoint
                    and config["steps"] < checkpoint.step
                    and config["steps"] != earlier.get("steps")
                ):
                    raise InputError(
                        f"{folder.path}: is already at step {checkpoint.step:,}. "
                        f"steps is the new total, so {config['steps']:,} is too few."
                    )
                folder.write_config(config)
            yield folder, checkpoint
