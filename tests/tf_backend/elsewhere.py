"""Use a model on the first of two logical CPUs while the second is the default, as a visible GPU would be.

TensorFlow's devices are fixed at its first operation, so `test_devices.py` runs this in a process of its own.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import twinrl
from tests.parity.catalogue import ENTRIES
from tests.training.cases import case
from twinrl.parity.samples import sample_call


def train(folder):
    for name in ("ppo_memory", "dqn", "sac"):
        twinrl.train(case(name, steps=32), "tf", folder / name, progress=False)
    twinrl.train(case("sac", steps=48), "tf", resume=folder / "sac", progress=False)


def act(folder):
    model = twinrl.build(*ENTRIES["lstm"], "tf")
    policy = twinrl.Policy(model)
    assert policy.act(np.zeros(4, np.float32)) in model.action_space
    assert policy.step(np.zeros((2, 4), np.float32)).action.shape == (2,)
    learned = twinrl.build(*ENTRIES["chained"], "tf")
    assert twinrl.Policy(learned).act(np.zeros(4, np.float32)) in learned.action_space


def call(folder):
    model = twinrl.build(*ENTRIES["gru"], "tf")
    arguments = sample_call(model.plan, np.random.default_rng(0), True)
    dist = twinrl.distribution(model, model(**arguments | {"state": twinrl.initial_state(model, 3)}))
    assert dist.log_prob(dist.sample()).device.endswith("CPU:0")
    twinrl.save(model, folder / "model")
    assert twinrl.check_parity(twinrl.load(folder / "model", "tf"), twinrl.convert(model, "numpy")).ok


def export(folder):
    model = twinrl.build(*ENTRIES["q direct"], "tf")
    twinrl.export(model, folder / "litert", "litert")
    twinrl.export(model, folder / "saved", "savedmodel")
    functions = saved_model_pb2.SavedModel.FromString((folder / "saved/saved_model.pb").read_bytes())
    functions = functions.meta_graphs[0].graph_def.library.function
    serving = [function for function in functions if "_traced_" not in function.signature.name]
    assert serving and not any(node.device for function in serving for node in function.node_def)


if __name__ == "__main__":
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    tf.debugging.set_log_device_placement(True)
    keras.mixed_precision.set_global_policy("mixed_float16")
    keras.config.set_image_data_format("channels_first")
    with tf.device("/CPU:1"):
        for name in sys.argv[2:]:
            globals()[name](Path(sys.argv[1]))
