"""The schema and the spec of a model that is to learn from a log."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from twinrl.core.encoders.stacks import Mlp, Stack
from twinrl.core.errors import SpecError
from twinrl.core.graph.encoder import Encoder
from twinrl.core.graph.initializers import FAN_IN
from twinrl.core.heads.routed import map_written_heads
from twinrl.core.model.spec import ModelSpec
from twinrl.core.ops import Array
from twinrl.core.preprocessors.scale_features import Column, ScaleFeatures, ScaleFeaturesLayer
from twinrl.core.specs.options import canonical_word
from twinrl.core.specs.registry import loose
from twinrl.logs.log import Log
from twinrl.offline.scaling import MAX_CATEGORIES, infer_columns
from twinrl.records.log_schema import Feature, LogSchema

_CONTINUOUS_CANDIDATES = 32
_SAMPLE = 100_000


def model_schema(log: Log, max_candidates: int | None) -> LogSchema:
    """The log's schema, less its rarest categories, and with the candidates that the model falls back on."""
    schema = log.schema.replace(
        features=list(map(_commonest, log.schema.features)),
        action_features=list(map(_commonest, log.schema.action_features)),
    )
    if not schema.parametric:
        return schema
    vectors = _action_features(log)
    # In descending order one-hot vectors come in the order of their places.
    distinct = np.unique(vectors, axis=0)[::-1]
    if log.choices.counts is None:
        # Training puts the logged action beside these, so one place stays free.
        limit = max(max_candidates or _CONTINUOUS_CANDIDATES, 2)
        saved = distinct if len(distinct) < limit else _spread(distinct, limit - 1)
        limit = max(max_candidates or 0, len(saved) + 1)
    else:
        limit = max(max_candidates or 0, int(log.choices.counts.max()))
        saved = distinct[: len(distinct) * (len(distinct) <= limit)]
    for index, feature in enumerate(schema.action_features):
        if feature.categories is not None and (saved[:, index] >= len(feature.categories)).any():
            saved = saved[saved[:, index] < len(feature.categories)]
    # Through text, so that a logged 0.1 is answered as 0.1 and not as its nearest float32.
    return schema.replace(candidates=saved.astype(str).astype(float).tolist(), max_candidates=limit)


def _commonest(feature: Feature) -> Feature:
    return (
        feature
        if feature.categories is None
        else feature.replace(categories=feature.categories[:MAX_CATEGORIES])
    )


def _action_features(log: Log) -> Array:
    """Those of the candidates, or else of the logged actions."""
    choices, states = log.choices, log.decisions.state
    if choices.counts is None:
        assert choices.vectors is not None
        return np.asarray(choices.vectors[states[:: len(states) // _SAMPLE + 1]])
    width = int(choices.counts.max())
    candidates, counts = choices.padded(states[:: len(states) * width // (10 * _SAMPLE) + 1], width)
    return np.asarray(candidates[np.arange(width) < counts[:, None]])


def _spread(actions: Array, count: int) -> Array:
    """Logged actions that cover the rest: evenly spaced quantiles on a line, or else a fixed sample."""
    if actions.shape[1] == 1:
        return np.asarray(actions[((np.arange(count) + 0.5) / count * len(actions)).astype(int)])
    return np.asarray(actions[np.sort(np.random.default_rng(0).choice(len(actions), count, replace=False))])


def model_spec(given: Mapping[str, Any], log: Log, schema: LogSchema) -> ModelSpec:
    """`given`, with a head that suits the log's actions, and scaling in front of its own preprocessors."""
    head = given.get("head", {})
    columns = infer_columns(schema.action_features, _action_features(log)) if schema.parametric else None
    try:
        spec = ModelSpec.read(
            {**given, "head": map_written_heads(head, lambda each: _completed(each, columns))}
        )
    except SpecError as error:
        raise SpecError(f"model: {error}") from None
    if spec.memory is not None:
        raise SpecError(
            "model.memory: learning from a log samples single decisions. Put history in the features."
        )
    own = [step for step in spec.preprocessors if not isinstance(step, ScaleFeatures)]
    if len(own) < len(spec.preprocessors):  # The spec of an earlier model, or scaling set by hand.
        return spec
    encoder = spec.encoder
    if encoder is None and not schema.images:
        encoder = Mlp(hidden=(64, 64), activation="relu", init=FAN_IN)
    return spec.replace(preprocessors=(*_scaling(log, schema), *own), encoder=encoder)


def _scaling(log: Log, schema: LogSchema) -> list[ScaleFeatures]:
    states, columns = log.decisions.state, {}
    if schema.features:
        columns["features"] = infer_columns(
            schema.features, log.features[states[:: len(states) // _SAMPLE + 1]]
        )
    for image in schema.images:
        if image.dtype != "uint8":  # Bytes are scaled by their bounds, as in any model.
            pixels = log.images[image.name][states[:: len(states) // 200 + 1]].astype(np.float64)
            columns[image.part] = [Column(center=pixels.mean(), scale=pixels.std() or 1.0)]
    nested = len(schema.parts()) > 1
    return [
        ScaleFeatures(columns=tuple(each), key=(part,) if nested else ()) for part, each in columns.items()
    ]


def _completed(head: Any, columns: list[Column] | None) -> Any:
    """A head's spec. A parametric one learns where its candidates are, and scales them."""
    head = (
        {canonical_word(key): x for key, x in head.items()} if isinstance(head, Mapping) else {"type": head}
    )
    wanted = "q" if columns is None else "parametric_q"
    if loose(str(head.setdefault("type", wanted))) != loose(wanted):
        how = "are discrete" if columns is None else "are given by features"
        raise SpecError(
            f"head: this log's actions {how}, so it needs type: {wanted}, not {head.get('type')}."
        )
    if columns is None:
        return head
    return head | {
        "candidates_key": "candidates",
        "candidate_encoder": _scaled(head.get("candidate_encoder"), columns),
    }


def _scaled(given: Any, columns: list[Column]) -> Stack:
    try:
        encoder = Stack(layers=()) if given is None else Encoder.choose(given)
    except ValueError as error:
        raise SpecError(f"head.candidate_encoder: {error}") from None
    if isinstance(encoder, Mlp):
        encoder = Stack(layers=tuple(layer for layer, _ in encoder.dense_layers(encoder.hidden)))
    if not isinstance(encoder, Stack):
        raise SpecError(
            "head.candidate_encoder: a log's candidates are vectors, which need an mlp or a stack."
        )
    if any(isinstance(layer, ScaleFeaturesLayer) for layer in encoder.layers):
        return encoder
    return encoder.replace(layers=(ScaleFeaturesLayer(columns=tuple(columns)), *encoder.layers))
