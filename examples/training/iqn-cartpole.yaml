# DQN with a head of one's own, which brings its own loss.
imports: ../iqn.py
env: CartPole-v1
model:
  encoder: {type: mlp, hidden: [64], activation: relu}
  head: {type: iqn, samples: 8, cosines: 32, hidden: [64]}
algorithm:
  type: dqn
  num_envs: 4
  train_every: 128
  updates: 32
  replay_size: 50000
  learning_rate: {start: 2e-3, end: 0}
  target_update_every: 256
  epsilon: {start: 1, end: 0.04, steps: 8000}
steps: 50000
