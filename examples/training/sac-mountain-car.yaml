# The car reaches the flag only by pushing one way for many steps, which white noise never does.
env: MountainCarContinuous-v0
model:
  preprocessors: [normalize]
  encoder: {type: mlp, hidden: [64, 64], activation: relu, init: fan_in_uniform}
algorithm:
  type: sac
  noise_color: red
  gamma: 0.999
  learning_rate: {start: 1e-3, end: 0}
  temperature: 0.1
  learn_temperature: false
  train_every: 32
  updates: 8
  target_update_rate: 0.02
  critic: {hidden: [64, 64]}
steps: 50000
