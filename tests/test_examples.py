"""Every example script runs. Specs run in `test_cli_models.py`."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["full_gaussian", "autoregressive", "inside_sb3"])
def test_examples_that_check_themselves(name, capsys):
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(EXAMPLES / f"{name}.py", run_name="__main__")
    assert not stop.value.code
    assert "Parity holds." in capsys.readouterr().out


def test_a_ppo_loop_of_ones_own_learns(framework, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(EXAMPLES / f"own_ppo_{framework}.py", run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 0.7
