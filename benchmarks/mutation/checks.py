"""Send one case through each of the four checks. This runs unchanged on the code of release 1.1."""

import shutil
from unittest import mock

import numpy as np

import twinrl
from benchmarks.mutation.by_hand import ByHand, module_name, write_onnx
from benchmarks.mutation.designs import random_design
from benchmarks.mutation.faults import TEN_TOLERANCES, build_faulty, movement, plant
from benchmarks.parity_mutation import CHECKS
from twinrl.interop.export.verification import ExportCheckError
from twinrl.interop.files.checking import check_file

_BACKENDS = ("tf", "numpy")


def faulty_case(seed, folder):
    """Plant a fault in the design of `seed`. If it counts, say which checks catch it and which name its layer."""
    design = random_design(np.random.default_rng([seed, 0]))
    fault = plant(design, np.random.default_rng([seed, 1]))
    result = {"seed": seed, "kind": fault.kind}
    result["counts"] = movement(design, fault.design, np.random.default_rng([seed, 2])) > TEN_TOLERANCES
    if not result["counts"]:
        return result
    reports = _run_checks(design, fault.design, seed, folder)
    result["caught"] = [check for check in CHECKS if not reports[check]]
    if fault.layer:
        names = {"two models": fault.layer, "own network": module_name(fault.layer)}
        result["named"] = [check for check, name in names.items() if _names(reports[check], name)]
    return result


def equal_case(seed, folder):
    """Say which checks fail the design of `seed` against itself."""
    design = random_design(np.random.default_rng([seed, 0]))
    reports = _run_checks(design, design, seed, folder)
    return {"seed": seed, "failed": [check for check in CHECKS if not reports[check]]}


def exported_case(seed, folder):
    """Say whether twinrl's own exporter writes the design of `seed`. The formats take turns."""
    format = ("onnx", "litert", "c", "savedmodel", "torch")[seed % 5]
    model = random_design(np.random.default_rng([seed, 0])).build("numpy")
    return {"seed": seed, "format": format, "written": _is_written(model, folder / f"as_{format}", format)}


def _run_checks(design, other, seed, folder):
    """Return each check's report on `other`, against a twinrl model of `design`. An export gives only its verdict."""
    model = design.build(_BACKENDS[seed % len(_BACKENDS)])
    file = folder / "by_hand.onnx"
    write_onnx(other, file)
    # The exporter is made to write the hand-written file, which its check then has to judge.
    with mock.patch("twinrl.torch_backend.export.write_onnx", lambda _, path: shutil.copy(file, path)):
        is_written = _is_written(design.build("torch"), folder / "export.onnx", "onnx")
    return {
        "two models": twinrl.check_parity(model, build_faulty(other), seed=seed),
        "own network": twinrl.check_parity(ByHand(other), model, seed=seed),
        "--against": check_file(model, str(file), seed=seed),
        "export": is_written,
    }


def _is_written(model, path, format):
    try:
        twinrl.export(model, path, format)
    except ExportCheckError:
        return False
    return True


def _names(report, layer):
    """Return whether `report` blames `layer`. Beside a user's network it starts with that network's name for it."""
    blamed = (report.first_difference or "").split(" in ")[0]
    return blamed == layer or blamed.startswith(f"{layer}.")
