# Taxi gives info["action_mask"], which is used for acting, exploring and the targets.
# Add --env Taxi-v3 on Gymnasium 1.2, which has no v4.
env: Taxi-v4
model:
  encoder: {type: mlp, hidden: [64], activation: relu}
algorithm:
  type: dqn
  num_envs: 16
  batch_size: 128
  train_every: 256
  updates: 8
  n_step: 1
  gamma: 0.95
  learning_rate: {start: 5e-3, end: 0}
  target_update_every: 512
  epsilon: {start: 1, end: 0.05, fraction: 0.5}
evaluation: {every: 50000, episodes: 20}
steps: 150000
