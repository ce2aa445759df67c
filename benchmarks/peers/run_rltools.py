"""Runs one measurement of RLtools' PPO on Gymnasium's Pendulum, and prints the result as JSON.

Usage, by speed.py: python run_rltools.py FUNCTION JSON_KWARGS
"""

import json
import sys
import time

import gymnasium as gym
import numpy as np
from rltools import PPO


def measure_seconds_to_target(seed, **settings):
    """Return the training time until the last 20 episodes average -200, excluding compilation."""
    returns = []

    class RecordingWrapper(gym.Wrapper):
        """Records returns and rescales RLtools' [-1, 1] actions, faster than two wrappers."""

        action_space = gym.spaces.Box(-1, 1, (1,))

        def reset(self, **options):
            self.episode_return = 0.0
            return self.env.reset(**options)

        def step(self, action):
            result = self.env.step(2 * np.asarray(action))
            self.episode_return += result[1]
            if result[3]:
                returns.append(self.episode_return)
            return result

    def make_env():
        env = RecordingWrapper(gym.make("Pendulum-v1", disable_env_checker=True))
        env.reset(seed=next(seeds))
        return env

    seeds = iter(range(1000 * seed, 1000 * seed + 1000))
    options = {"enable_evaluation": False, "EPISODE_STEP_LIMIT": 200, "TOTAL_STEP_LIMIT": 10**6}
    state = PPO(make_env, **options, **settings).State(seed)
    start_time = time.perf_counter()
    while not state.step() and (len(returns) < 20 or np.mean(returns[-20:]) < -200):
        pass
    return time.perf_counter() - start_time


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
