"""The envs of the runs in fixtures/. Those runs record these names, so never change either."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class SignalEnv(gym.Env):
    """Ten steps. The reward is 1 for the action that gives the sign of a signal."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def get_observation(self):
        return np.float32([self.signal])

    def get_reward(self, action):
        return float(np.sum(action) == (self.signal > 0))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count, self.signal = 0, self.np_random.uniform(-1, 1)
        return self.get_observation(), {}

    def step(self, action):
        reward = self.get_reward(action)
        self.step_count, self.signal = self.step_count + 1, self.np_random.uniform(-1, 1)
        return self.get_observation(), reward, False, self.step_count == 10, {}


class SilentEnv(SignalEnv):
    """Its reward is always 0, which keeps the intrinsic reward on."""

    def get_reward(self, action):
        return 0.0


class HalfBoundedEnv(SignalEnv):
    """An action with no upper bound, and a time limit that is reported as a termination."""

    action_space = spaces.Box(0, np.inf, (1,))

    def get_reward(self, action):
        return -abs(float(action[0]) - 5 - self.signal)

    def step(self, action):
        observation, reward, _, is_last_step, info = super().step(action)
        return observation, reward, is_last_step, False, info


class TextEnv(SignalEnv):
    observation_space = spaces.Text(10)

    def get_observation(self):
        return "go up" if self.signal > 0 else "go down"


class ChannelFirstEnv(SignalEnv):
    observation_space = spaces.Box(0, 255, (3, 8, 8), np.uint8)

    def get_observation(self):
        return np.full((3, 8, 8), 127 + 100 * self.signal).astype(np.uint8)


class GrayscaleEnv(SignalEnv):
    observation_space = spaces.Box(0, 255, (16, 16), np.uint8)

    def get_observation(self):
        return np.full((16, 16), 127 + 100 * self.signal).astype(np.uint8)


class MaskedIntegerEnv(SignalEnv):
    observation_space = spaces.Dict(
        signal=SignalEnv.observation_space, action_mask=spaces.MultiBinary(3)
    )
    action_space = spaces.Box(0, 2, (1,), np.int32)

    def get_observation(self):
        return {"signal": super().get_observation(), "action_mask": np.int8([1, 1, 0])}


class GoalEnv(SignalEnv):
    observation_space = spaces.Dict(
        achieved_goal=SignalEnv.observation_space, desired_goal=SignalEnv.observation_space
    )

    def get_observation(self):
        return {"achieved_goal": np.float32([self.signal]), "desired_goal": np.float32([0.5])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (abs(achieved_goal - desired_goal).sum(-1) > 0.2)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.compute_reward(*observation.values(), {}), *rest


def make_clipped_env():
    return gym.wrappers.ClipReward(SignalEnv(), 0, 0.5)


def make_channel_first_stack():
    return gym.wrappers.FrameStackObservation(ChannelFirstEnv(), 2)


def make_grayscale_stack():
    return gym.wrappers.FrameStackObservation(GrayscaleEnv(), 2)


class CostlyQueueEnv(SignalEnv):
    observation_space = spaces.Sequence(spaces.Box(-np.inf, np.inf, (1,)), stack=True)
    action_space = spaces.Discrete(6)

    def get_observation(self):
        return np.float32([[self.signal], [0.5], [-self.signal]])[: 2 + (self.signal > 0)]

    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info | {"cost": float(action)}


def take_first(observation):
    return 0
