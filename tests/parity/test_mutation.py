"""A seeded sample of `benchmarks/parity_mutation.py`."""

import numpy as np
import pytest

from benchmarks.mutation import checks
from benchmarks.mutation.designs import random_design
from benchmarks.mutation.faults import KINDS, plant
from benchmarks.parity_mutation import CHECKS

FIRST_SEED = 500_000
OF_EACH_KIND = 2


def seeds_with(kind):
    for seed in range(FIRST_SEED, FIRST_SEED + 1000):
        design = random_design(np.random.default_rng([seed, 0]))
        if plant(design, np.random.default_rng([seed, 1])).kind == kind:
            yield seed


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_check_catches_the_fault_and_names_its_layer(kind, tmp_path):
    cases = (checks.faulty_case(seed, tmp_path) for seed in seeds_with(kind))
    counted = (case for case in cases if case["counts"])
    for _ in range(OF_EACH_KIND):
        case = next(counted)
        assert case["caught"] == list(CHECKS), case
        if kind not in ("mask dropped", "memory not reset"):
            assert case["named"] == ["two models", "own network"], case


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 16))
def test_no_check_fails_an_equal_pair(seed, tmp_path):
    assert checks.equal_case(seed, tmp_path)["failed"] == []
