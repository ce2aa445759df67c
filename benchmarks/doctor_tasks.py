"""Small tasks on which the diagnostic rules were calibrated. None has a reward threshold."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Task(gym.Env):
    """Subclasses define `reset_state`, `get_observation` and `apply_action`.

    `apply_action` returns the reward and whether the episode terminated.
    """

    time_limit = 50

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.reset_state()
        return self.get_observation(), {}

    def step(self, action):
        self.time += 1
        reward, terminated = self.apply_action(action)
        return self.get_observation(), float(reward), terminated, self.time >= self.time_limit, {}


class Catch(Task):
    """Move a paddle under a falling ball: +1 for a catch, -1 for a miss."""

    observation_space, action_space = Box(0, 5, (3,)), Discrete(3)

    def reset_state(self):
        self.ball, self.paddle = int(self.np_random.integers(5)), 2

    def get_observation(self):
        return np.array([self.ball, self.paddle, self.time], np.float32)

    def apply_action(self, action):
        self.paddle = min(max(self.paddle + action - 1, 0), 4)
        landed = self.time == 5
        return landed * (1 if self.paddle == self.ball else -1), landed


class PointMass(Task):
    """Push a mass to the origin of a plane, and stop it there."""

    observation_space, action_space = Box(-np.inf, np.inf, (4,)), Box(-1, 1, (2,))

    def reset_state(self):
        self.position, self.speed = self.np_random.uniform(-1, 1, 2), np.zeros(2)

    def get_observation(self):
        return np.array([*self.position, *self.speed], np.float32)

    def apply_action(self, action):
        self.speed = 0.9 * self.speed + 0.03 * action
        self.position = self.position + self.speed
        return -np.hypot(*self.position), False


class Thermostat(Task):
    """Hold a room at a set temperature against random weather. Costs are in the hundreds."""

    observation_space, action_space = Box(-100, 100, (3,)), Box(0, 5, (1,))

    def reset_state(self):
        self.outside, self.target = self.np_random.uniform((-5, 17), (15, 23)).tolist()
        self.temperature = self.target

    def get_observation(self):
        return np.array([self.temperature, self.outside, self.target], np.float32)

    def apply_action(self, action):
        self.outside += self.np_random.normal(0, 0.3)
        self.temperature += 0.1 * (self.outside - self.temperature) + float(action[0])
        return -abs(self.temperature - self.target), False


class Grid(Task):
    """Cross a grid to its far corner. Only arrival is rewarded, and each step costs `cost`."""

    observation_space, action_space = Box(0, 1, (2,)), Discrete(4)

    def __init__(self, size=6, time_limit=50, cost=0):
        self.size, self.time_limit, self.cost = size, time_limit, cost

    def reset_state(self):
        self.cell = [0, 0]

    def get_observation(self):
        return np.array(self.cell, np.float32) / self.size

    def apply_action(self, action):
        axis, forward = divmod(action, 2)
        self.cell[axis] = min(max(self.cell[axis] + 2 * forward - 1, 0), self.size - 1)
        arrived = min(self.cell) == self.size - 1
        return arrived - self.cost, arrived


class Lock(Task):
    """Press the keys of a code in order. A wrong key resets it. Only completion is rewarded."""

    observation_space, action_space = Box(0, 1, (20,)), Discrete(2)

    def __init__(self, length=16):
        self.code = np.random.default_rng(0).integers(2, size=length).tolist()

    def reset_state(self):
        self.progress = 0

    def get_observation(self):
        return (np.arange(20) == self.progress).astype(np.float32)

    def apply_action(self, action):
        self.progress = self.progress + 1 if action == self.code[self.progress] else 0
        opened = self.progress == len(self.code)
        return opened, opened


class Blind(Task):
    """Follow an unobserved path. A wrong turn has no effect, so no constant action succeeds."""

    observation_space = Box(0, 1, (1,))

    def __init__(self, path="001", reward="cost"):
        self.path, self.reward = [int(turn) for turn in str(path)], reward
        self.action_space = Discrete(max(self.path) + 1)

    def reset_state(self):
        self.progress = 0

    def get_observation(self):
        return np.ones(1, np.float32)

    def apply_action(self, action):
        moved = action == self.path[self.progress]
        self.progress += moved
        arrived = self.progress == len(self.path)
        return {"cost": -1, "progress": moved, "goal": arrived}[self.reward], arrived


class Machine(Task):
    """Run a machine that wears and earns less, or stop to service it. Breakdowns are costly."""

    observation_space, action_space = Box(0, 2, (1,)), Discrete(2)

    def reset_state(self):
        self.wear = 0.0

    def get_observation(self):
        return np.array([self.wear], np.float32)

    def apply_action(self, action):
        if action == 0:
            self.wear += self.np_random.uniform(0, 0.2)
            if self.wear < 1:
                return 10 * (1 - self.wear), False
        self.wear = 0.0
        return -5 if action else -50, False


class Chase(Task):
    """Stay on a target that moves randomly on a ring of 12 cells."""

    observation_space, action_space = Box(-1, 1, (4,)), Discrete(3)

    def reset_state(self):
        self.cells = self.np_random.integers(12, size=2)

    def get_observation(self):
        angles = self.cells * np.pi / 6
        return np.array([*np.cos(angles), *np.sin(angles)], np.float32)

    def apply_action(self, action):
        self.cells = (self.cells + np.array([action - 1, 0])) % 12
        caught = self.cells[0] == self.cells[1]
        self.cells[1] += self.np_random.integers(-1, 2)
        return caught, False


class Steer(Task):
    """Keep a car near the middle of a road that bends. Leaving it ends the episode."""

    observation_space, action_space, time_limit = Box(-9, 9, (3,)), Box(-1, 1, (1,)), 100

    def reset_state(self):
        self.offset, self.heading, self.bend = self.np_random.uniform(-0.3, 0.3, 3).tolist()

    def get_observation(self):
        return np.array([self.offset, self.heading, self.bend], np.float32)

    def apply_action(self, action):
        self.bend = 0.95 * self.bend + self.np_random.normal(0, 0.08)
        self.heading += 0.15 * (float(action[0]) - self.bend)
        self.offset += 0.2 * self.heading
        return 1 - self.offset**2, abs(self.offset) > 1


class Hanoi(Task):
    """Move a tower of discs to the last of three pegs. Each move costs 1, legal or not."""

    action_space = Discrete(6)

    def __init__(self, discs=3, time_limit=50):
        self.discs, self.time_limit = discs, time_limit
        self.observation_space = gym.spaces.MultiDiscrete([3] * discs)

    def reset_state(self):
        self.pegs = [0] * self.discs  # the smallest disc first

    def get_observation(self):
        return np.array(self.pegs)

    def apply_action(self, action):
        source = action // 2
        target = (source + 1 + action % 2) % 3
        if source in self.pegs and target not in self.pegs[: self.pegs.index(source)]:
            self.pegs[self.pegs.index(source)] = int(target)
        return -1, min(self.pegs) == 2


class Corridor(Task):
    """Walk to the far end of a corridor, which gives the only reward."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, length=20):
        self.length, self.time_limit = length, 2 * length

    def reset_state(self):
        self.position = 0

    def get_observation(self):
        return np.array([self.position / self.length], np.float32)

    def apply_action(self, action):
        self.position = max(self.position + 2 * action - 1, 0)
        return self.position == self.length, self.position == self.length


class Aliased(Task):
    """Walk to the middle of five cells. The cells next to it give the same observation."""

    observation_space, action_space = Discrete(4), Discrete(2)

    def reset_state(self):
        self.position = int(self.np_random.choice([0, 4]))

    def get_observation(self):
        return (0, 1, 2, 1, 3)[self.position]

    def apply_action(self, action):
        self.position = min(max(self.position + 2 * action - 1, 0), 4)
        return -1, self.position == 2


class Rival(Task):
    """Play rock-paper-scissors, without observations, against a counter to the last move."""

    observation_space, action_space, time_limit = Discrete(1), Discrete(3), 20

    def reset_state(self):
        self.last = 0

    def get_observation(self):
        return 0

    def apply_action(self, action):
        reply, self.last = (self.last + 1) % 3, action
        return (0, 1, -1)[(action - reply) % 3], False


class Forage(Task):
    """Graze one of three unobserved patches, which grow back slowly. The third is barren."""

    observation_space, action_space, time_limit = Discrete(1), Discrete(3), 20

    def reset_state(self):
        self.grass = np.array([1.0, 1.0, 0.0])

    def get_observation(self):
        return 0

    def apply_action(self, action):
        eaten, self.grass[action] = self.grass[action], 0
        self.grass[:2] = np.minimum(self.grass[:2] + 0.2, 1)
        return eaten, False


class Queues(Task):
    """Serve one of three queues, at which customers arrive at random. Waiting costs."""

    observation_space, action_space = Box(0, 10, (3,)), Discrete(3)

    def reset_state(self):
        self.waiting = np.zeros(3)

    def get_observation(self):
        return self.waiting.astype(np.float32)

    def apply_action(self, action):
        self.waiting[action] = max(self.waiting[action] - 1, 0)
        self.waiting = np.minimum(self.waiting + (self.np_random.random(3) < (0.5, 0.2, 0.1)), 10)
        return -self.waiting.sum(), False


class Dodge(Task):
    """Change lanes to miss what is two steps ahead. A crash ends the episode."""

    observation_space, action_space = Box(0, 2, (3,)), Discrete(3)

    def reset_state(self):
        self.lane, self.ahead = 1, self.np_random.integers(3, size=2).tolist()

    def get_observation(self):
        return np.array([self.lane, *self.ahead], np.float32)

    def apply_action(self, action):
        self.lane = min(max(self.lane + action - 1, 0), 2)
        blocked, self.ahead = self.ahead[0], [self.ahead[1], int(self.np_random.integers(3))]
        return 1, self.lane == blocked


class Flap(Task):
    """Stay between floor and ceiling in gusts of wind; the reward peaks in the middle."""

    observation_space, action_space, time_limit = Box(-2, 2, (2,)), Discrete(2), 100

    def reset_state(self):
        self.height, self.speed = self.np_random.uniform(-0.5, 0.5), 0.0

    def get_observation(self):
        return np.array([self.height, self.speed], np.float32)

    def apply_action(self, action):
        self.speed = 0.9 * self.speed + 0.08 * action - 0.025 + self.np_random.normal(0, 0.01)
        self.height += self.speed
        return 1 - abs(self.height) / 2, abs(self.height) > 1


class Pick(Task):
    """Pick the largest of four numbers, ten times."""

    observation_space, action_space, time_limit = Box(0, 1, (4,)), Discrete(4), 10

    def reset_state(self):
        self.offers = self.np_random.random(4, np.float32)

    def get_observation(self):
        return self.offers

    def apply_action(self, action):
        picked = self.offers[action]
        self.reset_state()
        return picked, False


class Lift(Task):
    """Take a lift to the floor that calls, and open its doors. Then another floor calls."""

    observation_space, action_space = Box(0, 5, (2,)), Discrete(3)

    def reset_state(self):
        self.floor, self.call = self.np_random.integers(6, size=2).tolist()

    def get_observation(self):
        return np.array([self.floor, self.call], np.float32)

    def apply_action(self, action):
        self.floor = min(max(self.floor + action - 1, 0), 5)
        served = action == 1 and self.floor == self.call
        if served:
            self.call = int(self.np_random.integers(6))
        return served, False


class Fishery(Task):
    """Catch up to 30% of a stock that grows back each year, unless it has died out."""

    observation_space, action_space = Box(0, 2, (1,)), Discrete(4)

    def reset_state(self):
        self.stock = self.np_random.uniform(0.3, 1)

    def get_observation(self):
        return np.array([self.stock], np.float32)

    def apply_action(self, action):
        catch = 0.1 * action * self.stock
        growth = self.np_random.normal(0.15, 0.05) * self.stock * (1 - self.stock)
        self.stock += growth - catch
        return 100 * catch, self.stock < 0.1


class Island(Task):
    """Sail to a far island. Every step costs the same until arrival."""

    observation_space, action_space = Box(-60, 60, (2,)), Box(-1, 1, (2,))

    def __init__(self, distance=15):
        self.distance = distance

    def reset_state(self):
        self.position = np.zeros(2)

    def get_observation(self):
        return self.position.astype(np.float32)

    def apply_action(self, action):
        self.position = self.position + action
        return -1, bool(np.hypot(self.position[0] - self.distance, self.position[1]) < 3)


class Errand(Task):
    """Fetch a key from one end of a street, and take it to the door at the other."""

    observation_space, action_space, time_limit = Box(0, 1, (2,)), Discrete(3), 60

    def __init__(self, length=14):
        self.length = length

    def reset_state(self):
        self.position, self.key = self.length // 2, False

    def get_observation(self):
        return np.array([self.position / self.length, self.key], np.float32)

    def apply_action(self, action):
        self.position = min(max(self.position + action - 1, 0), self.length)
        self.key |= self.position == 0
        opened = bool(self.key and self.position == self.length)
        return opened, opened


class Crane(Task):
    """Move a trolley to its mark without leaving the load swinging."""

    observation_space, action_space, time_limit = Box(-99, 99, (4,)), Box(-1, 1, (1,)), 60

    def reset_state(self):
        self.position, self.speed, self.angle, self.spin = self.np_random.uniform(-2, 2), 0, 0, 0

    def get_observation(self):
        return np.array([self.position, self.speed, self.angle, self.spin], np.float32)

    def apply_action(self, action):
        self.speed = 0.8 * self.speed + 0.06 * float(action[0])
        self.spin = 0.95 * self.spin - 0.2 * self.angle - 0.05 * float(action[0])
        self.position, self.angle = self.position + self.speed, self.angle + self.spin
        return -abs(self.position) - abs(self.angle), False


class Dose(Task):
    """Dose a drug to hold its level in the blood near 10. Patients clear it at their own rates."""

    observation_space, action_space, time_limit = Box(0, 99, (2,)), Box(0, 8, (1,)), 30

    def reset_state(self):
        self.level, self.clearance = 0.0, self.np_random.uniform(0.1, 0.4)

    def get_observation(self):
        return np.array([self.level, self.clearance], np.float32)

    def apply_action(self, action):
        self.level *= 1 - self.clearance
        self.level += float(action[0]) * self.np_random.uniform(0.9, 1.1)
        return 1 / (1 + (self.level - 10) ** 2), False


class Valve(Task):
    """Open or close a valve by a notch, or leave it, to hold a boiler's pressure as loads drift."""

    observation_space, action_space, time_limit = Box(-99, 99, (3,)), Discrete(3), 60

    def reset_state(self):
        self.excess, self.opening, self.load = 0.0, 0.0, self.np_random.uniform(-1, 1)

    def get_observation(self):
        return np.array([self.excess, self.opening, self.load], np.float32)

    def apply_action(self, action):
        self.opening = min(max(self.opening + 0.25 * (action - 1), -2), 2)
        self.load += self.np_random.normal(0, 0.05)
        self.excess = 0.8 * self.excess + self.load - self.opening
        return -abs(self.excess), False
