"""`twinrl.offline.evaluate`."""

import dataclasses
import math
import os
from typing import Annotated, Any

import numpy as np
from pydantic import Field

import twinrl
from twinrl import backends
from twinrl.core.errors import InputError
from twinrl.core.specs.arguments import Flag, checked
from twinrl.core.specs.options import Count, Fraction, Number, Options, Size
from twinrl.logs.log import Log
from twinrl.logs.options import LogOptions
from twinrl.logs.reading import as_log, with_options
from twinrl.offline.evaluation import targets
from twinrl.offline.evaluation.estimation import estimate
from twinrl.offline.evaluation.results import Estimates
from twinrl.offline.provenance import Provenance, fingerprint, provenance_of, split
from twinrl.records.log_schema import READING_VERSION, schema_of

UNIFORM = "uniform"


class _Settings(Options):
    gamma: Fraction = 0.99
    temperature: Annotated[Number, Field(ge=0, lt=math.inf)] | None = None
    confidence: Annotated[Number, Field(gt=0, lt=1)]
    resamples: Annotated[Size, Field(ge=20, le=1_000_000)]
    seed: Count


@checked
def evaluate(
    log: Any,
    target: Any,
    *,
    gamma: float | None = None,
    temperature: float | None = None,
    held_out: Flag = False,
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
    **options: Any,
) -> Estimates:
    """Estimate the discounted return per episode that `target` would have earned where `log` was made.

    `target` is a model, a model's path, a `Policy`, `"uniform"`, or action probabilities `[rows, actions]`.
    `gamma`, `temperature` and the log's `options` default to those of the model's training; else `gamma` is
    0.99. With `held_out`, only the episodes that its training left out are used.
    """
    model = _model(target)
    past = None if model is None else provenance_of(backends.runtime(model).metadata)
    defaults: dict[str, Any] = {"gamma": past.gamma, "temperature": past.temperature} if past else {}
    if isinstance(target, twinrl.Policy):
        defaults["temperature"] = target.temperature
    given = {name: x for name, x in (("gamma", gamma), ("temperature", temperature)) if x is not None}
    settings = _Settings(**defaults | given, confidence=confidence, resamples=resamples, seed=seed)
    base = past.log if past and not isinstance(log, Log) else LogOptions()
    schema = None if model is None else schema_of(backends.runtime(model).metadata)
    version = READING_VERSION if schema is None else schema.version
    if held_out and version == 1:
        # Only the reading that the run had gives the same episodes, and so the same split.
        whole = as_log(log, with_options(base, options), version)
    else:
        whole = as_log(log, with_options(base, options), model=schema)
    read, warnings = _scored(whole, past, version, held_out)
    if model is not None:
        runner = targets.ModelTarget(read, model, settings.temperature)
        policy = runner(model)
        warnings += runner.warnings
    elif temperature is not None:
        raise InputError("temperature applies to a model's Q-values, not to given probabilities.")
    else:
        policy = targets.uniform(read) if isinstance(target, str) else targets.from_array(read, target)
    found = estimate(read, policy, settings.gamma, settings.confidence, settings.resamples, settings.seed)
    return dataclasses.replace(found, warnings=(*found.warnings, *warnings))


def _model(target: Any) -> Any:
    if isinstance(target, str | os.PathLike):
        return None if target == UNIFORM else twinrl.load(target, backend=backends.REFERENCE_BACKEND)
    if isinstance(target, twinrl.Policy):
        return target.model
    return None if isinstance(target, np.ndarray | list | tuple) or hasattr(target, "__array__") else target


def _scored(log: Log, past: Provenance | None, version: int, held_out: bool) -> tuple[Log, list[str]]:
    """The part of the log to use, and a warning if the model has learned from it."""
    if past is None or past.fingerprint != fingerprint(log, version):
        if held_out:
            raise InputError(
                f"{log.name}: no episodes were held out of it, since the target was not trained on it."
            )
        return log, []
    if not held_out:
        return log, [
            "The model learned from these episodes, which flatters it. Use a later log, or --held-out."
        ]
    held = split(len(log.lengths), past.holdout, past.seed)[1]
    if not len(held):
        raise InputError(f"{log.name}: the model's training held out no episodes.")
    return log.select(held), []
