"""The bounds and extras in setup.cfg, and that `ci/matrix` tries every one."""

import importlib.metadata
import re
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from ci import lowest, newcomer

ROOT = Path(__file__).parents[1]
GROUPS = {
    group: {requirement.name: requirement for requirement in map(Requirement, lines)}
    for group, lines in lowest.requirements().items()
}
EXTRAS = set(GROUPS) - {lowest.BASE}


def matrix_rows():
    """Each row's extra, its choice of versions, and the package that it pins."""
    table = re.search(r'^rows="(.*?)"', (ROOT / "ci/matrix").read_text(), re.DOTALL | re.MULTILINE)[1]
    rows = [line.split("|") for line in table.split()]
    return [(extra or lowest.BASE, versions, pin.partition("==")[0]) for _, _, extra, versions, pin in rows]


def test_every_lower_bound_is_installed_by_a_row_of_the_matrix():
    tried = set()
    for extra, versions, pinned in matrix_rows():
        if versions == "lowest":
            tried |= {*GROUPS[lowest.BASE], *GROUPS[extra]} - {pinned}
    assert tried == set(lowest.lower_bounds())


def test_every_extra_is_installed_alone_and_used():
    installed_alone = {extra for extra, _, _ in matrix_rows()}
    assert EXTRAS - installed_alone == {"export"}
    assert GROUPS["export"] == GROUPS["onnx"] | GROUPS["litert"] | GROUPS["c"]
    assert set(newcomer.USES) == EXTRAS


@pytest.mark.parametrize(
    ("lines", "message"),
    [("numpy", "expected NAME>=VERSION"), ("numpy>=2.0\n    numpy>=2.1", "two different lower bounds")],
)
def test_a_requirement_needs_one_lower_bound(tmp_path, lines, message):
    setup_cfg = tmp_path / "setup.cfg"
    setup_cfg.write_text(
        f"[options]\ninstall_requires =\n    {lines}\n[options.extras_require]\ndev = pytest\n"
    )
    with pytest.raises(ValueError, match=message):
        lowest.lower_bounds(setup_cfg)


def test_the_tested_versions_are_within_the_bounds():
    for name, requirement in (GROUPS[lowest.BASE] | GROUPS["all"]).items():
        assert importlib.metadata.version(name) in requirement.specifier


@pytest.mark.parametrize(
    ("group", "package", "version", "allowed"),
    [
        ("torch", "torch", "2.9.0", True),
        ("torch", "torch", "2.11.0+cu128", True),
        ("tf", "tensorflow", "2.20.0", True),
        ("tf", "keras", "3.12.0", True),
        ("base", "typer", "0.15.0", False),  # Its --help raises with click 8.2 and later.
        ("c", "onnx", "1.19.0", False),  # emx-onnx-cgen cannot be imported with it.
        ("onnx", "onnxscript", "0.5.0", False),  # It cannot export with onnx-ir's later releases.
    ],
)
def test_the_bounds_admit_what_works_and_no_more(group, package, version, allowed):
    assert (version in GROUPS[group][package].specifier) == allowed


@pytest.mark.parametrize(
    ("extra", "package"), [("minari", "pillow"), ("minari", "pyarrow"), ("video", "gymnasium")]
)
def test_an_extra_brings_what_its_own_packages_leave_out(extra, package):
    assert package in GROUPS[extra]
