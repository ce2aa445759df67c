"""A ring buffer of past rollouts in [N, C, ...] arrays: C steps for each of N envs.

C is a multiple of the rollout length, so a rollout never wraps around.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from steadyrl.algorithms.frame_buffer import FrameBuffer
from steadyrl.numerics.advantages import compute_n_step_return
from steadyrl.numerics.reward_normalization import RewardTransform
from steadyrl.rollout import PackedObservation, Rollout


class Transitions(NamedTuple):
    """A batch of B n-step transitions."""

    observation: PackedObservation  # [B, ...]
    action: Array  # [B, A]
    reward: Array  # [B], discounted sum of normalized rewards
    discount: Array  # [B], multiplies the value of `next_observation`; 0 after termination
    next_observation: PackedObservation  # [B, ...]
    valid: Array | None  # [B]


class ReplayBuffer(NamedTuple):
    """The fields of a `Rollout`, as [N, C, ...] arrays.

    With a `frame_buffer`, an observation's `bytes` hold its [N, C] positions in that buffer.
    """

    observation: PackedObservation
    action: Array
    reward: Array
    terminated: Array
    truncated: Array
    next_observation: PackedObservation
    valid: Array | None
    info: Array | None
    frame_buffer: FrameBuffer | None = None

    def get_observations(
        self, observation: PackedObservation, env_index: Array, time_index: Array
    ) -> PackedObservation:
        rows: PackedObservation = jax.tree.map(lambda x: x[env_index, time_index], observation)
        if self.frame_buffer is None:
            return rows
        return rows._replace(bytes=self.frame_buffer.get_images(env_index, rows.bytes))


def _select_stored_fields(rollout: Rollout, positions: Array | None) -> ReplayBuffer:
    """Select the stored fields of `rollout`, [T, N, ...]. They are read by field name.

    `positions`, [2, T, N], replaces the images of both observations if there is a frame buffer.
    """
    rows = ReplayBuffer(*(getattr(rollout, name) for name in ReplayBuffer._fields[:-1]))
    if positions is None:
        return rows
    return rows._replace(
        observation=rows.observation._replace(bytes=positions[0]),
        next_observation=rows.next_observation._replace(bytes=positions[1]),
    )


def create(template: Rollout, rollout_count: int, frames: int = 0) -> ReplayBuffer:
    """Allocate an empty buffer. `frames` is the frame stack depth, or 0 for no frame buffer."""

    def allocate_array(x: Array) -> Array:
        return jnp.zeros((x.shape[1], rollout_count * x.shape[0], *x.shape[2:]), x.dtype)

    step_count = rollout_count * len(template.reward)
    frame_buffer = (
        FrameBuffer.create(template.observation.bytes, step_count, frames) if frames else None
    )
    positions = jnp.zeros((2, *template.reward.shape), jnp.int32) if frames else None
    buffer: ReplayBuffer = jax.tree.map(allocate_array, _select_stored_fields(template, positions))
    return buffer._replace(frame_buffer=frame_buffer)


def insert(buffer: ReplayBuffer, rollout: Rollout, inserted_count: Array) -> ReplayBuffer:
    """Overwrite the oldest rollout. `inserted_count` is the number of earlier insertions."""
    rollout_length, num_envs = rollout.reward.shape
    start = inserted_count % (buffer.reward.shape[1] // rollout_length) * rollout_length

    def write_array(array: Array, values: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(array, values.swapaxes(0, 1), start, 1)

    if buffer.valid is not None and rollout.valid is None:
        # All true, but computed: for a constant, XLA would copy the whole buffer.
        rollout = rollout._replace(valid=jnp.isfinite(rollout.reward))
    frame_buffer, positions = buffer.frame_buffer, None
    if frame_buffer:
        images = jnp.stack([rollout.observation.bytes, rollout.next_observation.bytes], 1)
        frame_buffer, positions = frame_buffer.insert(
            images.reshape(2 * rollout_length, num_envs, -1).swapaxes(0, 1)
        )
        positions = positions.reshape(num_envs, rollout_length, 2).T
    updated: ReplayBuffer = jax.tree.map(
        write_array, buffer._replace(frame_buffer=None), _select_stored_fields(rollout, positions)
    )
    return updated._replace(frame_buffer=frame_buffer)


def resize(buffer: ReplayBuffer, step_capacity: int, frame_capacity: int) -> ReplayBuffer:
    """Return a replay buffer with the same contents and new capacities. Runs on the host.

    `step_capacity` can change only before the buffer wraps around, and must hold all stored steps.
    The frame capacity never shrinks.
    """
    frame_buffer = buffer.frame_buffer
    if frame_buffer and frame_capacity > frame_buffer.frames.shape[1]:
        # Invalidate overwritten positions, or the larger buffer would appear to contain them.
        positions = np.where(
            frame_buffer.contains(buffer.observation.bytes), buffer.observation.bytes, 0
        )
        buffer = buffer._replace(observation=buffer.observation._replace(bytes=positions))
        frame_buffer = frame_buffer.resize(frame_capacity)

    def resize_array(values: Array) -> Array:
        values = values[:, :step_capacity]
        padding = [(0, 0), (0, step_capacity - values.shape[1])] + [(0, 0)] * (values.ndim - 2)
        return np.pad(values, padding)  # type: ignore[return-value]

    if step_capacity != buffer.reward.shape[1]:
        buffer = jax.tree.map(resize_array, buffer._replace(frame_buffer=None))
    return buffer._replace(frame_buffer=frame_buffer)


def get_cursor(
    buffer: ReplayBuffer, rollout_length: int, inserted_count: Array
) -> tuple[Array, Array]:
    """Return the time index of the newest step and the number of stored steps per env."""
    capacity = buffer.reward.shape[1]
    rollout_capacity = capacity // rollout_length
    return (inserted_count % rollout_capacity * rollout_length - 1) % capacity, jnp.minimum(
        inserted_count, rollout_capacity
    ) * rollout_length


def to_index(uniform: Array, count: Array | int) -> Array:
    """Map uniform samples in [0, 1) to integers in [0, `count`)."""
    return jnp.clip((uniform * count).astype(jnp.int32), 0, jnp.maximum(count - 1, 0))


def get_windows(
    buffer: ReplayBuffer, env_index: Array, age: Array, newest_index: Array, window_length: int
) -> tuple[Array, Array]:
    """Return the time indices and stop flags, [B, window_length], from B start steps.

    `age` is each start step's distance from the newest step. A window stops at the end of an
    episode, at the newest step, and before a step lost to an env crash.
    """
    capacity, offsets = buffer.reward.shape[1], jnp.arange(window_length)[None]
    time_indices = ((newest_index - age)[:, None] + offsets) % capacity
    window = (env_index[:, None], time_indices)
    stop = buffer.terminated[window] | buffer.truncated[window] | (offsets >= age[:, None])
    if buffer.valid is not None and window_length > 1:
        stop |= ~buffer.valid[env_index[:, None], (time_indices + 1) % capacity]
    return time_indices, stop


def sample(
    buffer: ReplayBuffer,
    uniform: Array,
    newest_index: Array,
    filled_count: Array,
    n_step: int,
    gamma: Array | float,
    reward_transform: RewardTransform,
) -> Transitions:
    """Sample one transition per row of `uniform`, [B, 2], which selects the env and the age."""
    num_envs, capacity = buffer.reward.shape
    env_index = to_index(uniform[:, 0], num_envs)
    if buffer.frame_buffer:
        filled_count = buffer.frame_buffer.contains(buffer.observation.bytes).sum(1)[env_index]
    time_indices, stop = get_windows(
        buffer, env_index, to_index(uniform[:, 1], filled_count), newest_index, n_step
    )
    reward, step_counts = compute_n_step_return(
        reward_transform.apply(buffer.reward[env_index[:, None], time_indices]), stop, gamma
    )
    last_index = (time_indices[:, 0] + step_counts - 1) % capacity
    discount = jnp.where(buffer.terminated[env_index, last_index], 0.0, gamma**step_counts)
    return gather_transitions(buffer, env_index, time_indices[:, 0], last_index, reward, discount)


def gather_transitions(
    buffer: ReplayBuffer,
    env_index: Array,
    first_index: Array,
    last_index: Array,
    reward: Array,
    discount: Array,
) -> Transitions:
    return Transitions(
        observation=buffer.get_observations(buffer.observation, env_index, first_index),
        action=buffer.action[env_index, first_index],
        reward=reward,
        discount=discount,
        next_observation=buffer.get_observations(buffer.next_observation, env_index, last_index),
        valid=None if buffer.valid is None else buffer.valid[env_index, first_index],
    )
