"""A job shop: choose a waiting job, and then a machine that can do it. Importing this file registers JobShop-v0.

    twinrl train examples/training/ppo-job-shop.yaml --out runs/job-shop

The action points at one of the observation's `jobs`. The mask of `machine` is a table with a row for each job, so a
run chooses the two in turn.
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOST_JOBS = 8
FEWEST_JOBS = 4
MACHINES = 3
LONGEST_JOB = 10
HIGHEST_COST = 5


class JobShop(gym.Env):
    """Each step puts one job at the end of a machine's line. A job has a cost for each hour until it is done.

    Each machine takes its own time for a job, and cannot do some jobs at all. An illegal action is an error.
    """

    def __init__(self):
        job = spaces.Dict(
            cost=spaces.Box(1, HIGHEST_COST, (1,)),
            hours=spaces.Box(0, LONGEST_JOB, (MACHINES,)),  # 0 where the machine cannot do it
            done_at=spaces.Box(0, MOST_JOBS * LONGEST_JOB, (MACHINES,)),  # if it came next; likewise
        )
        self.observation_space = spaces.Dict(
            jobs=spaces.Sequence(job, stack=True),
            busy_until=spaces.Box(0, MOST_JOBS * LONGEST_JOB, (MACHINES,)),
            action_mask=spaces.Dict(
                job=spaces.MultiBinary(MOST_JOBS),
                machine=spaces.MultiBinary([MOST_JOBS, MACHINES]),
            ),
        )
        self.action_space = spaces.Dict(job=spaces.Discrete(MOST_JOBS), machine=spaces.Discrete(MACHINES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        count = rng.integers(FEWEST_JOBS, MOST_JOBS, endpoint=True)
        can_do = rng.random((count, MACHINES)) < 0.5
        can_do[np.arange(count), rng.integers(MACHINES, size=count)] = True
        self.hours = np.float32(can_do * rng.uniform(1, LONGEST_JOB, (count, MACHINES)))
        self.cost = np.float32(rng.uniform(1, HIGHEST_COST, (count, 1)))
        self.busy_until = np.zeros(MACHINES, np.float32)
        return self._observe(), {}

    def step(self, action):
        job, machine = action["job"], action["machine"]
        if job >= len(self.hours) or not self.hours[job, machine]:
            raise ValueError(f"machine {machine} cannot do job {job}")
        self.busy_until[machine] += self.hours[job, machine]
        reward = -float(self.cost[job, 0] * self.busy_until[machine])
        self.hours = np.delete(self.hours, job, axis=0)
        self.cost = np.delete(self.cost, job, axis=0)
        return self._observe(), reward, len(self.hours) == 0, False, {}

    def _observe(self):
        can_do = np.zeros((MOST_JOBS, MACHINES), np.int8)
        can_do[: len(self.hours)] = self.hours > 0
        done_at = (self.hours > 0) * (self.busy_until + self.hours)
        return {
            "jobs": {"cost": self.cost, "hours": self.hours, "done_at": done_at},
            "busy_until": self.busy_until.copy(),
            "action_mask": {"job": can_do.max(axis=1), "machine": can_do},
        }


gym.register("JobShop-v0", JobShop)
