"""The benchmark's networks as a Keras user would write them, and a timed pass through any model."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def _actor_critic(observation: Any, body: list[layers.Layer], actions: int) -> keras.Model:
    features = observation
    for layer in body:
        features = layer(features)
    value = keras.ops.squeeze(layers.Dense(1)(features), -1)
    return keras.Model(observation, {"dist_inputs": layers.Dense(actions)(features), "value": value})


class Critics(keras.Model):
    def __init__(self, members: list[keras.Model]) -> None:
        super().__init__()
        self.members = members

    def call(self, observation: tf.Tensor, action: tf.Tensor) -> dict[str, tf.Tensor]:
        pair = tf.concat([observation, action], -1)
        return {"action_values": tf.concat([critic(pair) for critic in self.members], -1)}


def critics(count: int, inputs: int, actions: int, width: int) -> keras.Model:
    def critic() -> keras.Model:
        hidden = [layers.Dense(width, "relu") for _ in range(2)]
        return keras.Sequential([keras.Input((inputs + actions,)), *hidden, layers.Dense(1)])

    return Critics([critic() for _ in range(count)])


def mlp(inputs: int, width: int, actions: int) -> keras.Model:
    return _actor_critic(keras.Input((inputs,)), [layers.Dense(width, "tanh") for _ in range(2)], actions)


def nature(actions: int) -> keras.Model:
    convolutions = [
        layers.Conv2D(*shape, activation="relu") for shape in ((32, 8, 4), (64, 4, 2), (64, 3, 1))
    ]
    body = [layers.Rescaling(1 / 255), *convolutions, layers.Flatten(), layers.Dense(512, "relu")]
    return _actor_critic(keras.Input((84, 84, 4), dtype="uint8"), body, actions)


def lstm(inputs: int, width: int, size: int, actions: int) -> keras.Model:
    body = [layers.Dense(width, "tanh"), layers.LSTM(size, return_sequences=True)]
    return _actor_critic(keras.Input((None, inputs)), body, actions)


def kernel_size(model: keras.Model) -> int:
    return sum(math.prod(weight.shape) for weight in model.trainable_weights if len(weight.shape) > 1)


def weight_count(model: keras.Model) -> int:
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


def critic_pass(model: keras.Model, observation: np.ndarray, action: np.ndarray) -> Callable[[], Any]:
    tensors = tf.constant(observation), tf.constant(action)

    @tf.function
    def gradients(observations: tf.Tensor, actions: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(observations, action=actions)["action_values"]))
        return tape.gradient(loss, model.trainable_weights)

    return lambda: gradients(*tensors)


def training_pass(model: keras.Model, observation: np.ndarray) -> Callable[[], Any]:
    tensor = tf.constant(observation)

    @tf.function
    def gradients(batch: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            outputs = model(batch)
            loss = tf.reduce_mean(tf.square(outputs["dist_inputs"])) + tf.reduce_mean(
                tf.square(outputs["value"])
            )
        return tape.gradient(loss, model.trainable_weights)

    return lambda: gradients(tensor)
