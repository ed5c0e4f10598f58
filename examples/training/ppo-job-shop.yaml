# Choose a job, and then a machine that can do it. The run finds the mask, and with it the order of the two choices.
imports: ../job_shop.py
env: JobShop-v0
model:
  head: {candidates: {job: jobs}}
algorithm: ppo
steps: 200000
