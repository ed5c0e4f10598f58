import pytest

import twinrl
from tests.parity.catalogue import ENTRIES
from twinrl.core.model.plan import Plan
from twinrl.core.model.registries import REGISTRIES

# `rllib` resolves to the other encoders before anything is built.
BUILTIN_TYPES = {name for registry in REGISTRIES for name in registry.builtin} - {"rllib"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ENTRIES)
def test_every_backend_agrees(name, dtype):
    report = twinrl.check_parity(twinrl.build(*ENTRIES[name], "numpy", dtype=dtype))
    assert report.ok, str(report)
    compared = {(c.pair, c.quantity, c.mode) for c in report.comparisons}
    for mode in ("evaluation", "training"):
        assert {("numpy vs torch", "outputs", mode), ("numpy vs tf", "outputs", mode)} <= compared
        assert ("torch vs tf", "gradients", mode) in compared
        for framework in ("torch", "tf"):
            assert (f"{framework} vs its functional form", "gradients", mode) in compared


def types_in(value):
    if isinstance(value, dict):
        return (
            {value["type"]} | types_in(list(value.values()))
            if "type" in value
            else types_in(list(value.values()))
        )
    return set().union(*map(types_in, value)) if isinstance(value, list) else set()


def test_every_type_has_an_entry():
    assert types_in([Plan(*entry).spec.to_dict() for entry in ENTRIES.values()]) >= BUILTIN_TYPES
