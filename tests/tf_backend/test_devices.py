"""Nothing depends on TensorFlow's default device or precision, and work on the CPU leaves the GPUs alone."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

import twinrl
from tests.models import THREE, VECTOR
from twinrl import backends
from twinrl.tf_backend import export, workers


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [["train"], ["act", "call", "export"]], ids="-".join)
def test_nothing_runs_on_a_default_device_that_is_not_the_models(jobs, tmp_path):
    done = subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("elsewhere.py"), tmp_path, *jobs],
        env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    placed = set(re.findall(r"Executing op (\w+) in device \S*(CPU:\d)", done.stdout + done.stderr))
    assert any(device == "CPU:0" for _, device in placed)
    assert [operation for operation, device in placed if device != "CPU:0"] == []


@pytest.fixture
def two_gpus(monkeypatch):
    """Pretend that TensorFlow sees two GPUs. Gives the memory growth that is then asked for each."""
    gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(2)]
    growth = {}
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: gpus)
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda gpu: None)
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", growth.__setitem__)
    return growth


@pytest.mark.parametrize("job", ["parity", "export"])
def test_work_on_the_cpu_reserves_no_gpu_memory(job, two_gpus, tmp_path):
    model = twinrl.build({}, VECTOR, THREE, "numpy")
    if job == "parity":
        assert twinrl.check_parity(model).ok
    else:
        twinrl.export(model, tmp_path / "saved", "savedmodel")
    assert list(two_gpus.values()) == [True, True]


def test_keras_does_not_compile_a_cpu_model_for_the_default_gpu(two_gpus):
    assert not twinrl.build({}, VECTOR, THREE, "tf").supports_jit


def test_workers_on_the_cpu_ignore_the_gpus_of_their_machine(two_gpus, monkeypatch):
    class Strategy:
        """Counts replicas as TensorFlow's does, and opens no socket."""

        def __init__(self, resolver):
            from_environment = isinstance(resolver, tf.distribute.cluster_resolver.TFConfigClusterResolver)
            gpus = 2 if from_environment else resolver.num_accelerators()["GPU"]
            self.num_replicas_in_sync = 2 * max(gpus, 1)

    cluster = {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 1}}))
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", Strategy)
    monkeypatch.setattr(workers, "_group", workers._group.__wrapped__)
    assert workers.join(5, "cpu").rank == 1
    with pytest.raises(twinrl.TwinRLError, match="one GPU at most"):
        workers.join(5, "gpu")


def test_tf32_is_off_while_a_savedmodel_is_checked(monkeypatch, tmp_path):
    allowed, open_savedmodel = [], export.open_savedmodel

    def open_and_watch(path):
        run = open_savedmodel(path)
        return lambda x: allowed.append(tf.config.experimental.tensor_float_32_execution_enabled()) or run(x)

    monkeypatch.setattr(export, "open_savedmodel", open_and_watch)
    twinrl.export(twinrl.build({}, VECTOR, THREE, "numpy"), tmp_path / "saved", "savedmodel")
    assert set(allowed) == {False}
    assert tf.config.experimental.tensor_float_32_execution_enabled()


@pytest.mark.parametrize("device", ["gpu", "auto"])
def test_a_process_of_twinrls_own_takes_gpu_memory_only_as_it_needs_it(device, monkeypatch):
    growing = {}
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["first", "second"])
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda gpu: None)
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", growing.__setitem__)
    backends.load("tf").start(device)
    assert growing == {"first": True, "second": True}
