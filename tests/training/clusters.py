"""Start real worker processes on loopback, as each framework's launcher would."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def _variables(framework, rank, ports):
    if framework == "tf":
        cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
        return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})}
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(ports[0]),
        "RANK": str(rank),
        "WORLD_SIZE": str(len(ports)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


@contextlib.contextmanager
def cluster(framework, *arguments, size=2):
    """Run `python ARGUMENTS` as each of `size` workers. Those still alive at the end are killed."""
    ports = _free_ports(size)
    direct = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=direct | _variables(framework, rank, ports),
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(size)
    ]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
            worker.stdout.close()


def finish(workers, timeout=240):
    """Wait for every worker to succeed, and return what each printed."""
    outputs = [worker.communicate(timeout=timeout)[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0] * len(workers), outputs
    return outputs
