"""Networks as people write them by hand."""

import keras
import numpy as np
import tensorflow as tf
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

FRAMES = spaces.Box(0, 255, (4, 84, 84), np.uint8)


class Function(nn.Module):
    """`function(self, x)` as a module that holds `layers`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


class KerasFunction(keras.Model):
    """`function(self, x)` as a subclassed model that holds `layers`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def call(self, x):
        return self.function(self, x)


class AtariAgent(nn.Module):
    """One trunk with two heads, and no `forward`."""

    def __init__(self, actions=6):
        super().__init__()
        self.critic = nn.Linear(512, 1)
        self.actor = nn.Linear(512, actions)
        self.network = nn.Sequential(
            nn.Conv2d(4, 32, 8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(64 * 7 * 7, 512),
            nn.ReLU(),
        )

    def get_logits(self, x):
        return self.actor(self.network(x / 255.0))

    def get_value(self, x):
        return self.critic(self.network(x / 255.0))


class RunningNormalizer(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("mean", torch.randn(1, size))
        self.register_buffer("std", torch.rand(1, size) + 0.5)

    def forward(self, x):
        if self.training:
            self.mean += 0.1 * (x.mean(0) - self.mean)
        return (x - self.mean) / (self.std + 1e-2)


class LeggedActor(nn.Module):
    """A normaliser, ELU layers that share one activation module, and a standard deviation as a parameter."""

    def __init__(self, inputs=48, actions=12):
        super().__init__()
        elu = nn.ELU()
        self.std = nn.Parameter(torch.rand(actions) + 0.5)
        self.actor = nn.Sequential(nn.Linear(inputs, 64), elu, nn.Linear(64, 64), elu, nn.Linear(64, actions))
        self.normalizer = RunningNormalizer(inputs)

    def forward(self, obs):
        return self.actor(self.normalizer(obs))


class KerasQNetwork(keras.Model):
    def __init__(self, actions=5):
        super().__init__()
        self.out = keras.layers.Dense(actions)
        self.hidden = keras.layers.Dense(32)
        self.norm = keras.layers.LayerNormalization()
        self.conv = keras.layers.Conv2D(6, 3, strides=2, padding="same", activation="relu")

    def call(self, x):
        x = self.conv(tf.cast(x, tf.float32) / 255.0)
        x = tf.reshape(x, (tf.shape(x)[0], -1))
        return self.out(tf.nn.leaky_relu(self.norm(self.hidden(x))))


def impala_block(channels):
    return Function(
        lambda self, x: x + self.b(F.relu(self.a(F.relu(x)))),
        b=nn.Conv2d(channels, channels, 3, padding=1),
        a=nn.Conv2d(channels, channels, 3, padding=1),
    )


def sample(space, rows=5, seed=1):
    """Return a float32 batch, nested as the space is."""
    space.seed(seed)
    if isinstance(space, spaces.Dict):
        return {key: sample(part, rows, seed + index) for index, (key, part) in enumerate(space.items())}
    return np.float32([space.sample() for _ in range(rows)])


def trained(network, obs=None):
    """Give every weight and statistic a random value, since zeros and ones hide faults. Keras builds on `obs`."""
    rng = np.random.default_rng(0)

    def draw(name, shape, fan_in):
        if "var" in name or "std" in name:
            return rng.uniform(0.5, 1.5, shape)
        return rng.standard_normal(shape) * (fan_in**-0.5 if len(shape) > 1 else 0.5)

    if isinstance(network, nn.Module):
        for name, x in network.state_dict().items():
            if x.is_floating_point():
                x.copy_(torch.tensor(draw(name, tuple(x.shape), np.prod(x.shape[1:]))))
        return network
    network(obs)
    for x in network.weights:
        if "float" in x.dtype:
            x.assign(draw(x.name, tuple(x.shape), np.prod(x.shape[:-1])))
    return network


def output(network, obs):
    """Return what a network, or a method of one, gives in evaluation mode."""
    module = getattr(network, "__self__", network)
    if not isinstance(module, nn.Module):
        return np.array(network(obs))
    module.eval()
    tensors = {k: torch.tensor(x) for k, x in obs.items()} if isinstance(obs, dict) else torch.tensor(obs)
    return network(tensors).detach().numpy()
