general:
  model:
    preprocessors: [twinrl.normalize]
    encoder: {type: twinrl.mlp, hidden: [128, 128], activation: relu, init: fan_in_uniform}
  algorithm:
    batch_size: 128
    train_every: 32
    updates: 16
    n_step: 3
    target_update_rate: 0.02
    critic: {hidden: [128, 128], layer_norm: true}
    learning_rate: {start: 1.5e-3, end: 0}

environments:
  # A bonus for entropy pays the lander to hover, so it is kept small.
  LunarLanderContinuous:
    steps: 150000
    algorithm:
      num_envs: 4
      gamma: 0.995
      updates: 12
      n_step: 10
      temperature: 0.3
      target_entropy: -4
      learning_starts: 5000
      replay_size: 60000
