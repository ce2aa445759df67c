"""Small tasks on which the diagnostics are evaluated. No rule was calibrated on them."""

import numpy as np
from doctor_tasks import Task
from gymnasium.spaces import Box, Discrete, MultiDiscrete


class Beam(Task):
    """Tilt a beam to keep a ball near its middle. The episode ends if the ball rolls off."""

    observation_space, action_space, time_limit = Box(-9, 9, (2,)), Box(-1, 1, (1,)), 80

    def reset_state(self):
        self.position, self.speed = self.np_random.uniform(-0.6, 0.6), 0.0

    def get_observation(self):
        return np.array([self.position, self.speed], np.float32)

    def apply_action(self, action):
        self.speed += 0.03 * float(action[0]) + self.np_random.normal(0, 0.004)
        self.position += self.speed
        return 1 - abs(self.position), abs(self.position) > 1


class Shower(Task):
    """Set the hot and the cold tap to reach a target flow and temperature, which lag."""

    observation_space, action_space, time_limit = Box(0, 60, (4,)), Box(0, 10, (2,)), 30

    def reset_state(self):
        self.water, self.target = self.np_random.uniform((6, 25), (12, 45), (2, 2))

    def get_observation(self):
        return np.array([*self.water, *self.target], np.float32)

    def apply_action(self, action):
        flow = action.sum()
        self.water += 0.4 * ((flow, 10 + 50 * action[0] / (flow + 0.1)) - self.water)
        return -np.abs(self.water - self.target) @ (2, 1), False


class Rover(Task):
    """Turn and drive to a beacon, which is seen from the rover's own frame."""

    observation_space, action_space, time_limit = Box(-30, 30, (2,)), Box(-1, 1, (2,)), 40

    def reset_state(self):
        self.beacon = complex(*self.np_random.uniform(-4, 4, 2))

    def get_observation(self):
        return np.array([self.beacon.real, self.beacon.imag], np.float32)

    def apply_action(self, action):
        self.beacon = (self.beacon - 0.5 * float(action[0])) * np.exp(-0.5j * float(action[1]))
        return -abs(self.beacon), False


class Junction(Task):
    """Give the green light to one of two roads. Changing it loses a turn, and waiting costs."""

    observation_space, action_space, time_limit = Box(0, 20, (3,)), Discrete(2), 60

    def reset_state(self):
        self.cars, self.green = np.zeros(2), 0

    def get_observation(self):
        return np.array([*self.cars, self.green], np.float32)

    def apply_action(self, action):
        self.cars[action] -= 2 * (action == self.green)
        self.cars, self.green = self.cars.clip(0, 19) + (self.np_random.random(2) < 0.5), action
        return -self.cars.sum(), False


class Submarine(Task):
    """Sink, drift or rise to follow a layer of cold water, which wanders."""

    observation_space, action_space, time_limit = Box(-99, 99, (2,)), Discrete(3), 60

    def reset_state(self):
        self.offset, self.speed = self.np_random.uniform(-3, 3), 0.0

    def get_observation(self):
        return np.array([self.offset, self.speed], np.float32)

    def apply_action(self, action):
        self.speed = 0.8 * self.speed + 0.2 * (action - 1)
        self.offset += self.speed + self.np_random.normal(0, 0.15)
        return 1 / (1 + self.offset**2), False


class Garden(Task):
    """Water one of three beds each day. They dry at their own rates, and grow when moist."""

    observation_space, action_space, time_limit = Box(0, 9, (3,)), Discrete(3), 40

    def reset_state(self):
        self.moisture = self.np_random.uniform(0, 1, 3)

    def get_observation(self):
        return self.moisture.astype(np.float32)

    def apply_action(self, action):
        self.moisture *= self.np_random.normal((0.6, 0.75, 0.9), 0.02)
        self.moisture[action] += 0.6
        return np.exp(-8 * (self.moisture - 0.8) ** 2).sum(), False


class Cube(Task):
    """Fly through a cube of cells to the opposite corner, which gives the only reward."""

    action_space = Discrete(6)

    def __init__(self, size=6):
        self.size, self.observation_space = size, MultiDiscrete([size] * 3)

    def reset_state(self):
        self.cell = np.zeros(3, int)

    def get_observation(self):
        return self.cell.copy()

    def apply_action(self, action):
        axis, forward = divmod(action, 2)
        self.cell[axis] = min(max(self.cell[axis] + 2 * forward - 1, 0), self.size - 1)
        arrived = bool((self.cell == self.size - 1).all())
        return arrived, arrived


class Stack(Task):
    """Pile up blocks, wait, or bump the table. Only a complete tower is rewarded."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(3)

    def __init__(self, height=12):
        self.height = height

    def reset_state(self):
        self.blocks = 0

    def get_observation(self):
        return np.array([self.blocks / self.height], np.float32)

    def apply_action(self, action):
        self.blocks = (self.blocks // 2, self.blocks, self.blocks + 1)[action]
        return self.blocks == self.height, self.blocks == self.height


class Upstream(Task):
    """Paddle against a current to a jetty, which gives the only reward."""

    observation_space, action_space = Box(0, 1, (1,)), Box(-1, 1, (1,))

    def __init__(self, distance=12):
        self.distance = distance

    def reset_state(self):
        self.position = 0.0

    def get_observation(self):
        return np.array([min(self.position / self.distance, 1)], np.float32)

    def apply_action(self, action):
        self.position = max(self.position + float(action[0]) - 0.4, 0)
        return self.position > self.distance, self.position > self.distance


class UnobservedTask(Task):
    observation_space, time_limit = Discrete(1), 30

    def get_observation(self):
        return 0


class Bakery(UnobservedTask):
    """Bake a loaf, sell one if there is any, or do nothing."""

    action_space = Discrete(3)

    def reset_state(self):
        self.loaves = 0

    def apply_action(self, action):
        sold = action == 1 and self.loaves > 0
        self.loaves += int(action == 0) - int(sold)
        return sold, False


class Stamps(UnobservedTask):
    """Queue at one of five counters. A form needs the stamps of the first three. Time costs."""

    action_space = Discrete(5)

    def reset_state(self):
        self.missing = {0, 1, 2}

    def apply_action(self, action):
        self.missing.discard(action)
        return -1, not self.missing


class Penalties(UnobservedTask):
    """Shoot left, center, right or wide. The keeper dives in the most frequent direction."""

    action_space = Discrete(4)

    def reset_state(self):
        self.shots = np.zeros(4)

    def apply_action(self, action):
        scored = action not in (3, self.shots[:3].argmax())
        self.shots[action] += 1
        return scored, False
