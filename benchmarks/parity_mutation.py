"""Plant faults in random networks, and count how many of them each parity check catches.

    python -m benchmarks.parity_mutation

Each case is saved as it ends, so a second start goes on where the first stopped. The same cases are then sent through
the code of release 1.1, which is taken from git.
"""

import argparse
import collections
import io
import itertools
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.reporting import describe_machine, markdown_table, report_misses, write_page

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "232c613"
VERSIONS = ("now", "1.1")
CHECKS = ("two models", "own network", "--against", "export")
LEAST_NAMED = 0.95
MOST_SLOWDOWN = 1.5
_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")


def read_cases(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run_cases(kind, count, first_seed, path):
    """Add cases of one kind to `path`, until it holds `count`. A fault that is too small does not count."""
    from benchmarks.mutation import checks

    cases = read_cases(path)
    with tempfile.TemporaryDirectory() as folder, path.open("a") as file:
        for seed in itertools.count(first_seed + len(cases)):
            if sum(case.get("counts", True) for case in cases) >= count:
                return
            cases.append(getattr(checks, f"{kind}_case")(seed, Path(folder)))
            print(json.dumps(cases[-1]), file=file, flush=True)


def time_check():
    """Print the median time of `check_parity` on the default model, after a first call."""
    import gymnasium

    import twinrl

    env = gymnasium.make("CartPole-v1")
    model = twinrl.build({}, env.observation_space, env.action_space, "torch")
    times = []
    for _ in range(22):
        start = time.perf_counter()
        assert twinrl.check_parity(model).ok
        times.append(time.perf_counter() - start)
    print(sorted(times[1:])[10])


def unpack_release(folder):
    """Put the source of release 1.1 in `folder`, in its installed shape."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "source", filter="data")
    subprocess.run([folder / "source" / "ci" / "assemble", folder], check=True)


def in_process(tree, *arguments, one_thread=True):
    """Run this script on the `twinrl` that lies in `tree`, and return what it prints."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TF_CPP_MIN_LOG_LEVEL": "3"}
    environment |= dict.fromkeys(_ONE_THREAD if one_thread else (), "1")
    command = [sys.executable, "-m", "benchmarks.parity_mutation", *map(str, arguments)]
    return subprocess.run(command, cwd=tree, env=environment, stdout=subprocess.PIPE, check=True).stdout


def count_where(cases, key, check):
    return sum(check in case[key] for case in cases)


def by_check_table(faults, equal):
    rows = []
    for check in CHECKS:
        row = [f"`{check}`" if check.startswith("-") else check]
        row += [f"{count_where(faults[version], 'caught', check):,}" for version in VERSIONS]
        row += [
            f"{share:.1%}" if (share := named_share(faults[version], check)) else "" for version in VERSIONS
        ]
        row += [count_where(equal[version], "failed", check) for version in VERSIONS]
        rows.append(row)
    columns = ("faults caught", "right layer named", "equal pairs failed")
    return markdown_table(["check", *(f"{name}{end}" for name in columns for end in ("", " in 1.1"))], rows)


def named_share(faults, check):
    """Return the share of the faults in a layer for which `check` names that layer."""
    in_a_layer = [case for case in faults if "named" in case]
    return count_where(in_a_layer, "named", check) / len(in_a_layer)


def by_kind_table(planted, faults):
    rows = []
    for kind, count in collections.Counter(case["kind"] for case in planted).most_common():
        of_kind = {
            version: [case for case in faults[version] if case["kind"] == kind] for version in VERSIONS
        }
        caught = [
            sum(len(case["caught"]) == len(CHECKS) for case in of_kind[version]) for version in VERSIONS
        ]
        rows.append([kind, count, count - len(of_kind["now"]), len(of_kind["now"]), *caught])
    header = ("fault", "planted", "too small", "counted", "caught by all four", "by all four in 1.1")
    return markdown_table(header, rows)


def write_report(cases, seconds, first_seed, out):
    """Write the page of results, and return the figures that miss their targets."""
    planted = cases["now", "faulty"]
    faults = {version: [case for case in cases[version, "faulty"] if case["counts"]] for version in VERSIONS}
    equal = {version: cases[version, "equal"] for version in VERSIONS}
    exported = cases["now", "exported"]
    written = sum(case["written"] for case in exported)
    slowdown = seconds["now"] / seconds["1.1"]
    blocks = [
        f"Written by `benchmarks/parity_mutation.py` on {describe_machine('onnxruntime')}. The seeds start at "
        f"{first_seed}. [The method](../benchmarks.md#the-parity-check) is with the other benchmarks.",
        f"{len(planted):,} faults were planted. {len(planted) - len(faults['now']):,} of them were too small to count, "
        f"which leaves {len(faults['now']):,}. There were {len(equal['now']):,} equal pairs.",
        by_check_table(faults, equal),
        by_kind_table(planted, faults),
        f"twinrl's own exporters were given {len(exported)} of the networks, in the five formats by turns. "
        f"{written} of the files passed their check.",
        f"A second `check_parity` of the default model for CartPole takes {seconds['now'] * 1e3:.0f} ms. That is "
        f"{slowdown:.2f} times the {seconds['1.1'] * 1e3:.0f} ms of release 1.1.",
    ]
    write_page(out, "The parity check under mutation", blocks)

    misses = [f"a fault passes: {case}" for case in faults["now"] if len(case["caught"]) < len(CHECKS)]
    misses += [f"an equal pair fails: {case}" for case in equal["now"] if case["failed"]]
    misses += [f"an export is refused: {case}" for case in exported if not case["written"]]
    for check in CHECKS[:2]:
        if (share := named_share(faults["now"], check)) < LEAST_NAMED:
            misses.append(f"{check} names {share:.1%} of the layers")
    if slowdown > MOST_SLOWDOWN:
        misses.append(f"the check takes {slowdown:.2f} times as long as in 1.1")
    return misses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=2000, help="faults that count, and equal pairs")
    parser.add_argument("--exports", type=int, default=200, help="networks for twinrl's own exporters")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument(
        "--work", type=Path, default=ROOT / "build" / "mutation", help="where cases are saved"
    )
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "results" / "parity.md")
    parser.add_argument("--part", choices=("faulty", "equal", "exported", "time"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part == "time":
        return time_check()
    if options.part:
        return run_cases(options.part, options.cases, options.first_seed, options.out)

    work = options.work.absolute() / f"from-{options.first_seed}"
    work.mkdir(parents=True, exist_ok=True)
    parts = [("now", "exported"), *itertools.product(VERSIONS, ("faulty", "equal"))]
    with tempfile.TemporaryDirectory() as release:
        unpack_release(Path(release))
        trees = {"now": ROOT, "1.1": release}

        def run_part(part):
            version, kind = part
            path = work / f"{version}-{kind}.jsonl"
            count = options.exports if kind == "exported" else options.cases
            arguments = ("--part", kind, "--cases", count, "--first-seed", options.first_seed, "--out", path)
            in_process(trees[version], *arguments)
            return read_cases(path)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            cases = dict(zip(parts, pool.map(run_part, parts), strict=True))
        # The two take turns, since the machine's speed drifts.
        laps = [
            {
                version: float(in_process(tree, "--part", "time", one_thread=False))
                for version, tree in trees.items()
            }
            for _ in range(5)
        ]
    seconds = {version: sorted(lap[version] for lap in laps)[2] for version in VERSIONS}
    return report_misses(write_report(cases, seconds, options.first_seed, options.out))


if __name__ == "__main__":
    sys.exit(main())
