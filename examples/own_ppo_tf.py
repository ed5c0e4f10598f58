"""PPO in a plain TensorFlow loop of your own, on a twinrl model with an LSTM and action masks."""

import keras
import tensorflow as tf
from own_ppo_rollouts import CLIP, EPOCHS, SPEC, make_envs, rollouts, score

import twinrl

envs = make_envs()
model = twinrl.build(SPEC, envs.single_observation_space, envs.single_action_space, backend="tf")
optimizer = keras.optimizers.Adam(3e-3, epsilon=1e-5)
optimizer.build(model.trainable_variables)


@tf.function
def update(batch):
    with tf.GradientTape() as tape:
        outputs = model(batch["obs"], state=batch["state"], episode_start=batch["start"])
        dist = twinrl.distribution(model, outputs)
        ratio, advantage = tf.exp(dist.log_prob(batch["action"]) - batch["log_prob"]), batch["advantage"]
        gain = tf.minimum(ratio * advantage, tf.clip_by_value(ratio, 1 - CLIP, 1 + CLIP) * advantage)
        loss = tf.reduce_mean(0.5 * (outputs["value"] - batch["target"]) ** 2 - gain - 0.01 * dist.entropy())
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


for batch in rollouts(model, envs, count=30):
    for _ in range(EPOCHS):
        update(batch)

print(f"mean return {score(model):.3f}")
