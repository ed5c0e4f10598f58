"""How long a fresh interpreter takes to import twinrl, or to print its help."""

import subprocess
import sys
import time

from timing.results import IMPORTS, Result
from timing.turns import Settings

COMMANDS = {
    "import torch": ["-c", "import torch"],
    "import twinrl": ["-c", "import twinrl"],
    "twinrl --help": ["-m", "twinrl", "--help"],
}


def compare(settings: Settings) -> list[Result]:
    # The first round only fills the file cache.
    rounds = [
        {name: _seconds(command) for name, command in COMMANDS.items()} for _ in range(settings.laps + 1)
    ]
    seconds = {name: [each[name] for each in rounds[1:]] for name in COMMANDS}
    torch = seconds.pop("import torch")
    return [Result(IMPORTS, f"`{name}`", "", "s", seconds[name], torch, at_most=1 / 3) for name in seconds]


def _seconds(arguments: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start
