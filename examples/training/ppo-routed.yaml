# Two CartPoles whose actions are swapped. The encoder ignores the task, so only the routes can tell them apart.
imports: tasks.py
env: TwoWayCartPole-v0
model:
  encoder:
    type: multi_input
    inputs: {state: {type: mlp, hidden: [64], activation: tanh}, task: ignore}
    hidden: []
  head:
    type: routed
    tag: {key: task}
    routes:
      0: {type: actor_critic, hidden: [32]}
      1: {type: actor_critic, hidden: [32]}
  value_tower: separate
algorithm:
  type: ppo
  num_envs: 16
  rollout_steps: 64
  batch_size: 256
  epochs: 6
  gamma: 0.98
  learning_rate: {start: 2e-3, end: 0}
steps: 80000
