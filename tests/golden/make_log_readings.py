"""Write golden runs on logs whose reading has changed: `python -m tests.golden.make_log_readings VERSION`.

Each log holds what release 1.0 reads in its own way. The files of a version never change.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import save_file

import twinrl

ROWS = 60
RESUMED_STEPS = 16
CONFIG = {
    "model": {"encoder": {"type": "mlp", "hidden": [3]}},
    "steps": 8,
    "batch_size": 8,
    "dtype": "float64",
    "holdout": 0.3,
    "temperature": 0.5,
}


def cycle(*values):
    return [values[row % len(values)] for row in range(ROWS)]


def table(**columns):
    shared = {"x": np.arange(ROWS) % 7 / 4, "reward": cycle(0, 1, 1, 0, 2), "propensity": 0.25}
    return pd.DataFrame(shared | columns)


def padded_labels():
    """`042` and `42` are one action, the vector is dropped, and RLlib's fields are features."""
    table(
        action=cycle("042", "42", "7"),
        possible_actions=cycle("042|7", "42", "7|42"),
        position=[f"array([{row}.5, 1.0])" for row in range(ROWS)],
        eps_id=np.arange(ROWS) // 4,
        terminateds=cycle(False, False, False, True),
    ).to_csv("log.csv", index=False)
    return "log.csv"


def partitions():
    """The city is lost, the actions are strings, and a row of totals is a decision."""
    rows = table(action=cycle(f"{0:.18e}", f"{1:.18e}"))
    total = pd.DataFrame({"action": ["Total"], "reward": [rows["reward"].sum()], "propensity": [1]})
    for city, part in (("Oslo", rows), ("Rome", pd.concat([rows, total]))):
        Path(f"log/city={city}").mkdir(parents=True, exist_ok=True)
        part.to_csv(f"log/city={city}/part.csv", index=False)
    return "log"


def date_labels():
    """In JSON Lines, a label that is a date gains a time of day."""
    days = ["2024-01-31", "2024-02-29"]
    rows = table(action=cycle(*days), possible_actions=cycle(days, days, days, days[1:]))
    rows.to_json("log.jsonl", orient="records", lines=True)
    return "log.jsonl"


def other_encoding():
    """Shift JIS is taken for Windows-1252, which lacks some of its bytes."""
    rows = table(action=cycle("送信", "待機"), city=cycle("東京", "大阪", "大阪"))
    rows.to_csv("log.csv", index=False, encoding="shift_jis")
    return "log.csv"


def indexed_frame():
    """The index is not read, and durations are taken for dates."""
    rows = table(action=cycle(0, 1), episode=np.arange(ROWS) // 3, wait=pd.to_timedelta(cycle(1, 2), "s"))
    return rows.set_index("episode")


LOGS = {
    write.__name__: write for write in (padded_labels, partitions, date_labels, other_encoding, indexed_frame)
}
"""Each function writes its log into the working folder, and returns the source to read."""
RECORDS = [{"x": 0.5, "eps_id": "3", "terminateds": "False", "city": "Oslo"}, {"x": "1.25"}]


def answers(run):
    """What the run's model answers to raw records, and how sure it is."""
    decision = twinrl.Policy(twinrl.load(run, "numpy"), temperature=0.1).step(RECORDS, deterministic=True)
    return {"actions": decision.action.tolist(), "log_probs": decision.log_prob.tolist()}


def estimates(source, run, held_out):
    found = twinrl.offline.evaluate(source, run, held_out=held_out, resamples=20)
    return {name: found[name].value for name in ("logged", "is", "wis")}


def resumed_weights(source, run):
    model = twinrl.offline.train(source, resume=run, steps=RESUMED_STEPS, backend="torch", progress=False)
    return twinrl.get_weights(model)


def write_case(name, folder):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        source = LOGS[name]()
        twinrl.offline.train(source, CONFIG, "torch", "run", progress=False)
        config = Path("run/config.json")  # It holds the log's absolute path.
        config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
        shutil.copytree("run", folder / "run", ignore=shutil.ignore_patterns("best", "events.*", ".lock"))
        expected = {
            "answers": answers("run"),
            "whole": estimates(source, "run", held_out=False),
            "held_out": estimates(source, "run", held_out=True),
        }
        (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
        save_file(resumed_weights(source, "run"), folder / "resumed.safetensors")


if __name__ == "__main__":
    for case in LOGS:
        write_case(case, Path(__file__).resolve().parent / sys.argv[1] / "log_readings" / case)
