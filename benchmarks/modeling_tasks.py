"""Small envs that each isolate one way in which hand-written envs differ from benchmarks."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class TerminateAtTimeLimit(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, False, info


def make_terminated_reacher():
    return TerminateAtTimeLimit(gym.make("Reacher-v5"))


class SensorEnv(gym.Env):
    """Twenty steps, then `terminated`. The reward is 1 for the sign of a signal in [-1, 1]."""

    observation_space, action_space, length = Box(-np.inf, np.inf, (1,)), Discrete(2), 20

    def __init__(self, offset=0.0):
        self.offset = offset

    def get_observation(self):
        return np.float32([self.signal + self.offset])

    def get_reward(self, action):
        return float(action == (self.signal > 0))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count, self.signal = 0, self.np_random.uniform(-1, 1)
        return self.get_observation(), {}

    def step(self, action):
        reward = self.get_reward(action)
        self.step_count, self.signal = self.step_count + 1, self.np_random.uniform(-1, 1)
        return self.get_observation(), reward, self.step_count == self.length, False, {}


def make_shifted_sensor():
    return SensorEnv(offset=100.0)


class WideBoundsEnv(SensorEnv):
    action_space = Box(-100, 100, (1,))

    def get_reward(self, action):
        return 1 - abs(float(action[0]) - self.signal)


class HalfBoundedEnv(SensorEnv):
    action_space = Box(0, np.inf, (1,))

    def get_reward(self, action):
        return 1 - abs(float(action[0]) - 50 - 20 * self.signal) / 50


class IntegerActionEnv(SensorEnv):
    action_space = Box(0, 9, (1,), np.int8)

    def get_reward(self, action):
        return 1 - abs(int(action[0]) - (7 if self.signal > 0 else 2)) / 5


class InvestmentEnv(SensorEnv):
    """Action 1 costs 1 at once, and pays 2.5 times the signal's magnitude at the last step."""

    observation_space, length = Box(-np.inf, np.inf, (3,)), 50

    def reset(self, **options):
        self.capital = 0.0
        return super().reset(**options)

    def get_observation(self):
        return np.float32([self.signal, self.step_count, self.capital])

    def get_reward(self, action):
        self.capital += action * 2.5 * abs(self.signal)
        return self.capital * (self.step_count == self.length - 1) - action
