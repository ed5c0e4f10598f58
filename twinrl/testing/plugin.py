"""The pytest plugin: a `backend` fixture, and a `--backend` flag that narrows it."""

import pytest

from twinrl import backends
from twinrl.core.errors import InputError
from twinrl.core.execution.runtime import BackendName

_BACKENDS = ("numpy", "torch", "tf", "jax")
_ONLY_IF_INSTALLED = ("jax",)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("twinrl").addoption(
        "--backend",
        action="append",
        dest="twinrl_backends",
        metavar="NAME",
        help="numpy, torch, tf or jax: run tests that take `backend` on it alone. Use commas for several.",
    )


def _chosen(config: pytest.Config) -> set[str]:
    usual = [name for name in _BACKENDS if name not in _ONLY_IF_INSTALLED or name in backends.installed()]
    flags = config.getoption("twinrl_backends") or usual
    try:
        return {backends.resolve(name) for flag in flags for name in flag.split(",")}
    except InputError as error:
        raise pytest.UsageError(f"--{error}") from None


def pytest_configure(config: pytest.Config) -> None:
    _chosen(config)  # Refuses a misspelt name before any test is collected.


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Deselect the tests on the backends that `--backend` leaves out."""
    left_out = [name for name in _BACKENDS if name not in _chosen(config)]
    deselected = [item for item in items if _backend_of(item) in left_out]
    if deselected:
        config.hook.pytest_deselected(items=deselected)
        items[:] = [item for item in items if _backend_of(item) not in left_out]


def _backend_of(item: pytest.Item) -> object:
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


@pytest.fixture(params=_BACKENDS)
def backend(request: pytest.FixtureRequest) -> BackendName:
    """The name of each backend in turn. One that is not installed fails its tests; it is never skipped.

    JAX is among them only where it is installed, or if `--backend` names it.
    """
    name: BackendName = request.param
    if name not in backends.installed():
        pytest.fail(
            f"the {name} backend is not installed. Install it, or name the others with --backend.", False
        )
    return name
