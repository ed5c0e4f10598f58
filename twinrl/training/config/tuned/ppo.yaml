general:
  model:
    preprocessors: [twinrl.normalize]
  algorithm:
    rollout_steps: 256
    batch_size: 128
    gae_lambda: 0.98
    entropy_weight: 0.005
    learning_rate: {type: cosine, start: 1e-3, end: 0}

environments:
  Walker2d: &locomotion
    steps: 1000000
    model:
      head: {box_distribution: {type: twinrl.gaussian, log_std_init: -0.5}}
    algorithm: &locomotion_options
      batch_size: 256
      gae_lambda: 0.95
      entropy_weight: 0
      learning_rate: {start: 6e-4, end: 0}

  # With less noise, some seeds settle on standing still, or on one lunge and a fall.
  Hopper:
    <<: *locomotion
    model:
      head: {box_distribution: {type: twinrl.gaussian, log_std_init: 0}}
    algorithm:
      <<: *locomotion_options
      gamma: 0.993
      entropy_weight: 0.003

  # It never falls, so a short horizon is enough, and gives steadier advantages.
  HalfCheetah:
    <<: *locomotion
    model:
      head: {box_distribution: {type: twinrl.gaussian, log_std_init: -1}}
    algorithm:
      <<: *locomotion_options
      gamma: 0.98
      gae_lambda: 0.92

  # The reward for landing comes hundreds of steps after the descent begins.
  LunarLander:
    steps: 500000
    algorithm:
      batch_size: 256
      gamma: 0.995
      entropy_weight: 0.01
      learning_rate: {start: 1e-3, end: 0}
