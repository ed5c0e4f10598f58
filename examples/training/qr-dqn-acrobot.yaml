# Dueling double QR-DQN.
env: Acrobot-v1
model:
  encoder: {type: mlp, hidden: [128, 128], activation: relu}
  head: {type: q, quantiles: 10, dueling: true}
algorithm:
  type: dqn
  num_envs: 4
  batch_size: 128
  train_every: 128
  updates: 32
  n_step: 1
  replay_size: 50000
  learning_rate: {start: 2e-3, end: 0}
  target_update_every: 128
  epsilon: {start: 1, end: 0.1, steps: 12000}
steps: 100000
