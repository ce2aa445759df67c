"""Envs that reproduce the failure modes of real simulators.

Unless a class documents otherwise, the optimal return is 20 and a random policy's is 10.
"""

import ctypes
import linecache
import os
import signal
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class CueEnv(gym.Env):
    """The reward is `bonus`, plus `reward_scale` if the action is the first feature's sign."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(2)
    length, reward_scale, bonus, steps = 20, 1.0, 0.0, 0

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def sample_state(self):
        self.x = self.np_random.uniform(-1, 1, 2).astype(np.float32)

    def get_observation(self):
        return self.x

    def get_reward(self, action):
        return self.reward_scale * float(action == (self.x[0] > 0)) + self.bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.sample_state()
        return self.get_observation(), {}

    def step(self, action):
        reward = self.get_reward(action)
        self.t, self.steps = self.t + 1, self.steps + 1
        self.sample_state()
        return self.get_observation(), reward, False, self.t >= self.length, {}


def read_event_log():
    """Return the "open" and "close" events of `LicensedEnv` in all processes, in order."""
    return Path("events.log").read_text().split() if Path("events.log").exists() else []


def count_max_open():
    return max(np.cumsum([1 if event == "open" else -1 for event in read_event_log()]))


class LicensedEnv(CueEnv):
    """At most `seats` instances can be open across processes. `close` can be slow, or raise."""

    seats, close_seconds, close_raises = 1, 0, False
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, **attributes):
        super().__init__(**attributes)
        for index in range(self.seats):
            license_file = Path(f"license-{index}")
            try:
                license_file.touch(exist_ok=False)
            except FileExistsError:
                continue
            self.license_file = license_file
            self.log_event("open")
            return
        raise RuntimeError("no license left")

    def log_event(self, event):
        with Path("events.log").open("a") as file:
            file.write(event + "\n")

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)

    def close(self):
        time.sleep(self.close_seconds)
        self.log_event("close")
        self.license_file.unlink()  # raises if it is closed twice
        if self.close_raises:
            raise OSError("the license server is unreachable")


class SharedStateEnv(CueEnv):
    """All instances in a process share global state, as with a default physics client."""

    def sample_state(self):
        SharedStateEnv.x = self.np_random.uniform(-1, 1, 2).astype(np.float32)


class WindowedEnv(CueEnv):
    """Closing any instance permanently shuts down a shared library."""

    is_shut_down = False

    def step(self, action):
        if WindowedEnv.is_shut_down:
            raise RuntimeError("video system not initialized")
        return super().step(action)

    def close(self):
        WindowedEnv.is_shut_down = True


class HangingEnv(CueEnv):
    """Hangs at step `at`. `how` is "python", "c" (C code that blocks SIGTERM) or "worker"."""

    at, how = 400, "python"

    def step(self, action):
        is_exempt = self.how == "worker" and os.getpid() != os.getsid(0)
        if self.steps == self.at and not is_exempt:
            sleep = ctypes.CDLL(None).sleep if self.how == "c" else time.sleep
            threading.Thread(
                target=self.mark_when_blocked, args=[sys._getframe()], daemon=True
            ).start()
            if self.how == "c":
                signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            sleep(1000)  # the line
        return super().step(action)

    @staticmethod
    def mark_when_blocked(frame):
        """Create the marker file only once `frame` blocks: an earlier signal would be handled."""
        while "sleep(1000)" not in linecache.getline(__file__, frame.f_lineno):
            time.sleep(0.01)
        Path("stuck").touch()


class SlowEvalEnv(CueEnv):
    """Creates a marker file and steps slowly during evaluation, once a checkpoint exists."""

    def reset(self, *, seed=None, options=None):
        self.is_evaluating = (
            bool(seed) and Path("slow").exists() and any(Path().glob("**/checkpoint.*"))
        )
        return super().reset(seed=seed)

    def step(self, action):
        if self.is_evaluating:
            Path("stuck").touch()
            time.sleep(0.5)
        return super().step(action)


class FlakyEnv(CueEnv):
    """Raises at step `at`. If `fatal` is a pid, kills every process but that one instead."""

    at, fatal, delay = 150, False, 0

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        if self.steps == self.at:
            if not self.fatal:
                raise ConnectionError("the simulator dropped the connection")
            if os.getpid() != self.fatal:
                os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class UnevenEnv(CueEnv):
    """Episodes of random length, whose returns depend on every bit of every action."""

    action_space = Box(-1, 1, (2,))

    def reset(self, **options):
        result = super().reset(**options)
        self.length = self.np_random.integers(2, 12)
        return result

    def get_reward(self, action):
        return float(action @ self.x)

    def step(self, action):
        return *super().step(action)[:4], {"last": float(action[0])}


class PrintingEnv(CueEnv):
    def reset(self, **options):
        print("a new episode", flush=True)
        return super().reset(**options)


class DelayedEnv(CueEnv):
    """Sleeps 35 s once in process 1 of a distributed run. `when` is "open", "step" or "score"."""

    when, has_slept = "open", False

    def __init__(self, **attributes):
        super().__init__(**attributes)
        self.sleep_once(self.when == "open")

    def reset(self, *, seed=None, options=None):
        self.sleep_once(
            self.when == "score" and Path("score/checkpoint.safetensors").exists() and seed
        )
        return super().reset(seed=seed)

    def step(self, action):
        self.sleep_once(self.when == "step" and self.steps == 100)
        return super().step(action)

    def sleep_once(self, condition):
        import jax

        if condition and jax.process_index() == 1 and not DelayedEnv.has_slept:
            DelayedEnv.has_slept = True
            time.sleep(35)


class LevelEnv(FlakyEnv):
    at, reward_scale = -1, 0.0

    def raise_level(self, amount):
        self.bonus += amount + 0 * self.t  # `t` exists only after a reset


class FailingOnceEnv(CueEnv):
    """Raises once in `step` or `reset` if a file of that name exists.

    The file holds "True" to select a worker process, or "False" to select the main process.
    """

    def raise_if_requested(self, name):
        is_worker = os.getpid() == os.getsid(0)
        if Path(name).exists() and Path(name).read_text() == str(is_worker):
            Path(name).unlink()
            raise ConnectionError(name)

    def step(self, action):
        self.raise_if_requested("step")
        return super().step(action)

    def reset(self, **options):
        self.raise_if_requested("reset")
        return super().reset(**options)
