# CartPole with the velocities hidden, and a memory of one's own to infer them.
imports: [tasks.py, ../min_gru.py]
env: CartPoleNoVelocity-v0
model:
  preprocessors: [{type: normalize}]
  encoder: {type: mlp, hidden: [32], activation: tanh}
  memory: {type: min_gru, size: 32, layers: 2, prev_actions: 1}
  head: {type: actor_critic, hidden: [32]}
  value_tower: separate
algorithm:
  type: ppo
  num_envs: 16
  rollout_steps: 64
  sequence_length: 16
  batch_size: 256
  epochs: 4
  gamma: 0.98
  entropy_weight: 0.003
  learning_rate: {start: 3e-3, end: 0}
steps: 120000
