# The control for ppo-maze-curiosity.yaml: without the bonus the reward is never found.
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
steps: 100000
