# An image, a mask and a task tag; attention over past steps and two previous actions; one Rainbow head a task.
#   twinrl parity examples/specs/everything.yaml --env Chores-v0 --import examples/chores.py
encoder: {type: multi_input, hidden: [64]}
mask_key: legal
memory: {type: gtrxl, size: 32, heads: 2, window: 4, prev_actions: 2}
head:
  type: routed
  tag: {key: task}
  routes:
    0: &rainbow {type: q, hidden: [32], dueling: true, noisy: true, num_atoms: 51}
    1: *rainbow
