"""Each page's code runs from top to bottom, in a folder that holds only `examples/` and what the page assumes.

A `python` block is run, and so are the tests that it defines. A block that names a file is saved as that file.
A line of an `sh` block either matches `NOT_RUN`, or is a `twinrl` command that must succeed.
"""

import inspect
import re
import shlex
from pathlib import Path

import gymnasium as gym
import pytest

from tests.docs.pages import PAGES, ROOT, blocks, name
from tests.interop.rllib import checkpoints

NOT_RUN = {
    "installs": r"^pip install ",
    "works on the repository": r"^(ci/\w+|python -m (ci|tests)\.|pytest )",
    "is a benchmark": r"^python (-m )?benchmarks[/.]",
    "runs a C compiler": r"^(cc|arm-none-eabi-gcc) ",
    "needs a cluster": r"^torchrun |\bTF_CONFIG=",
}
SHRINK = {"--steps": 50, "--episodes": 25}
"""The value of each of these flags is divided by so much."""
DEFAULT_STEPS = 128


def commands_to_run(block):
    return [line for line in block.commands if not any(re.search(rule, line) for rule in NOT_RUN.values())]


def has_code(page):
    return any(block.language == "python" or commands_to_run(block) for block in blocks(page.read_text()))


def arguments(command):
    """Split a `twinrl` command as a shell would, and make its work small."""
    program, *words = shlex.split(command.replace("--seeds 0-4", "--seeds 0-1"), comments=True)
    assert program == "twinrl", f"run this command here, or give the reason in NOT_RUN: {command}"
    for flag, divisor in SHRINK.items():
        if flag in words:
            value = words.index(flag) + 1
            words[value] = str(max(int(float(words[value])) // divisor, 1))
    if "train" in words[:2] and "--steps" not in words:
        words += ["--steps", str(DEFAULT_STEPS)]
    if "--tuned" in words:
        words += ["--set", "compile=false"]
    return words


def a_run(run):
    run("twinrl train ppo --env CartPole-v1 --backend torch --out runs/a")


def a_run_and_its_export(run):
    a_run(run)
    run("twinrl export runs/a --format onnx --out policy.onnx")


def an_sb3_agent(run):
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env = VecNormalize(DummyVecEnv([lambda: gym.make("Acrobot-v1")]))
    PPO("MlpPolicy", env, seed=0, device="cpu").save("ppo_Acrobot-v1.zip")
    env.save("vecnormalize.pkl")


def an_rllib_checkpoint(run):
    weights = checkpoints.torch_dense(checkpoints.layers(4, 256, 2))
    checkpoints.policy_folder(Path("checkpoint_000042"), weights)


ASSUMED = {
    "guides/c.md": a_run,
    "guides/export.md": a_run,
    "guides/porting.md": a_run_and_its_export,
    "guides/rllib.md": an_rllib_checkpoint,
    "guides/stable-baselines3.md": an_sb3_agent,
    "reference/environments.md": a_run,
    "reference/parity.md": a_run,
}
"""What a page takes its reader to have already."""


def run_tests(names):
    for test in [value for key, value in names.items() if key.startswith("test_")]:
        takes_backend = "backend" in inspect.signature(test).parameters
        test(*(["torch"] if takes_backend else []))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if has_code(page)], ids=name)
def test_the_page_runs(page, cli, tmp_path, monkeypatch):
    def run(command):
        status, out, err = cli(*arguments(command))
        assert status == 0, f"{command}\n{out}{err}"

    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    if name(page) in ASSUMED:
        ASSUMED[name(page)](run)
    names = {"__name__": "page"}
    for number, block in enumerate(blocks(page.read_text()), start=1):
        if block.file:
            Path(block.file).write_text(block.text)
        elif block.language == "python":
            exec(compile(block.text, f"{name(page)}, block {number}", "exec"), names)
        for command in commands_to_run(block):
            run(command)
    run_tests(names)


def test_a_block_gives_its_commands_and_its_file():
    shell, config, output = blocks(
        "```sh\n# A comment.\nmake all\ntwinrl summary \\\n  a.yaml\n```\n"
        "```yaml\n# a.yaml\nhead: q\n```\n"
        "```text\ntwinrl: an error.\n```\n"
    )
    assert [command.split() for command in shell.commands] == [
        ["make", "all"],
        ["twinrl", "summary", "a.yaml"],
    ]
    assert (shell.file, config.file, output.commands) == (None, "a.yaml", [])
    with pytest.raises(AssertionError, match="NOT_RUN"):
        arguments("make all")
