"""Deduplicated image storage for the replay buffer: one ring buffer of frames per env.

An image is the K frames that end at its position. An image equal to the previous one adds no frame,
a frame stack shifted by one step adds one, and any other image adds K. The overlap is checked by
comparison, so storage is lossless.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

# Capacity beyond one frame per step, for the first image of each episode. If episodes are shorter
# than 8 * K steps, or stacks do not overlap, this is insufficient and the buffer grows.
EXTRA_CAPACITY = 1 / 8


def get_initial_capacity(step_count: int, rollout_length: int, depth: int) -> int:
    """Return the capacity in frames per env. Both images of each step of one rollout always fit."""
    return int(step_count * (1 + EXTRA_CAPACITY)) + 2 * rollout_length * depth


class FrameBuffer(NamedTuple):
    frames: Array  # [N, capacity, frame bytes]
    last_image: Array  # [N, K, frame bytes]
    write_count: Array  # [N] int32, frames written, including the initial all-zero image

    @classmethod
    def create(cls, template: Array, step_count: int, depth: int) -> FrameBuffer:
        """Allocate for `step_count` steps of [T, N, B] images like `template`, with K = `depth`."""
        rollout_length, num_envs, image_size = template.shape
        capacity = get_initial_capacity(step_count, rollout_length, depth)
        frames, last_image = (
            jnp.zeros((num_envs, n, image_size // depth), template.dtype) for n in (capacity, depth)
        )
        return cls(frames, last_image, jnp.full(num_envs, depth, jnp.int32))

    def insert(self, images: Array) -> tuple[FrameBuffer, Array]:
        """Append [N, S, B] images in order. Return the new buffer and their [N, S] positions."""
        num_envs, depth, _ = self.last_image.shape
        stacks = images.reshape(num_envs, -1, *self.last_image.shape[1:])
        previous = jnp.concatenate([self.last_image[:, None], stacks[:, :-1]], 1)
        is_repeated = (stacks == previous).all((2, 3))
        is_shifted = (stacks[:, :, :-1] == previous[:, :, 1:]).all((2, 3))
        added_counts = jnp.where(is_repeated, 0, jnp.where(is_shifted, 1, depth)).astype(jnp.int32)
        positions = self.write_count[:, None] + added_counts.cumsum(1)
        # Duplicate indices are safe: overlapping images write identical bytes.
        frames = self.frames.at[
            jnp.arange(num_envs)[:, None, None], self._get_ring_indices(positions)
        ].set(stacks)
        return FrameBuffer(frames, stacks[:, -1], positions[:, -1]), positions

    def get_images(self, env_index: Array, position: Array) -> Array:
        """Return the images, [B, image bytes], at [B] env indices and positions."""
        return self.frames[env_index[:, None], self._get_ring_indices(position)].reshape(
            len(env_index), -1
        )

    def contains(self, positions: Array) -> Array:
        """Return whether the image at each of [N, C] positions is stored. Position 0 never is."""
        oldest = jnp.maximum(self.write_count - self.frames.shape[1], 0)
        return positions - self.last_image.shape[1] >= oldest[:, None]

    def count_used(self, positions: Array) -> Array:
        """Return the maximum over envs of the frames needed for the images at [N, C] positions."""
        oldest = jnp.where(self.contains(positions), positions, self.write_count[:, None]).min(1)
        return (self.write_count - oldest).max() + self.last_image.shape[1]

    def resize(self, capacity: int) -> FrameBuffer:
        """Return a buffer with the same frames and a larger `capacity`. Runs on the host."""
        env_count, old_capacity, frame_size = self.frames.shape
        frames = np.zeros((env_count, capacity, frame_size), self.frames.dtype)
        for env_index, write_position in enumerate(self.write_count.tolist()):
            positions = np.arange(max(write_position - old_capacity, 0), write_position)
            frames[env_index, positions % capacity] = self.frames[
                env_index, positions % old_capacity
            ]
        return self._replace(frames=frames)  # type: ignore[arg-type]

    def _get_ring_indices(self, positions: Array) -> Array:
        return (
            positions[..., None] + jnp.arange(-self.last_image.shape[1], 0)
        ) % self.frames.shape[1]
