"""A job shop whose jobs arrive at random, and three of the usual dispatching rules.

    steadyrl train examples/job_shop.py:JobShop --steps 300k --baseline examples/job_shop.py:wspt

The observation's `queue` is a Sequence, so the policy scores each waiting job with one network.
"""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence

JOB_COUNT, MACHINE_COUNT = 30, 3
MEAN_DURATION, UTILIZATION = 5.0, 0.95
# The columns of each job in the queue.
DURATION, REMAINING_WORK, SLACK, WEIGHT, NEXT_QUEUE_WORK = range(5)


class JobShop(gym.Env):
    """Each job visits every machine once, in its own order, and costs its weight per unit late.

    A step chooses the next job for a free machine that has several waiting.
    """

    observation_space = Dict(
        queue=Sequence(Box(-np.inf, np.inf, (5,)), stack=True), shop=Box(0, np.inf, (2,))
    )
    action_space = Discrete(JOB_COUNT)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng, shape = self.np_random, (JOB_COUNT, MACHINE_COUNT)
        self.routes = rng.permuted(np.broadcast_to(np.arange(MACHINE_COUNT), shape), axis=1)
        self.durations = rng.uniform(1, 2 * MEAN_DURATION - 1, shape)
        self.weights = rng.choice([1.0, 2.0, 4.0], JOB_COUNT)
        # The time from which each job can start its next operation. Five jobs wait at the start.
        self.ready = rng.exponential(MEAN_DURATION / UTILIZATION, JOB_COUNT).cumsum()
        self.ready = np.maximum(self.ready - self.ready[4], 0)
        self.arrivals = self.ready.copy()
        self.due = self.ready + self.durations.sum(1) * rng.uniform(1, 3, JOB_COUNT)
        self.stages, self.free = np.zeros(JOB_COUNT, int), np.zeros(MACHINE_COUNT)
        self.time = self.cost = 0.0
        self.run_until_decision()
        return self.get_observation(), {}

    def step(self, action):
        self.start_job(self.queue[action])
        self.run_until_decision()
        # A late job is charged as time passes, so that the reward follows each decision soon.
        ends = np.where(self.stages == MACHINE_COUNT, self.ready, self.time)
        previous_cost, self.cost = self.cost, self.weights @ np.maximum(ends - self.due, 0)
        return self.get_observation(), previous_cost - self.cost, not len(self.queue), False, {}

    def start_job(self, job):
        stage = self.stages[job]
        self.ready[job] = self.free[self.routes[job, stage]] = (
            self.time + self.durations[job, stage]
        )
        self.stages[job] += 1

    def run_until_decision(self):
        while len(jobs := np.flatnonzero(self.stages < MACHINE_COUNT)):
            machines = self.routes[jobs, self.stages[jobs]]
            starts = np.maximum(self.ready[jobs], self.free[machines])
            self.time = starts.min()
            self.queue = jobs[(starts == self.time) & (machines == machines[starts.argmin()])]
            if len(self.queue) > 1:
                return
            self.start_job(self.queue[0])
        self.queue = jobs

    def get_observation(self):
        jobs, stages = self.queue, self.stages[self.queue]
        active = np.flatnonzero((self.stages < MACHINE_COUNT) & (self.arrivals <= self.time))
        operations = (active, self.stages[active])
        # One more entry, of 0, stands for the machine after a job's last.
        work = np.bincount(self.routes[operations], self.durations[operations], MACHINE_COUNT + 1)
        next_machines = np.insert(self.routes[jobs], MACHINE_COUNT, MACHINE_COUNT, 1)
        remaining = (self.durations[jobs] * (np.arange(MACHINE_COUNT) >= stages[:, None])).sum(1)
        columns = (
            self.durations[jobs, stages],
            remaining,
            self.due[jobs] - self.time - remaining,
            self.weights[jobs],
            work[next_machines[np.arange(len(jobs)), stages + 1]],
        )
        shop = np.float32([len(active), (self.arrivals > self.time).sum()])
        return {"queue": np.stack(columns, 1, dtype=np.float32), "shop": shop}


def wspt(observation):
    """Weighted shortest processing time."""
    queue = observation["queue"]
    return np.argmin(queue[:, DURATION] / queue[:, WEIGHT])


def edd(observation):
    """Earliest due date."""
    queue = observation["queue"]
    return np.argmin(queue[:, SLACK] + queue[:, REMAINING_WORK])


def min_slack(observation):
    return np.argmin(observation["queue"][:, SLACK])
