"""PPO in a plain Flax and Optax loop of your own, on a twinrl model with an LSTM and action masks."""

import optax
from flax import nnx
from jax import numpy as jnp
from own_ppo_rollouts import CLIP, EPOCHS, SPEC, make_envs, rollouts, score

import twinrl

envs = make_envs()
model = twinrl.build(SPEC, envs.single_observation_space, envs.single_action_space, backend="jax")
optimizer = nnx.Optimizer(model, optax.adam(3e-3, eps=1e-5), wrt=nnx.Param)


def loss(model, batch):
    outputs = model(batch["obs"], state=batch["state"], episode_start=batch["start"])
    dist = twinrl.distribution(model, outputs)
    ratio = jnp.exp(dist.log_prob(batch["action"]) - batch["log_prob"])
    gain = jnp.minimum(ratio * batch["advantage"], ratio.clip(1 - CLIP, 1 + CLIP) * batch["advantage"])
    return jnp.mean(0.5 * (outputs["value"] - batch["target"]) ** 2 - gain - 0.01 * dist.entropy())


@nnx.jit
def step(model, optimizer, batch):
    optimizer.update(model, nnx.grad(loss)(model, batch))


for batch in rollouts(model, envs, count=30):
    for _ in range(EPOCHS):
        step(model, optimizer, batch)

print(f"mean return {score(model):.3f}")
