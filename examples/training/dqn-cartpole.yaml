# Double DQN with five-step returns. The rate falls to zero, so that the last model is a settled one.
env: CartPole-v1
model:
  preprocessors: [{type: normalize}]
  encoder: {type: mlp, hidden: [64, 64], activation: relu}
algorithm:
  type: dqn
  num_envs: 4
  batch_size: 128
  train_every: 128
  updates: 16
  n_step: 5
  loss: mse
  learning_rate: {start: 2e-3, end: 0}
  target_update_every: 256
  epsilon: {start: 1, end: 0.04, steps: 8000}
steps: 50000
