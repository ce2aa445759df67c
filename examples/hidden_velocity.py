"""Partially observable CartPole: both velocities are hidden, so it needs a recurrent policy.

steadyrl train examples/hidden_velocity.py:make --memory gru --steps 500k
"""

import gymnasium as gym
import numpy as np


def make():
    position_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda observation: observation[::2], position_space
    )
