# A maze whose only reward is too far away for a random walk. The bonus for surprise leads there.
imports: tasks.py
env: SparseMaze-v0
model:
  encoder: {type: mlp, hidden: [64], activation: tanh}
  value_tower: separate
algorithm:
  type: ppo
  num_envs: 16
  rollout_steps: 64
  batch_size: 256
  epochs: 4
  gamma: 0.95
  entropy_weight: 0.01
  learning_rate: 3e-3
  curiosity:
    eta: 0.1
    encoder: {type: mlp, hidden: [32], activation: tanh}
    hidden: [64]
    learning_rate: 3e-3
steps: 100000
