"""Each page's shell commands run, in order, in a folder that holds only `examples/` and what the page assumes.

A command either matches `NOT_RUN`, or is a `twinrl` command that must succeed. Anything else fails the test.
"""

import glob
import re
import shlex
import shutil
from pathlib import Path

import gymnasium as gym
import pytest

from tests.interop.rllib import checkpoints

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

NOT_RUN = {
    "installs": r"^(ci/(demo|test|lint)\b|pip install )",
    "is a benchmark": r"^python (-m )?benchmarks[/.]",
    "runs a C compiler": r"^(cc|arm-none-eabi-gcc) ",
    "needs a cluster": r"^torchrun |\bTF_CONFIG=",
}
SHRINK = {"--steps": 50, "--episodes": 25}
"""The value of each of these flags is divided by so much."""
DEFAULT_STEPS = 128

FENCED_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
SHELL_LANGUAGES = ("sh", "bash", "shell", "console", "zsh")
STARTS_A_COMMAND = re.compile(r"^\s*(\$ |\w+=\S+ )*((twinrl|python|pip|torchrun) |ci/)", re.MULTILINE)
LOOP_OR_LINE = re.compile(r"^for (?s:.*?)^done.*|^.*\S.*", re.MULTILINE)


def commands(text):
    """The commands in each block that is marked as shell, or that is not Python and holds a command."""
    found = []
    for language, block in FENCED_BLOCK.findall(text):
        is_python = language in ("python", "py")
        if language in SHELL_LANGUAGES or (not is_python and STARTS_A_COMMAND.search(block)):
            found += LOOP_OR_LINE.findall(block.replace("\\\n", " "))
    found = [command.strip().removeprefix("$ ") for command in found]
    return [command for command in found if not command.startswith("#")]


def commands_to_run(page):
    found = commands(page.read_text())
    return [command for command in found if not any(re.search(rule, command) for rule in NOT_RUN.values())]


def arguments(command):
    """Split a `twinrl` command as a shell would, and make its work small."""
    program, *words = shlex.split(command, comments=True)
    assert program == "twinrl", f"run this command here, or give the reason in NOT_RUN: {command}"
    for flag, divisor in SHRINK.items():
        if flag in words:
            value = words.index(flag) + 1
            words[value] = str(max(int(float(words[value])) // divisor, 1))
    if "train" in words[:2] and "--steps" not in words:
        words += ["--steps", str(DEFAULT_STEPS)]
    return [path for word in words for path in (sorted(glob.glob(word)) if "*" in word else [word])]


def a_run(run):
    run("twinrl train ppo --env CartPole-v1 --backend torch --out runs/a")


def a_run_and_its_export(run):
    a_run(run)
    run("twinrl export runs/a --format onnx --out policy.onnx")


def runs_to_compare(run):
    a_run(run)
    for name in ("torch-0", "tf-0"):
        shutil.copytree("runs/a", f"runs/{name}")


def an_sb3_agent(run):
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env = VecNormalize(DummyVecEnv([lambda: gym.make("Acrobot-v1")]))
    PPO("MlpPolicy", env, seed=0, device="cpu").save("ppo_Acrobot-v1.zip")
    env.save("vecnormalize.pkl")


def an_rllib_checkpoint(run):
    weights = checkpoints.torch_dense(checkpoints.layers(4, 3, 2))
    checkpoints.policy_folder(Path("checkpoint_000042"), weights)


ASSUMED = {
    "c.md": a_run,
    "environments.md": runs_to_compare,
    "export.md": a_run,
    "parity.md": a_run,
    "porting.md": a_run_and_its_export,
    "rllib.md": an_rllib_checkpoint,
    "stable-baselines3.md": an_sb3_agent,
}
"""What a page takes its reader to have already."""


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands_to_run(page)], ids=lambda page: page.name
)
def test_the_commands_run(page, cli, tmp_path, monkeypatch):
    def run(command):
        status, out, err = cli(*arguments(command))
        assert status == 0, f"{command}\n{out}{err}"

    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    if page.name in ASSUMED:
        ASSUMED[page.name](run)
    for command in commands_to_run(page):
        run(command)


def test_commands_are_found_however_their_block_is_marked():
    text = (
        "```sh\n# A comment.\nmake all\n```\n"
        "```\n$ twinrl summary \\\n  a.yaml\n```\n"
        "```text\ntwinrl: an error.\n```\n"
        "```python\ntwinrl = 1\n```\n"
    )
    assert [command.split() for command in commands(text)] == [
        ["make", "all"],
        ["twinrl", "summary", "a.yaml"],
    ]
    with pytest.raises(AssertionError, match="NOT_RUN"):
        arguments("make all")
