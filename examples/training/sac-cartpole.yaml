# SAC for discrete actions, with its defaults.
env: CartPole-v1
algorithm: sac
steps: 50000
