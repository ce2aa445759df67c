"""Gymnasium's five classic-control tasks in JAX, with the same constants and time limits."""

import math
from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
from gymnasium.envs.registration import EnvSpec
from jax import Array


class ClassicControlEnv(ABC):
    """Base class. The state is one vector: the task's variables, then the step count."""

    entry_point: str
    time_limit: int
    initial_bounds: tuple[tuple[float, ...], tuple[float, ...]]  # (low, high), sampled uniformly

    def __init__(self, gym_env: gym.Env[Any, Any]) -> None:
        self.observation_space, self.action_space = gym_env.observation_space, gym_env.action_space

    def __eq__(self, other: object) -> bool:
        """These envs have no parameters, so runs on the same task share a compiled program."""
        return type(self) is type(other)

    def __hash__(self) -> int:
        return hash(type(self))

    @abstractmethod
    def apply_dynamics(self, variables: Array, action: Array) -> tuple[list[Array], Any, Any]:
        """Return the next variables, the reward, and whether the episode has terminated."""

    def get_observation(self, variables: Array) -> Array:
        return variables

    def reset(self, key: Array) -> tuple[Array, Array]:
        low, high = (jnp.array(bound) for bound in self.initial_bounds)
        # This generator compiles to one kernel on a CPU, where the default one is a slow loop.
        key = jax.random.wrap_key_data(jnp.tile(jax.random.key_data(key), 2), impl="threefry4x32")
        variables = jax.random.uniform(key, low.shape, minval=low, maxval=high)
        variables = jax.lax.optimization_barrier(variables)  # prevents resampling at each use
        return jnp.append(variables, 0.0), self.get_observation(variables)

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, ...]:
        variables, reward, terminated = self.apply_dynamics(state[:-1], action)
        state = jnp.stack([*variables, state[-1] + 1])
        truncated = state[-1] >= self.time_limit
        return state, self.get_observation(state[:-1]), reward, terminated, truncated


def _wrap_angle(angle: Array) -> Array:
    return angle - math.tau * jnp.round(angle / math.tau)


class CartPole(ClassicControlEnv):
    entry_point, time_limit = "cartpole:CartPoleEnv", 500
    initial_bounds = (-0.05,) * 4, (0.05,) * 4

    def apply_dynamics(self, variables: Array, action: Array) -> tuple[list[Array], Any, Any]:
        x, x_dot, theta, theta_dot = variables
        pole_mass, total_mass, half_length, dt = 0.1, 1.1, 0.5, 0.02
        cos, sin = jnp.cos(theta), jnp.sin(theta)
        force = jnp.where(action == 1, 10.0, -10.0)
        base_acc = (force + pole_mass * half_length * theta_dot**2 * sin) / total_mass
        numerator = 9.8 * sin - cos * base_acc
        theta_acc = numerator / (half_length * (4 / 3 - pole_mass * cos**2 / total_mass))
        x_acc = base_acc - pole_mass * half_length * theta_acc * cos / total_mass
        x, theta = x + dt * x_dot, theta + dt * theta_dot
        terminated = (jnp.abs(x) > 2.4) | (jnp.abs(theta) > math.radians(12))
        return [x, x_dot + dt * x_acc, theta, theta_dot + dt * theta_acc], 1.0, terminated


class Pendulum(ClassicControlEnv):
    entry_point, time_limit = "pendulum:PendulumEnv", 200
    initial_bounds = (-math.pi, -1.0), (math.pi, 1.0)

    def apply_dynamics(self, variables: Array, action: Array) -> tuple[list[Array], Any, Any]:
        angle, angular_velocity = variables
        torque, dt = action[0].clip(-2, 2), 0.05
        cost = _wrap_angle(angle) ** 2 + 0.1 * angular_velocity**2 + 0.001 * torque**2
        angular_velocity = (angular_velocity + (15 * jnp.sin(angle) + 3 * torque) * dt).clip(-8, 8)
        return [angle + angular_velocity * dt, angular_velocity], -cost, False

    def get_observation(self, variables: Array) -> Array:
        angle, angular_velocity = variables
        return jnp.stack([jnp.cos(angle), jnp.sin(angle), angular_velocity])


def _step_car(variables: Array, force: Array, goal: float) -> tuple[list[Array], Array]:
    position, velocity = variables
    velocity = (velocity + force - 0.0025 * jnp.cos(3 * position)).clip(-0.07, 0.07)
    position = (position + velocity).clip(-1.2, 0.6)
    velocity = jnp.where((position <= -1.2) & (velocity < 0), 0.0, velocity)
    return [position, velocity], (position >= goal) & (velocity >= 0)


class MountainCar(ClassicControlEnv):
    entry_point, time_limit = "mountain_car:MountainCarEnv", 200
    initial_bounds = (-0.6, 0.0), (-0.4, 0.0)

    def apply_dynamics(self, variables: Array, action: Array) -> tuple[list[Array], Any, Any]:
        next_variables, terminated = _step_car(variables, (action - 1) * 0.001, goal=0.5)
        return next_variables, -1.0, terminated


class MountainCarContinuous(ClassicControlEnv):
    entry_point, time_limit = "continuous_mountain_car:Continuous_MountainCarEnv", 999
    initial_bounds = MountainCar.initial_bounds

    def apply_dynamics(self, variables: Array, action: Array) -> tuple[list[Array], Any, Any]:
        next_variables, terminated = _step_car(variables, action[0].clip(-1, 1) * 0.0015, goal=0.45)
        return next_variables, 100.0 * terminated - 0.1 * action[0] ** 2, terminated


class Acrobot(ClassicControlEnv):
    entry_point, time_limit = "acrobot:AcrobotEnv", 500
    initial_bounds = (-0.1,) * 4, (0.1,) * 4

    def apply_dynamics(self, variables: Array, action: Array) -> tuple[list[Array], Any, Any]:
        def compute_derivatives(state: Array) -> Array:
            """Sutton and Barto's equations, with unit masses, lengths and inertias.

            `theta` is a joint angle, `omega` its angular velocity and `alpha` its acceleration.
            """
            theta1, theta2, omega1, omega2 = state
            cos, sin = jnp.cos(theta2), jnp.sin(theta2)
            inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
            phi2 = 4.9 * jnp.sin(theta1 + theta2)
            coriolis = (0.5 * omega2 + omega1) * omega2 * sin
            phi1 = 14.7 * jnp.sin(theta1) + phi2 - coriolis
            torque = action - 1 + coupling / inertia * phi1 - phi2
            alpha2 = (torque - 0.5 * omega1**2 * sin) / (1.25 - coupling**2 / inertia)
            alpha1 = -(coupling * alpha2 + phi1) / inertia
            return jnp.stack([omega1, omega2, alpha1, alpha2])

        dt = 0.2  # one fourth-order Runge-Kutta step
        k1 = compute_derivatives(variables)
        k2 = compute_derivatives(variables + dt / 2 * k1)
        k3 = compute_derivatives(variables + dt / 2 * k2)
        k4 = compute_derivatives(variables + dt * k3)
        theta1, theta2, omega1, omega2 = variables + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        theta1, theta2 = _wrap_angle(theta1), _wrap_angle(theta2)
        omega1 = omega1.clip(-4 * math.pi, 4 * math.pi)
        omega2 = omega2.clip(-9 * math.pi, 9 * math.pi)
        terminated = -jnp.cos(theta1) - jnp.cos(theta1 + theta2) > 1
        return [theta1, theta2, omega1, omega2], terminated - 1.0, terminated

    def get_observation(self, variables: Array) -> Array:
        theta1, theta2, *omegas = variables
        cos_sin = [jnp.cos(theta1), jnp.sin(theta1), jnp.cos(theta2), jnp.sin(theta2)]
        return jnp.stack([*cos_sin, *omegas])


ENV_CLASSES: dict[str, type[ClassicControlEnv]] = {
    "CartPole-v1": CartPole,
    "Pendulum-v1": Pendulum,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Acrobot-v1": Acrobot,
}


def find_jax_implementation(spec: EnvSpec, gym_env: gym.Env[Any, Any]) -> ClassicControlEnv | None:
    """Return the JAX implementation if `spec` is Gymnasium's unmodified task, or else None."""
    env_class = ENV_CLASSES.get(spec.id)
    if env_class is None:
        return None
    is_unmodified = (
        spec.entry_point == f"gymnasium.envs.classic_control.{env_class.entry_point}"
        and spec.max_episode_steps == env_class.time_limit
        and not (spec.kwargs or spec.additional_wrappers)
    )
    return env_class(gym_env) if is_unmodified else None
