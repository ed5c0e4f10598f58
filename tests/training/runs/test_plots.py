import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from twinrl.training.runs import RunFolder
from twinrl.training.runs.curves import summarise


def write_run(path, backend="torch", **config):
    with RunFolder.create(path, {"env": {"id": "CartPole-v1"}, "seed": 0} | config, backend) as run:
        for step in (10, 20):
            run.log(step, {"loss": 1 / step, "return": step})
    return path


def test_a_summary_is_the_median_and_range_of_the_runs_that_reach_each_step():
    curves = [([0, 10], [0, 10]), ([0, 5, 10], [1, 1, 1]), ([0, 10, 20], [2, 30, 7])]
    summary = summarise([(np.array(steps), np.array(values)) for steps, values in curves])
    assert_equal(summary, ([0, 5, 10, 20], [0, 1, 1, 7], [1, 5, 10, 7], [2, 16, 30, 7]))


def test_a_long_curve_is_averaged():
    steps, _, median, _ = summarise([(np.arange(2000.0), np.arange(2000.0) % 2)])
    assert len(steps) == 200
    assert_allclose(median, 0.5)


def test_seeds_share_a_curve_and_backends_do_not(cli, tmp_path):
    for backend in ("tf", "torch"):
        for seed in range(3):
            write_run(tmp_path / "runs" / f"{backend}-{seed}", backend, seed=seed)
    out = tmp_path / "plot.png"
    status, report, _ = cli("plot", tmp_path / "runs", tmp_path / "runs" / "tf-0", "--out", out, "--json")
    curves = [(curve["metric"], curve["label"], curve["runs"]) for curve in json.loads(report)["curves"]]
    assert (status, curves) == (0, [("return", "tf", 3), ("return", "torch", 3)])
    assert out.read_bytes().startswith(b"\x89PNG")


def test_other_settings_get_their_own_curve_named_as_typed(cli, tmp_path):
    runs = write_run(tmp_path / r"_$\bad{$", steps=1), write_run(tmp_path / "b", steps=2)
    status, _, _ = cli("plot", *runs, "--metric", "loss", "--out", tmp_path / "plot.svg")
    drawn = (tmp_path / "plot.svg").read_text()
    assert status == 0
    assert all(text in drawn for text in (r"_$\bad{$ (torch)", "b (torch)", "loss"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--out", "a.png", "--metric", "retrun"], "Did you mean 'return'"),
        (["run", "--out", "run/metrics.csv"], "must end in one of"),
        (["nowhere", "--out", "a.png"], "not a run folder"),
    ],
)
def test_bad_input_writes_nothing(arguments, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = (write_run(tmp_path / "run") / "metrics.csv").read_text()
    status, _, error = cli("plot", *arguments)
    assert status == 2
    assert message in error
    assert not (tmp_path / "a.png").exists()
    assert (tmp_path / "run" / "metrics.csv").read_text() == before


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_only_an_earlier_unedited_plot_is_replaced(cli, tmp_path, suffix):
    with RunFolder.create(tmp_path / "run", {}, "torch") as run:
        run.log(1, {"return": 1})
    file = tmp_path / f"figure.{suffix}"
    plot = ("plot", tmp_path / "run", "--out", file)
    assert (cli(*plot)[0], cli(*plot)[0]) == (0, 0)
    file.write_bytes(edited := b" " + file.read_bytes())
    assert "not an earlier, unedited plot" in cli(*plot)[2]
    assert file.read_bytes() == edited
