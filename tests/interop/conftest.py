import pytest

import twinrl
from tests.interop.runtimes import STRICT_GCC, open_export
from twinrl.interop.export.formats import FORMATS


@pytest.fixture(params=list(FORMATS))
def exported(request, tmp_path, monkeypatch):
    """A function that exports a model in each format in turn, and returns the report and the loaded file."""
    monkeypatch.setenv("CC", " ".join(STRICT_GCC))  # Some warnings need the optimiser, which the check uses.

    def write(model, **options):
        done = twinrl.export(model, tmp_path / "policy", request.param, **options)
        return done, open_export(done)

    return write
