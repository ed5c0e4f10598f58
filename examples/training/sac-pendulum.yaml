env: Pendulum-v1
model:
  encoder: {type: mlp, hidden: [64, 64], activation: relu}
algorithm:
  type: sac
  num_envs: 4
  batch_size: 128
  train_every: 32
  updates: 8
  n_step: 3
  gamma: 0.98
  critic: {hidden: [64, 64]}
  learning_rate: {start: 3e-3, end: 3e-4}
  target_update_rate: 0.02
steps: 20000
