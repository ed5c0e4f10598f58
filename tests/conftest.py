import gc
import importlib
import os
import sys
import tempfile

# One thread each: pytest-xdist already fills the cores.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
    os.environ.setdefault(name, "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Most of JAX's time in a test goes on compiling programs that run once.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
# What the tests trust must not get into the record in the user's own folder.
SETTINGS_FOLDER = tempfile.TemporaryDirectory(prefix="twinrl-settings-")
os.environ["XDG_CONFIG_HOME"] = os.environ["APPDATA"] = SETTINGS_FOLDER.name
if sys.platform == "darwin":
    os.environ["HOME"] = SETTINGS_FOLDER.name

import pytest  # noqa: E402

pytest_plugins = ["twinrl.testing"]

OPS = {"numpy": "NumpyOps", "torch": "TorchOps", "tf": "TfOps", "jax": "JaxOps"}
ALWAYS_ON_JAX = ("tests/jax_backend/", "tests/conformance/", "tests/core/test_ops.py")
"""JAX compiles each operation for each shape, which is slow. So other tests meet it only with `--all-on-jax`."""


def pytest_addoption(parser):
    parser.addoption("--cov-slow", action="store_true", help="with --cov, measure the slow tests too")
    parser.addoption("--all-on-jax", action="store_true", help="run on JAX whatever runs on every backend")


def meets_jax(item):
    return item.config.getoption("all_on_jax") or item.nodeid.startswith(ALWAYS_ON_JAX)


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if item.get_closest_marker("all_on_jax"):
            return not config.getoption("all_on_jax")
        return "jax" in (parameters.get("backend"), parameters.get("framework")) and not meets_jax(item)

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture(autouse=True)
def twins_on_jax(request, monkeypatch):
    """Keep JAX out of the backends on which `check_parity` builds twins, unless the test meets it."""
    from twinrl import backends

    installed = backends.installed
    if not meets_jax(request.node):
        monkeypatch.setattr(backends, "installed", lambda: [name for name in installed() if name != "jax"])


def pytest_collection_finish():
    """The frameworks are imported by now. Spare the garbage collector their objects, which never go away."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Run a slow test without coverage's tracer, which can double the time of exporting or compiling a model.

    pytest-cov's `no_cover` saves no time under pytest-xdist, where it leaves a second tracer running.
    """
    measures_quick_only = item.config.getoption("cov_source", None) and not item.config.getoption("cov_slow")
    if not (measures_quick_only and item.get_closest_marker("slow")):
        return (yield)
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        return (yield)
    finally:
        sys.settrace(tracer)


@pytest.fixture(params=["torch", "tf", "jax"])
def framework(request):
    """Every backend that has gradients."""
    return request.param


@pytest.fixture
def ops(backend):
    """Each backend's `Ops`, in float64."""
    ops = getattr(importlib.import_module(f"twinrl.{backend}_backend.ops"), OPS[backend])("float64")
    with ops.on_device():
        yield ops


@pytest.fixture
def own_registries(monkeypatch):
    """Undo whatever the test registers. A class that is registered again would keep its new name for later tests."""
    from twinrl.core.model.registries import REGISTRIES
    from twinrl.training.algorithm import ALGORITHMS

    importlib.import_module("twinrl.algorithms")  # The built-in ones register only once, and must stay.
    for registry in (*REGISTRIES, ALGORITHMS):
        for table in ("_user_classes", "_names"):
            monkeypatch.setattr(registry, table, dict(getattr(registry, table)))


@pytest.fixture
def cli(capfd):
    """Run a command line in this process: `status, out, err = cli("summary", path)`."""
    from twinrl.cli.main import run

    def invoke(*arguments):
        capfd.readouterr()
        status = run([str(argument) for argument in arguments])
        return (status, *capfd.readouterr())

    return invoke
