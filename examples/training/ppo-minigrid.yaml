# From pixels: the agent's view is rendered as a 28x28 colour image. Needs: pip install minigrid
env:
  id: MiniGrid-Empty-8x8-v0
  wrappers:
    - {type: "minigrid.wrappers:RGBImgPartialObsWrapper", tile_size: 4}
    - minigrid.wrappers:ImgObsWrapper
model:
  encoder: {type: cnn, filters: [[16, 4, 4], [16, 3, 2]], padding: valid, hidden: [64], activation: relu}
  value_tower: separate
algorithm:
  type: ppo
  num_envs: 8
  rollout_steps: 64
  batch_size: 128
  epochs: 4
  gamma: 0.9
  gae_lambda: 0.8
  entropy_weight: 0.03
  learning_rate: {start: 1e-3, end: 0}
steps: 25000
