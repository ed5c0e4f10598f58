# Mnih et al. (2015), for stacks of 84x84 frames.
encoder: {type: cnn, filters: [[32, 8, 4], [64, 4, 2], [64, 3, 1]], hidden: [512], activation: relu}
head: {type: q}
