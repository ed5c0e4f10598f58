# twinrl train examples/training/ppo-cartpole.yaml --out runs/ppo-cartpole
env: CartPole-v1
model:
  encoder: {type: mlp, hidden: [64, 64], activation: tanh}
  value_tower: separate
algorithm:
  type: ppo
  num_envs: 8
  rollout_steps: 128
  batch_size: 256
  epochs: 8
  gamma: 0.98
  learning_rate: {start: 1e-3, end: 0}
steps: 100000
