# Only the value tower sees the gust and the clock. The exported policy takes the sensors alone.
imports: asymmetric_task.py
env: GustyDocking-v0
model:
  privileged: [gust, clock]
  encoder: {type: mlp, hidden: [32, 32]}
  value_tower: {encoder: {type: mlp, hidden: [64, 64], activation: relu}}
algorithm:
  type: ppo
  num_envs: 16
  rollout_steps: 40
  batch_size: 160
  epochs: 6
  gamma: 0.9
  learning_rate: {start: 5e-3, end: 0}
steps: 50000
