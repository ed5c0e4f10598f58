# Separate 64-64 towers for the policy and the value. Fits CartPole-v1, Pendulum-v1 and Blackjack-v1.
encoder: {type: mlp, hidden: [64, 64], activation: tanh}
value_tower: separate
