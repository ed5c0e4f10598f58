# MiniGrid: the image gets convolutions, the direction is one-hot, and the mission's text is left out.
encoder:
  type: multi_input
  inputs:
    mission: ignore
    # The cells hold small codes, not pixel values, so they are not divided by 255.
    image: {type: cnn, filters: [[16, 2, 1], [32, 2, 1], [64, 2, 1]], scale_images: false}
  hidden: [64]
