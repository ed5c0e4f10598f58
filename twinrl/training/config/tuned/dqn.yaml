general:
  model:
    preprocessors: [twinrl.normalize]
    head: {dueling: true}
  algorithm:
    batch_size: 128
    train_every: 32
    updates: 12
    replay_size: 50000
    target_update_every: 250
    learning_rate: {start: 1e-3, end: 0}
    epsilon: {start: 1, end: 0.05, fraction: 0.12}

environments:
  LunarLander:
    steps: 100000
    model:
      preprocessors: []
    algorithm:
      num_envs: 4

  MountainCar:
    steps: 120000
    algorithm:
      gamma: 0.98
      replay_size: 20000
      target_update_every: 400
      learning_rate: {start: 3e-3, end: 0}
      epsilon: {start: 1, end: 0.03, steps: 10000}
