"""Small envs with known optimal policies and values."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence


class ToyEnv(gym.Env):
    """Episodes of `length` steps. Subclasses define the observation and the reward."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Discrete(2)
    length, terminates, truncates = 1, True, False

    def __init__(self, **attributes):
        vars(self).update(attributes)
        self.steps = 0

    def get_observation(self):
        return np.array([self.t], np.float32)

    def get_reward(self, action):
        return 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.get_observation(), {}

    def step(self, action):
        reward = self.get_reward(action)
        self.t += 1
        self.steps += 1
        done = self.t >= self.length
        return self.get_observation(), reward, done and self.terminates, done and self.truncates, {}


class CounterEnv(ToyEnv):
    """Observes 0, 1, 2 and finally 3. The reward is 1 per step."""

    length, terminates, truncates = 3, False, True


class SignEnv(ToyEnv):
    """The reward is `unit` for predicting the sign of a signal, observed scaled and shifted."""

    length, unit, scale, shift = 4, 1.0, 1.0, 0.0

    def get_observation(self):
        self.signal = self.np_random.normal()
        return np.array([self.signal * self.scale + self.shift], np.float32)

    def get_reward(self, action):
        return self.unit * (action == (self.signal > 0))


class ArgmaxEnv(ToyEnv):
    """The reward is the selected one of four observed values. Episodes end only by truncation."""

    observation_space, action_space = Box(0, 1, (4,)), Discrete(4)
    length, terminates, truncates = 10, False, True

    def get_observation(self):
        self.action_rewards = self.np_random.random(4, np.float32)
        return self.action_rewards

    def get_reward(self, action):
        return self.action_rewards[action]


class RecallEnv(ToyEnv):
    """Observes a cue at the first step, and is rewarded for repeating it at the last."""

    length = 3

    def get_observation(self):
        if self.t == 0:
            self.cue = self.np_random.integers(2)
        return np.array([2 * self.cue - 1 if self.t == 0 else 0], np.float32)

    def get_reward(self, action):
        return float(self.t == self.length - 1 and action == self.cue)


class ContinuousBanditEnv(ToyEnv):
    action_space = Box(10, 20, (1,))

    def get_reward(self, action):
        return -float((action[0] - 17) ** 2)


class AnySpaceEnv(ToyEnv):
    """Random observations from any space. Asserts that each action is in the action space."""

    length = 5

    def get_observation(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def get_reward(self, action):
        assert self.action_space.contains(action), action
        return self.np_random.normal()


class MaskedEnv(ToyEnv):
    """The reward is the action's index, and an illegal action raises.

    `mask_source` is "method", "info" or "observation". Any other value hides the mask.
    """

    length, mask_source = 5, "method"
    action_space = Discrete(4)

    def __init__(self, **attributes):
        super().__init__(**attributes)
        if self.mask_source == "method":
            self.action_masks = lambda: self.mask
        if self.mask_source == "observation":
            self.observation_space = Dict(
                t=ToyEnv.observation_space, action_mask=Box(0, 1, (4,), np.int8)
            )

    def get_observation(self):
        self.mask = self.np_random.permutation([True, True, False, False]) & (self.t < self.length)
        observation = super().get_observation()
        if self.mask_source == "observation":
            return {"t": observation, "action_mask": self.mask.astype(np.int8)}
        return observation

    def get_reward(self, action):
        if not self.mask[action]:
            raise ValueError(f"illegal action {action}")
        return float(action)

    def get_info(self):
        return {"action_mask": self.mask.astype(np.int8)} if self.mask_source == "info" else {}

    def reset(self, **options):
        return super().reset(**options)[0], self.get_info()

    def step(self, action):
        return *super().step(action)[:4], self.get_info()


class Corner(ToyEnv):
    """A picture with one bright corner, to be named."""

    action_space = Discrete(4)

    def __init__(self, shape=(16, 16, 3)):
        super().__init__()
        self.observation_space = Box(0, 255, shape, np.uint8)

    def get_observation(self):
        self.corner = int(self.np_random.integers(4))
        shape = self.observation_space.shape
        picture = self.np_random.integers(0, 60, shape, np.uint8)
        rows, columns = (slice(8 * half, 8 * half + 8) for half in divmod(self.corner, 2))
        picture[(rows, columns) if shape[0] == 16 else (..., rows, columns)] += 150
        return picture

    def get_reward(self, action):
        return float(action == self.corner)


class FaultyEnv(ToyEnv):
    """Env 2 fails at its step 37, as `fault` specifies. `seeded_envs` is a shared list."""

    observation_space = Box(-np.inf, np.inf, (3,))
    length, fault, seeded_envs = 10, "nan", None

    def reset(self, *, seed=None, options=None):
        if seed:  # the probe's reset has seed 0, and is not counted
            self.seeded_envs.append(self)
        return super().reset(seed=seed)

    def is_fault_active(self, fault):
        return self.fault == fault and self.steps == 37 and self.seeded_envs[2] is self

    def get_observation(self):
        if self.is_fault_active("shape"):
            return np.zeros(1, np.float32)
        return np.array([self.t, np.nan if self.is_fault_active("nan") else 0, 0], np.float32)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.is_fault_active("raise"):
            raise KeyError("raised by the env")
        return observation, np.inf if self.is_fault_active("inf") else reward, *rest


class WorkerFailureEnv(ToyEnv):
    """Works in process `parent_pid`. In any other, writes its pid to a file and fails."""

    def __init__(self, parent_pid, failure_mode):
        super().__init__()
        self.failure_mode = None if os.getpid() == parent_pid else failure_mode
        if self.failure_mode:
            Path("worker.pid").write_text(str(os.getpid()))
        if self.failure_mode == "constructor":
            raise KeyError("raised by the env")

    def get_reward(self, action):
        if self.steps == 20 and self.failure_mode == "raise":
            raise KeyError("raised by the env")
        if self.steps == 20 and self.failure_mode == "exit":
            os._exit(3)
        if self.steps == 20 and self.failure_mode == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return 1.0


class WalkJaxEnv:
    """A deterministic JAX env, so that both runners see identical transitions."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Discrete(3)

    def __init__(self, nan_at=None):
        self.nan_at = nan_at

    def reset(self, key):
        return (0.0, 0), np.zeros(2, np.float32)

    def step(self, key, state, action):
        import jax.numpy as jnp  # workers that import this file should not load JAX

        position, t = state[0] + action - 1, state[1] + 1
        observation = jnp.stack([position, jnp.where(t == (self.nan_at or -1), jnp.nan, t)])
        return (position, t), observation, position, position <= -2, t >= 6


class Catalogue(ToyEnv):
    """Sees one of five items of a large catalogue, and is paid for naming the odd ones."""

    def __init__(self, size=5000):
        super().__init__(observation_space=Discrete(size))

    def get_observation(self):
        self.item = self.observation_space.n - 1 - self.np_random.integers(5)
        return self.item

    def get_reward(self, action):
        return float(action == self.item % 2)


class Reach(gym.Env):
    """A point mass with reward 0 at its goal and -1 elsewhere. Episodes last 10 steps."""

    point = Box(-2, 2, (2,))
    observation_space = gym.spaces.Dict(achieved_goal=point, desired_goal=point)
    action_space, radius = Box(-1, 1, (2,)), 0.05

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, (self.position, self.goal) = 0, self.np_random.uniform(-1, 1, (2, 2)).astype("f")
        return self.get_observation(), {}

    def get_observation(self):
        return {"achieved_goal": self.position.copy(), "desired_goal": self.goal}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) > self.radius)

    def step(self, action):
        self.t, self.position = self.t + 1, (self.position + 0.4 * action).clip(-2, 2)
        reward = self.compute_reward(self.position, self.goal, {})
        return self.get_observation(), reward, False, self.t == 10, {"is_success": reward == 0}


class BitFlipEnv(gym.Env):
    """Flip bits to match the goal (Andrychowicz et al., 2017). Goal functions are unbatched."""

    size = 10
    observation_space = gym.spaces.Dict(
        achieved_goal=gym.spaces.MultiBinary(size), desired_goal=gym.spaces.MultiBinary(size)
    )
    action_space = Discrete(size)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.size), dtype="i1")
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}, {}

    def compute_terminated(self, achieved, desired, info):
        return bool((achieved == desired).all())

    def compute_reward(self, achieved, desired, info):
        return self.compute_terminated(achieved, desired, info) - 1.0

    def step(self, action):
        self.t, self.bits[action] = self.t + 1, 1 - self.bits[action]
        reward = self.compute_reward(self.bits, self.goal, {})
        observation = {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}
        return observation, reward, reward == 0, self.t == self.size, {"success": reward == 0}


class DeepSeaJaxEnv:
    """A JAX env whose only reward follows `depth` consecutive moves to the right."""

    action_space = Discrete(2)

    def __init__(self, depth=20):
        self.depth, self.observation_space = depth, Box(0, depth, (2,))

    def reset(self, key):
        return np.zeros(2, "f"), np.zeros(2, "f")

    def step(self, key, state, action):
        state = (state + 1 + np.array([0, 2]) * (action - 1)).clip(0)
        is_success = state[1] == self.depth
        info = {"column": state[1], "is_success": is_success, "state": state}
        return state, state, 1.0 * is_success, state[0] == self.depth, False, info


class EffortEnv(Reach):
    """`compute_reward` takes a batch, and reads a cost from each step's `info`."""

    def compute_reward(self, achieved, desired, infos):
        efforts = np.array([info["cost"]["effort"] for info in infos])
        return Reach.compute_reward(self, achieved, desired, None) - efforts

    def step(self, action):
        self.t, self.position = self.t + 1, (self.position + 0.4 * action).clip(-2, 2)
        info = {"cost": {"effort": float(self.position[0])}, "label": "text is not stored"}
        reward = Reach.compute_reward(self, self.position, self.goal, None) - info["cost"]["effort"]
        return self.get_observation(), reward, False, self.t == 10, info


class WearEnv(ToyEnv):
    """Each of three steps costs 2, whatever the action. Only the first causes wear."""

    length = 3

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"cost": 2.0, "wear": float(self.t == 1)}


class SixValueEnv(WearEnv):
    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, info.pop("cost"), terminated, truncated, info


class QueueEnv(ToyEnv):
    """Selecting one of up to five jobs earns its value. Action 5 waits. An absent job raises."""

    observation_space = Dict(jobs=Sequence(Dict(value=Box(0, 1, (1,)), is_urgent=Discrete(2))))
    action_space, length, has_mask = Discrete(6), 4, False

    def __init__(self, **attributes):
        super().__init__(**attributes)
        if self.has_mask:
            self.action_masks = lambda: np.append(np.arange(5) < len(self.jobs), True)

    def get_observation(self):
        values = self.np_random.random((self.np_random.integers(6), 1), np.float32)
        self.jobs = tuple({"value": value, "is_urgent": self.t % 2} for value in values)
        return {"jobs": self.jobs}

    def get_reward(self, action):
        return 0.0 if action == 5 else self.jobs[action]["value"][0]
