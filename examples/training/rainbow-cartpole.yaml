# Rainbow: double Q, n-step returns, prioritised replay, and a dueling, distributional, noisy head.
env: CartPole-v1
model:
  preprocessors: [{type: normalize}]
  encoder: {type: mlp, hidden: [64, 64], activation: relu}
  head: {type: q, hidden: [64], dueling: true, noisy: true, sigma0: 0.25, num_atoms: 21, v_min: 0, v_max: 100}
algorithm:
  type: dqn
  num_envs: 4
  batch_size: 128
  train_every: 16
  n_step: 8
  prioritized: {alpha: 0.5, beta: {start: 0.4, end: 1}}
  learning_rate: {start: 2e-3, end: 0}
  target_update_every: 256
  # With the noisy layers as its only exploration, some seeds settle on a poor policy.
  epsilon: {start: 1, end: 0.04, steps: 8000}
steps: 50000
