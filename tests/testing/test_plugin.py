"""The plugin in a user's own suite, in a process that lacks TensorFlow and Flax."""

import pytest

from tests.test_package import python


@pytest.fixture
def run(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "def test_each(backend): print('ran on', backend)\ndef test_plain(): ..."
    )

    def with_flags(*flags):
        arguments = ["-qs", "--disable-plugin-autoload", *flags]
        done = python(f"import pytest; sys.exit(pytest.main({arguments}))", ["tensorflow", "flax"], tmp_path)
        return done.returncode, done.stdout + done.stderr

    return with_flags


@pytest.mark.slow
def test_every_backend_runs_and_a_missing_one_fails(run):
    status, out = run("-p", "twinrl.testing")
    assert status == 1
    assert "3 passed, 1 deselected, 1 error" in out
    assert "the tf backend is not installed" in out


@pytest.mark.slow
def test_the_flag_narrows_the_fixture(run, tmp_path):
    (tmp_path / "conftest.py").write_text("pytest_plugins = ['twinrl.testing']")
    status, out = run("--backend", "PyTorch,numpy")
    assert status == 0
    assert "3 passed, 2 deselected" in out
    assert "ran on torch" in out


@pytest.mark.slow
def test_jax_is_needed_only_where_it_is_named(run):
    status, out = run("-p", "twinrl.testing", "--backend", "jax")
    assert status == 1
    assert "the jax backend is not installed" in out


@pytest.mark.slow
def test_a_misspelt_backend_is_refused(run):
    status, out = run("-p", "twinrl.testing", "--backend", "troch")
    assert status == pytest.ExitCode.USAGE_ERROR
    assert "Did you mean 'torch'" in out


def test_importing_needs_no_pytest():
    done = python("from twinrl.testing import assert_parity", ["pytest"])
    assert done.returncode == 0, done.stderr
