"""Checks for your own test suite. As a pytest plugin, it adds a `backend` fixture and a `--backend` flag."""

from twinrl.testing.algorithms import assert_algorithm
from twinrl.testing.parity import assert_parity

__all__ = ["assert_algorithm", "assert_parity"]

# Only pytest reads this, so importing the package does not need pytest.
pytest_plugins = ["twinrl.testing.plugin"]
