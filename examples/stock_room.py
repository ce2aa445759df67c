"""An env in unnormalized units, with a Dict observation and an action mask. It needs no wrapper.

steadyrl train examples/stock_room.py:StockRoom --env-kwargs shelf=400
python examples/stock_room.py
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class StockRoom(gym.Env):
    """Each day a bakery orders 0 to 5 crates, which must fit on its shelf. Reward is in cents."""

    LOAVES_PER_CRATE, EPISODE_DAYS = 50, 28
    MEAN_DEMAND = (60, 60, 70, 80, 120, 200, 30)  # loaves, by weekday

    def __init__(self, shelf=300):
        self.shelf = shelf
        self.action_space = spaces.Discrete(6)
        self.observation_space = spaces.Dict(
            loaves=spaces.Box(0, shelf, (1,), np.int64), weekday=spaces.Discrete(7)
        )

    def action_masks(self):
        return self.loaves + self.LOAVES_PER_CRATE * np.arange(6) <= self.shelf

    def get_observation(self):
        return {"loaves": np.array([self.loaves]), "weekday": self.day % 7}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.loaves = 0, 0
        return self.get_observation(), {}

    def step(self, action):
        if not self.action_masks()[action]:
            raise ValueError(f"action={action} exceeds the shelf capacity, shelf={self.shelf}")
        self.loaves += self.LOAVES_PER_CRATE * action
        loaves_sold = min(self.loaves, self.np_random.poisson(self.MEAN_DEMAND[self.day % 7]))
        self.loaves = (self.loaves - loaves_sold) // 2  # half of the unsold loaves expire
        self.day += 1
        profit = 300.0 * loaves_sold - 150.0 * self.LOAVES_PER_CRATE * action
        return self.get_observation(), profit, False, self.day == self.EPISODE_DAYS, {}


if __name__ == "__main__":
    import steadyrl

    run = steadyrl.train(StockRoom, steps=30_000)
    policy, env = steadyrl.load(run.path), StockRoom()
    observation, _ = env.reset(seed=0)
    for _ in range(7):
        action = policy.act(observation, mask=env.action_masks())
        print(f"day {env.day}: {env.loaves} loaves on the shelf, order {action} crates")
        observation, *_ = env.step(action)
    print(f"profit in four weeks: {run.eval_return:.0f}")
