# The large network of Espeholt et al. (2018). For its recurrent form, add:
# memory: {type: lstm, size: 256, prev_actions: 1, prev_rewards: 1}
encoder:
  type: stack
  layers:
    - &conv16 {type: conv2d, channels: 16, kernel: 3, padding: same, init: lecun_normal}
    - &pool {type: max_pool, kernel: 3, stride: 2, padding: same}
    - &block16 {type: residual, layers: [relu, *conv16, relu, *conv16]}
    - *block16
    - &conv32 {type: conv2d, channels: 32, kernel: 3, padding: same, init: lecun_normal}
    - *pool
    - &block32 {type: residual, layers: [relu, *conv32, relu, *conv32]}
    - *block32
    - *conv32
    - *pool
    - *block32
    - *block32
    - relu
    - {type: dense, units: 256, activation: relu, init: lecun_normal}
