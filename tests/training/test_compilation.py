"""What `compile: auto` and `threads: auto` come to."""

import pytest
import torch

import twinrl
from twinrl.training.config.online import read_config
from twinrl.training.runs import RunFolder
from twinrl.training.session import session

LONG = {"env": "CartPole-v1", "algorithm": "dqn", "steps": 10**6, "evaluation": False}
WIDE = {"encoder": {"type": "mlp", "hidden": [512, 512]}}


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def settled(folder, **changes):
    with session(read_config(LONG | changes), "torch", folder, None):
        saved = RunFolder.read_config(folder)
    return saved["compile"], saved["threads"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (True, 1)),
        ({"steps": 20_000}, (False, 1)),
        ({"model": {"memory": "gru"}}, (False, 1)),
        ({"model": WIDE}, (True, 2)),
        ({"compile": False, "threads": 3}, (False, 3)),
    ],
)
def test_a_long_run_compiles_and_a_small_update_takes_one_thread(changes, expected, two_threads, tmp_path):
    assert settled(tmp_path, **changes) == expected


def test_with_no_compiler_a_long_run_is_not_compiled(tmp_path):
    from torch._inductor import config

    with config.patch({"cpp.cxx": ("no-such-compiler",)}):
        assert settled(tmp_path) == (False, 1)


def test_a_run_keeps_its_choice_however_far_it_is_extended(tmp_path):
    config = LONG | {"compile": "auto", "threads": "auto", "log_every": 8}
    twinrl.train(config, "torch", tmp_path, steps=8, progress=False)
    twinrl.train(config, resume=tmp_path, callback=lambda report: False, progress=False)
    saved = RunFolder.read_config(tmp_path)
    assert (saved["steps"], saved["compile"], saved["threads"]) == (10**6, False, 1)


@pytest.mark.parametrize(("threads", "expected"), [("auto", 1), (3, 3)])
def test_only_the_updates_get_the_runs_threads(threads, expected, two_threads):
    seen = set()

    class Counting(twinrl.Algorithm):
        experience = "replay"
        head = "q"

        def update(self, learner, batch):
            seen.add(torch.get_num_threads())
            learner.minimize("model", lambda model: model(batch.obs)["q_values"][:, 0])

    algorithm = {"type": Counting, "learning_starts": 4, "batch_size": 4}
    twinrl.train(LONG | {"algorithm": algorithm, "threads": threads}, "torch", steps=8, progress=False)
    assert (seen, torch.get_num_threads()) == ({expected}, 2)
