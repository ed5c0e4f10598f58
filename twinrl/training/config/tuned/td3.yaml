general:
  model:
    encoder: {type: twinrl.mlp, hidden: [128, 128], activation: relu, init: fan_in_uniform}
  algorithm:
    batch_size: 128
    train_every: 32
    updates: 16
    n_step: 3
    policy_delay: 1
    target_noise: 0.1
    target_update_rate: 0.02
    critic: {hidden: [128, 128]}
    learning_rate: {start: 7e-4, end: 0}
    action_noise: {std: {start: 0.5, end: 0.2}}

environments:
  # With fewer steps in a return, the lander learns to hover and stays there.
  LunarLanderContinuous:
    steps: 150000
    algorithm:
      num_envs: 4
      updates: 14
      n_step: 10
      learning_starts: 10000
