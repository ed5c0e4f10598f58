# Needs --import examples/full_gaussian.py
head: {type: actor_critic, distribution: {type: full_gaussian, min_scale: 0.01}}
