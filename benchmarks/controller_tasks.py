"""Envs and controllers for controllers.py."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from gymnasium.envs.box2d.lunar_lander import heuristic
from gymnasium.spaces import Discrete

# Safety-Gymnasium's thresholds for the v1 velocity tasks, in m/s.
SPEED_LIMITS = {"Hopper-v5": 0.7402, "HalfCheetah-v5": 3.2096}


class _DiscreteLander:
    """All that Gymnasium's heuristic reads of its env."""

    continuous = False
    unwrapped = property(lambda self: self)


def land(observation):
    return heuristic(_DiscreteLander(), observation)


def push(observation):
    """A script for FetchPush: move behind the block, descend, and push it toward the goal."""
    gripper, block = observation["observation"][:3], observation["achieved_goal"]
    offset = (observation["desired_goal"] - block)[:2]
    distance = np.linalg.norm(offset)
    if distance < 0.015:
        return np.zeros(4)
    direction, relative = offset / distance, (gripper - block)[:2]
    along = relative @ direction
    lateral = np.linalg.norm(relative - along * direction)
    if along < -0.02 and lateral < 0.02 and gripper[2] < block[2] + 0.02:
        target = [*(block[:2] + direction * (min(0.5 * distance, 0.04) - 0.035)), block[2]]
    else:
        is_behind = along < -0.045
        target = [*(block[:2] - 0.065 * direction), block[2] + (0 if is_behind else 0.07)]
        if not is_behind and gripper[2] < block[2] + 0.04 and np.linalg.norm(relative) < 0.08:
            target[:2] = gripper[:2]
    return np.append(20 * (target - gripper), 0).clip(-1, 1)


class SinglePushEnv:
    """EnvPool's FetchPush, without its batch axis."""

    def reset(self, seed):
        import envpool

        self.envs = envpool.make_gymnasium("FetchPush-v4", seed=seed)
        return get_first_row(self.envs.reset())

    def step(self, action):
        return get_first_row(self.envs.step(action[None]))


def get_first_row(results):
    return jax.tree.map(lambda x: x[0], results)


class SpeedCost(gym.Wrapper):
    """Costs 1 in each step above the speed limit, as in Safety-Gymnasium's velocity tasks."""

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": float(info["x_velocity"] > SPEED_LIMITS[self.spec.id])}


class TabularTask:
    """A random constrained MDP in which better actions cost more, with a known optimum."""

    state_count, action_count, length = 30, 4, 50
    observation_space, action_space = Discrete(state_count), Discrete(action_count)

    def __init__(self, cost_scale=1.0, instance=0):
        rng, shape = np.random.default_rng(instance), (self.state_count, self.action_count)
        self.transitions = rng.dirichlet(np.full(self.state_count, 0.2), shape)
        self.rewards = rng.random(shape)
        self.costs = cost_scale * (self.rewards + rng.random(shape)) ** 2 / 4
        self.limit = cost_scale * 12

    def reset(self, key):
        state = jax.random.randint(key, (), 0, self.state_count)
        return (state, 0), state

    def step(self, key, state, action):
        index, t = (state[0], action), state[1] + 1
        state = jax.random.categorical(key, jnp.log(self.transitions)[index])
        reward, cost = (jnp.asarray(table)[index] for table in (self.rewards, self.costs))
        return (state, t), state, reward, False, t == self.length, {"cost": cost}

    def evaluate_exactly(self, actions):
        """Return the expected return and cost of taking `actions[state]`."""
        index, occupancy = (np.arange(self.state_count), actions), 0.0
        distribution = np.full(self.state_count, 1 / self.state_count)
        for _ in range(self.length):
            occupancy = occupancy + distribution
            distribution = distribution @ self.transitions[index]
        return occupancy @ self.rewards[index], occupancy @ self.costs[index]

    def solve(self):
        """Return the optimal return, by a linear program over the occupancy at each step."""
        states, length = self.state_count, self.length
        outflow = np.kron(np.eye(length * states), np.ones(self.action_count))
        inflow = np.kron(np.eye(length, k=-1), self.transitions.reshape(-1, states).T)
        start = np.append(np.full(states, 1 / states), np.zeros((length - 1) * states))
        rewards, costs = (np.tile(table.ravel(), length) for table in (self.rewards, self.costs))
        return -scipy.optimize.linprog(
            -rewards, [costs / self.limit], [1], outflow - inflow, start
        ).fun
