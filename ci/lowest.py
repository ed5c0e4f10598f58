"""Print a pip constraints file that holds each requirement of setup.cfg at its lower bound.

`ci/matrix` installs with it. It needs the standard library only.
"""

import configparser
import re
from pathlib import Path

SETUP_CFG = Path(__file__).parents[1] / "setup.cfg"
BASE = "base"
_REQUIREMENT = re.compile(r"(?P<name>[\w.-]+)(\[[\w,-]+\])?>=(?P<version>[\d.]+)")


def requirements(setup_cfg=SETUP_CFG):
    """The requirement lines of the base install and of each extra that users install, by its name."""
    config = configparser.ConfigParser()
    config.read(setup_cfg)
    groups = {BASE: config["options"]["install_requires"], **config["options.extras_require"]}
    del groups["dev"]
    return {name: [line for line in text.splitlines() if line] for name, text in groups.items()}


def lower_bounds(setup_cfg=SETUP_CFG):
    """The lowest allowed version of each package, by its name."""
    bounds = {}
    for lines in requirements(setup_cfg).values():
        for line in lines:
            match = _REQUIREMENT.fullmatch(line)
            if match is None:
                raise ValueError(f"{setup_cfg}: expected NAME>=VERSION, got {line!r}.")
            if bounds.setdefault(match["name"], match["version"]) != match["version"]:
                raise ValueError(f"{setup_cfg}: {match['name']} has two different lower bounds.")
    return bounds


if __name__ == "__main__":
    for name, version in sorted(lower_bounds().items()):
        print(f"{name}=={version}")
