# The car reaches the flag only by pushing one way for many steps, which white noise never does. SAC's default is pink.
env: MountainCarContinuous-v0
algorithm:
  type: sac
  noise_color: pink
steps: 50000
