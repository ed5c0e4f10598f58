"""Training and evaluation in many parts, from scratch files, give what they give on whole arrays."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from tests.logs.small_parts import use_small_parts
from twinrl.offline import evaluate, read_log, train
from twinrl.offline.evaluation import bootstrap


def columns(rows, longest, continuous=False):
    """Episodes of uneven lengths, in a few distinct states."""
    rng = np.random.default_rng(0)
    return {
        "mdp_id": np.repeat(np.arange(rows), rng.integers(1, longest + 1, size=rows))[:rows],
        "x": rng.integers(3, size=rows),
        "action": rng.normal(size=rows) if continuous else rng.integers(2, size=rows),
        "reward": rng.normal(size=rows),
        "propensity": np.full(rows, 0.5),
    }


@pytest.mark.parametrize("longest", [1, 5])
@pytest.mark.parametrize("target", ["uniform", [0.2, 0.8], [0.0, 1.0]])
def test_the_same_estimates(monkeypatch, longest, target):
    whole = evaluate(columns(150, longest), target, resamples=21)
    use_small_parts(monkeypatch)
    monkeypatch.setattr(bootstrap, "_COUNTS_AT_ONCE", 1)
    in_parts = evaluate(columns(150, longest), target, resamples=21)
    assert (in_parts.verdict, in_parts.warnings, list(in_parts)) == (
        whole.verdict,
        whole.warnings,
        list(whole),
    )
    for name, found in in_parts.items():
        expected = whole[name]
        assert_allclose(
            [found.value, found.low, found.high], [expected.value, expected.low, expected.high], 1e-6
        )


@pytest.mark.parametrize(
    ("config", "continuous"),
    [({"model": {"memory": {"type": "gru", "size": 4}}}, False), ({"algorithm": "bc"}, True)],
)
def test_the_same_model(monkeypatch, config, continuous):
    def trained():
        settings = config | {"steps": 3, "batch_size": 8, "evaluate_every": None}
        model = train(columns(150, 5, continuous), settings, "torch")
        return twinrl.get_weights(model), twinrl.backends.runtime(model).metadata

    weights, metadata = trained()
    use_small_parts(monkeypatch)
    found, found_metadata = trained()
    assert found_metadata == metadata
    for name, expected in weights.items():
        assert_array_equal(found[name], expected)


@pytest.mark.slow
def test_reading_holds_no_array_of_numbers_for_every_row(monkeypatch):
    use_small_parts(monkeypatch, values=4096)

    def peak(rows):
        source = columns(rows, 5)
        tracemalloc.start()
        try:
            read_log(source, features=["x"])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(100)
    assert (peak(400_000) - peak(100_000)) / 300_000 < 16  # Bytes for each row: flags alone.
