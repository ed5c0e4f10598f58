# A policy over candidates that change at every step. The best return is 20, and chance gets 5.8.
imports: pointer_task.py
env: PickNearest-v0
model:
  encoder: {type: mlp, hidden: []}
  head: {type: actor_critic, candidates_key: points, hidden: [64, 64], activation: relu}
algorithm:
  type: ppo
  num_envs: 16
  rollout_steps: 64
  batch_size: 256
  epochs: 6
  gamma: 0  # A choice has no bearing on later steps.
  learning_rate: {start: 3e-3, end: 0}
steps: 60000
