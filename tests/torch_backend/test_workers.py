"""How torch's workers join a process group, share GPUs, and leave."""

import re
import sys
import types

import pytest
import torch
from torch import distributed

import twinrl
from tests.training.clusters import cluster, finish
from twinrl.torch_backend import workers

TRAIN_AND_LEAVE = """
import sys, weakref, twinrl
from torch import distributed

owner, ending = sys.argv[1:]
if owner == "caller":
    distributed.init_process_group("cuda:gloo")  # Like NCCL alone, it takes no tensor on the CPU.

all_reduce = distributed.all_reduce
exchanges = 0
live_groups = weakref.WeakSet()  # Each group that twinrl has used, until it is freed.
kept = []  # What a real program may still hold when it exits.

def watched_all_reduce(tensor, group=None):
    global exchanges
    exchanges += 1
    kept.append(distributed.group.WORLD)  # As torch.compile and torch.optim do.
    live_groups.add(group or distributed.group.WORLD)
    all_reduce(tensor, group=group)
    if ending == "lost" and exchanges == 5:
        raise RuntimeError("Connection closed by peer")

distributed.all_reduce = watched_all_reduce
algorithm = {"type": "ppo", "num_envs": 2, "rollout_steps": 8, "batch_size": 8, "epochs": 1}
config = {"env": "CartPole-v1", "algorithm": algorithm, "steps": 32, "evaluation": False}
try:
    model = twinrl.train(config, "torch", progress=False)
    print("result:", sum(float(x.sum()) for x in twinrl.get_weights(model).values()))
except twinrl.TwinRLError as error:
    kept.append(error)
    print("result: lost" if "lost touch" in str(error) else error)

assert exchanges > 0
assert not live_groups
assert distributed.is_initialized() == (owner == "caller")
if owner == "caller":
    distributed.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "ending"), [("caller", "done"), ("twinrl", "done"), ("twinrl", "lost")])
def test_a_run_leaves_no_group_whose_threads_could_abort_the_exit(owner, ending):
    with cluster("torch", "-P", "-c", TRAIN_AND_LEAVE, owner, ending) as processes:
        first, second = (output.partition("result: ")[2].split()[0] for output in finish(processes))
    assert first == second
    assert (first == "lost") == (ending == "lost")


def test_two_workers_on_one_gpu_are_told_so(monkeypatch):
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(distributed, name, lambda value=value: value)
    monkeypatch.setattr(distributed, "get_backend_config", lambda: "cpu:gloo,cuda:nccl")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: types.SimpleNamespace(uuid="A"))
    group = workers.join(5)
    monkeypatch.setattr(group, "exchange", lambda message: [message, message])
    assert group.device("cpu") == "cpu"
    with pytest.raises(twinrl.TwinRLError, match="workers 0 and 1 would share one GPU"):
        group.device("gpu")
    monkeypatch.setattr(group, "exchange", lambda message: [b"B", message])
    assert group.device("gpu") == "gpu:0"


LIST_LISTENERS = """
import os, socket, twinrl.backends
from pathlib import Path

os.environ.pop("GLOO_SOCKET_IFNAME")
group = twinrl.backends.load("torch").join_workers(60, "cpu")
own = {os.readlink(link) for link in Path("/proc/self/fd").iterdir() if link.is_symlink()}
for table in Path("/proc/self/net").glob("tcp*"):
    for _, address, _, state, *_, inode in (line.split()[:10] for line in table.read_text().splitlines()[1:]):
        if state == "0A" and f"socket:[{inode}]" in own:
            print("listens on", address.partition(":")[0])
group.exchange(b"")
group.close()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's table of sockets")
def test_workers_on_one_machine_listen_on_loopback_only():
    with cluster("torch", "-P", "-c", LIST_LISTENERS) as processes:
        addresses = re.findall(r"listens on (\w+)", "".join(finish(processes)))
    assert set(addresses) == {"0100007F"}  # 127.0.0.1
