"""The benchmark's networks as a Flax user would write them, and a timed pass through any model."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import numpy as jnp


class ActorCritic(nnx.Module):
    def __init__(self, body: list[Callable[[Any], Any]], width: int, actions: int) -> None:
        self.body = nnx.Sequential(*body)
        self.policy = _linear(width, actions)
        self.value = _linear(width, 1)

    def __call__(self, observation: jax.Array) -> dict[str, jax.Array]:
        features = self.body(observation)
        return {"dist_inputs": self.policy(features), "value": self.value(features)[..., 0]}


class Critics(nnx.Module):
    def __init__(self, members: list[nnx.Module]) -> None:
        self.members = nnx.List(members)

    def __call__(self, observation: jax.Array, action: jax.Array) -> dict[str, jax.Array]:
        pair = jnp.concatenate([observation, action], -1)
        return {"action_values": jnp.concatenate([critic(pair) for critic in self.members], -1)}


def _linear(inputs: int, outputs: int) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, rngs=nnx.Rngs(0))


def critics(count: int, inputs: int, actions: int, width: int) -> nnx.Module:
    def critic() -> nnx.Module:
        hidden = [_linear(inputs + actions, width), nnx.relu, _linear(width, width), nnx.relu]
        return nnx.Sequential(*hidden, _linear(width, 1))

    return Critics([critic() for _ in range(count)])


def mlp(inputs: int, width: int, actions: int) -> nnx.Module:
    return ActorCritic([_linear(inputs, width), nnx.tanh, _linear(width, width), nnx.tanh], width, actions)


def nature(actions: int) -> nnx.Module:
    body = [lambda images: images / 255]
    for inputs, channels, size, stride in ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
        body += [
            nnx.Conv(inputs, channels, (size, size), stride, padding="VALID", rngs=nnx.Rngs(0)),
            nnx.relu,
        ]
    body += [lambda images: images.reshape(len(images), -1), _linear(7 * 7 * 64, 512), nnx.relu]
    return ActorCritic(body, 512, actions)


class Lstm(nnx.Module):
    def __init__(self, inputs: int, size: int) -> None:
        self.rnn = nnx.RNN(nnx.OptimizedLSTMCell(inputs, size, rngs=nnx.Rngs(0)), rngs=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        zeros = jnp.zeros((len(x), self.rnn.cell.hidden_features))
        return self.rnn(x, initial_carry=(zeros, zeros))


def lstm(inputs: int, width: int, size: int, actions: int) -> nnx.Module:
    return ActorCritic([_linear(inputs, width), nnx.tanh, Lstm(width, size)], size, actions)


def _weights(model: nnx.Module) -> list[jax.Array]:
    return jax.tree.leaves(nnx.state(model, nnx.Param))


def kernel_size(model: nnx.Module) -> int:
    return sum(weight.size for weight in _weights(model) if weight.ndim > 1)


def weight_count(model: nnx.Module) -> int:
    return sum(weight.size for weight in _weights(model))


def _timed(loss: Callable[..., jax.Array], model: nnx.Module, *arrays: np.ndarray) -> Callable[[], Any]:
    tensors = jax.device_put(arrays)
    gradients = nnx.jit(nnx.grad(loss))
    return lambda: jax.block_until_ready(gradients(model, *tensors))


def critic_pass(model: nnx.Module, observation: np.ndarray, action: np.ndarray) -> Callable[[], Any]:
    def loss(model: nnx.Module, observations: jax.Array, actions: jax.Array) -> jax.Array:
        return jnp.mean(model(observations, action=actions)["action_values"] ** 2)

    return _timed(loss, model, observation, action)


def training_pass(model: nnx.Module, observation: np.ndarray) -> Callable[[], Any]:
    def loss(model: nnx.Module, batch: jax.Array) -> jax.Array:
        outputs = model(batch)
        return jnp.mean(outputs["dist_inputs"] ** 2) + jnp.mean(outputs["value"] ** 2)

    return _timed(loss, model, observation)
