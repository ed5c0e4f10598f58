# By algorithm, and by a task's id without its version. A task that gives only `steps` is best with the defaults.
ppo:
  Walker2d: &locomotion
    steps: 1000000
    model:
      head: {box_distribution: {type: twinrl.gaussian, log_std_init: -0.5}}
    algorithm: &locomotion_options
      learning_rate: {start: 6e-4, end: 0}
      gamma: 0.99
      entropy_weight: 0

  # It never falls, so a short horizon is enough, and gives steadier advantages.
  HalfCheetah:
    <<: *locomotion
    model:
      head: {box_distribution: {type: twinrl.gaussian, log_std_init: -1}}
    algorithm:
      <<: *locomotion_options
      gamma: 0.98
      gae_lambda: 0.92

  Hopper: {steps: 1000000}
  LunarLander: {steps: 500000}

dqn:
  LunarLander: {steps: 100000}
  MountainCar: {steps: 120000}

sac:
  LunarLanderContinuous: {steps: 200000}

td3:
  LunarLanderContinuous: {steps: 150000}
