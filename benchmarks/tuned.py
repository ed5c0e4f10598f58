"""Train with `--tuned` on the tasks that have settings of their own, and with the defaults beside it.

    python benchmarks/tuned.py                     # everything
    python benchmarks/tuned.py ppo-Walker2d-tuned  # these rows; the others keep their earlier results

Writes tuned.json and tuned.md. Exits with 1 if a target is missed. Run it again to go on after a stop.
"""

import statistics
import sys
from pathlib import Path

from defaults import EPISODES, Results, Row, each_seed, main, number, runs_of
from learning import FIRST_EPISODE_SEED
from reporting import describe_machine, markdown_table, write_page

TWO_SEEDS = ((0, "torch"), (2, "tf"))
TUNED = [
    Row("ppo", "HalfCheetah-v4", 1_000_000, 5819, "the zoo 5,819 on v3", tuned=True, seeds=TWO_SEEDS),
    Row("ppo", "Walker2d-v4", 1_000_000, 3479, "the zoo 3,479 on v3", tuned=True, seeds=TWO_SEEDS),
]


def untuned(row: Row) -> Row:
    return row._replace(tuned=False, seeds=TWO_SEEDS[1:])


def report(results: Results, out: Path) -> list[str]:
    """Write the table. Return the figures that miss their targets."""
    table, misses = [], []
    for row in TUNED:
        if runs := runs_of(row, results):
            mean = statistics.mean(each["return"] for each in runs)
            figures = [f"{each_seed(runs)}: **{number(mean)}**", each_seed(runs_of(untuned(row), results))]
            table.append([row.title, f"{row.steps:,}", *figures, row.published])
            if mean < row.target:
                misses.append(f"{row.title}: {number(mean)} is below {row.target}")
    blocks = [
        f"{describe_machine('mujoco')}.",
        f"A return is the mean of {EPISODES} episodes that the last model plays with its best actions, on seeds from "
        f"{FIRST_EPISODE_SEED:,}. The tuned runs are seed 0 on torch and seed 2 on TensorFlow, and then their mean. "
        "That with the defaults is seed 2.",
        markdown_table(["task", "steps", "tuned", "defaults", "published"], table),
    ]
    write_page(out / "tuned.md", "Tuned settings", blocks)
    return misses


if __name__ == "__main__":
    sys.exit(main(__doc__, [*TUNED, *map(untuned, TUNED)], "tuned", report))
