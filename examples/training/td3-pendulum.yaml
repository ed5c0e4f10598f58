# TD3 with its defaults.
env: Pendulum-v1
algorithm: td3
steps: 20000
