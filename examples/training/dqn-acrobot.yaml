env: Acrobot-v1
model:
  encoder: {type: mlp, hidden: [64, 64], activation: relu}
algorithm:
  type: dqn
  num_envs: 4
  batch_size: 128
  train_every: 128
  updates: 16
  n_step: 3
  replay_size: 50000
  learning_rate: {start: 2e-3, end: 0}
  target_update_every: 256
  epsilon: {start: 1, end: 0.05, steps: 12000}
steps: 100000
