# The Nature convolutions under a Q head with every option on (Hessel et al., 2018, with layer norm added).
encoder: {type: cnn, filters: [[32, 8, 4], [64, 4, 2], [64, 3, 1]]}
head: {type: q, hidden: [512], dueling: true, num_atoms: 51, v_min: -10, v_max: 10, noisy: true, layer_norm: true}
