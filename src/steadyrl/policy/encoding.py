"""Encodes packed observations as network inputs: standardized features and one-hot vectors."""

import math
from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jax import Array

from steadyrl.numerics.statistics import RunningMoments
from steadyrl.rollout import PackedObservation
from steadyrl.spaces.observations import MIN_IMAGE_SIDE, Field, ObservationLayout

CLIP = 10.0
# A standard deviation below this fraction of a feature's mean is float32 rounding error.
RESOLUTION = 1e-6
MAX_PRETRAINED_COUNT = 100.0  # the weight of pretrained statistics, in rollouts
MAX_POOLED_SIDE = 48  # target for the longer side of a pooled image, in pixels


class Normalizer(NamedTuple):
    """Frozen statistics: features are `(x - mean) * inverse_std`."""

    mean: Array  # [F]
    inverse_std: Array  # [F]


class Encoder:
    """Encodes each field of an observation.

    If `pooled`, images are average-pooled and standardized. Otherwise they keep their size, and
    uint8 images are divided by their upper bound.
    """

    def __init__(self, layout: ObservationLayout, pooled: bool) -> None:
        self.layout = layout
        self.pools = {x: _get_pool_size(x.image) for x in layout.fields if x.image and pooled}
        self.shapes = {x: x.shape for x in layout.fields if x.entity_set is None}  # after pooling
        for field, pool_size in self.pools.items():
            height, width, channels = field.image or (0, 0, 0)
            self.shapes[field] = (-(-height // pool_size), -(-width // pool_size), channels)
        self.columns: dict[Field, slice] = {}  # of each field in the normalizer's arrays
        self.size = 0
        for field, shape in self.shapes.items():
            if field in self.pools or not (field.categorical or (field.image and field.in_bytes)):
                self.columns[field] = slice(self.size, self.size + math.prod(shape))
                self.size += math.prod(shape)
        self.entity_columns: dict[Field, slice] = {}  # all entities of a set share these
        for field in layout.fields:
            if field.entity_set is not None and not field.categorical:
                self.entity_columns[field] = slice(
                    self.size, self.size + math.prod(field.shape[1:])
                )
                self.size += math.prod(field.shape[1:])

    def read_values(self, field: Field, observation: PackedObservation) -> Array:
        """Return the field's unnormalized values, [B, size] float32."""
        values = field.read(observation)
        if field in self.pools:
            values = _average_pool(
                as_image(field, values.reshape(-1, *field.shape)), self.pools[field]
            )
        return jnp.reshape(values, (len(values), -1)).astype(jnp.float32)

    def summarize(
        self, previous: RunningMoments, observation: PackedObservation, valid: Array | None = None
    ) -> RunningMoments:
        """Return the moments of the standardized features of a [B, ...] batch."""
        means = [self.read_values(field, observation) for field in self.columns]
        variances = [jnp.zeros(x.shape[1], jnp.float32) for x in means]
        # Each observation's mean over entities counts as its value, and their spread is added.
        for field in self.entity_columns:
            values = self._read_entities(field, observation)
            presence = self.read_presence(field.entity_set or 0, observation)[..., None]
            count = presence.sum(1)
            mean = (values * presence).sum(1) / jnp.maximum(count, 1)
            batch_mean = (mean * count).sum(0, keepdims=True) / jnp.maximum(count.sum(), 1)
            means.append(jnp.where(count > 0, mean, batch_mean))
            squared_deviation = presence * (values - mean[:, None]) ** 2
            variances.append(squared_deviation.sum((0, 1)) / jnp.maximum(count.sum(), 1))
        moments = previous.summarize(jnp.concatenate(means, -1), valid)
        if not self.entity_columns:
            return moments
        return moments._replace(variance=moments.variance + jnp.concatenate(variances))

    def _read_entities(self, field: Field, observation: PackedObservation) -> Array:
        values = self.read_values(field, observation)
        return values.reshape(len(values), field.shape[0], -1)

    def read_presence(self, set_index: int, observation: PackedObservation) -> Array:
        """Return 1 for each entity of a set and 0 for its padding, [B, E]."""
        count = self.layout.count_entities(observation)[:, set_index : set_index + 1]
        positions = np.arange(self.layout.capacities[set_index], dtype=np.float32)[None]
        return jnp.less(positions, count).astype(jnp.float32)

    def encode_entities(
        self, normalizer: Normalizer | None, values_by_field: dict[Field, Array]
    ) -> Array:
        """Return a set's [B, E, F] features, given the [B, E, size] values of its fields."""
        parts = []
        for field, values in values_by_field.items():
            if field.categorical:
                sizes, starts = (x[: values.shape[2]] for x in field.packed_categories)
                columns = jnp.split(values, len(sizes), 2)
                parts += [
                    (x == np.arange(start, start + size, dtype=np.float32)[None, None]).astype(
                        jnp.float32
                    )
                    for x, size, start in zip(columns, sizes, starts, strict=True)
                ]
                continue
            if normalizer is not None:
                mean, inverse_std = (x[None, None, self.entity_columns[field]] for x in normalizer)
                values = ((values - mean) * inverse_std).clip(-CLIP, CLIP)
            parts.append(values)
        return jnp.concatenate(parts, -1)

    def encode_set(
        self, normalizer: Normalizer | None, set_index: int, observation: PackedObservation
    ) -> Array:
        fields = (field for field in self.layout.fields if field.entity_set == set_index)
        return self.encode_entities(
            normalizer, {x: self._read_entities(x, observation) for x in fields}
        )

    def create_normalizer(self, moments: RunningMoments) -> Normalizer:
        """Create a normalizer. A constant feature maps to 0, because its weights are untrained.

        Each pixel's variance is increased by the image's mean variance. Otherwise a pixel that
        rarely changes would get an extreme value.
        """
        variance = moments.variance
        for field in self.pools:
            columns = self.columns[field]
            variance = variance.at[columns].add(variance[columns].mean())
        inverse_std = moments._replace(variance=variance).compute_inverse_std(RESOLUTION)
        return Normalizer(moments.mean, inverse_std * (variance > 0))

    def adapt_pretrained_moments(
        self, pretrained: RunningMoments, batch: RunningMoments
    ) -> RunningMoments:
        """Return the moments with which fine-tuning starts, given its first `batch`.

        A feature keeps its statistics, and so its meaning to the network, unless they would clip
        it in the new env. The count is capped, so that all statistics go on following that env.
        """
        normalizer = self.create_normalizer(pretrained)
        mean_square = (batch.mean - pretrained.mean) ** 2 + batch.variance
        is_clipped = mean_square * normalizer.inverse_std**2 > CLIP**2
        return RunningMoments(
            jnp.minimum(pretrained.count, MAX_PRETRAINED_COUNT),
            jnp.where(is_clipped, batch.mean, pretrained.mean),
            jnp.where(is_clipped, batch.variance, pretrained.variance),
        )

    def __call__(
        self,
        normalizer: Normalizer | None,
        observation: PackedObservation,
        embedded_fields: Collection[Field] = (),
    ) -> list[Array]:
        """Encode a [B, ...] batch: per field outside a set, features or embedding indices."""
        encoded = []
        for field, shape in self.shapes.items():
            values = self.read_values(field, observation)
            if field.categorical:
                encode = _to_embedding_indices if field in embedded_fields else _to_one_hot
                encoded.append(encode(field, values))
                continue
            if normalizer is not None and field in self.columns:
                mean, inverse_std = (x[None, self.columns[field]] for x in normalizer)
                values = ((values - mean) * inverse_std).clip(-CLIP, CLIP)
            elif field.image and field.in_bytes:
                assert isinstance(field.space, Box)
                values = values * (1 / max(float(field.space.high.max()), 1))
            encoded.append(values.reshape(-1, *shape))
        return encoded


def _get_pool_size(image: tuple[int, int, int]) -> int:
    return min(-(-max(image[:2]) // MAX_POOLED_SIDE), min(image[:2]) // MIN_IMAGE_SIDE)


def _average_pool(image: Array, pool_size: int) -> Array:
    """Average-pool a [B, H, W, C] image over `pool_size` x `pool_size` windows."""
    _, height, width, _ = image.shape
    image = jnp.pad(image, [(0, 0), (0, -height % pool_size), (0, -width % pool_size), (0, 0)])
    strided_slices = [
        image[:, y::pool_size, x::pool_size].astype(jnp.float32)
        for y, x in np.ndindex(pool_size, pool_size)
    ]
    return sum(strided_slices[1:], strided_slices[0]) / pool_size**2


def _to_embedding_indices(field: Field, values: Array) -> Array:
    sizes, starts = field.packed_categories
    return values.astype(jnp.int32) + (np.cumsum(sizes) - sizes - starts).astype(np.int32)[None]


def _to_one_hot(field: Field, values: Array) -> Array:
    one_hots = [
        values[:, column : column + 1] == np.arange(start, start + size, dtype=np.float32)[None]
        for column, (size, start) in enumerate(zip(*field.packed_categories, strict=True))
    ]
    return jnp.concatenate(one_hots, -1).astype(jnp.float32)


def as_image(field: Field, values: Array) -> Array:
    """Convert [B, *field.shape] values to [B, height, width, channels]."""
    assert field.image
    if field.is_channel_first:
        values = jnp.moveaxis(values, -3, -1)
    if len(field.shape) == 4:
        values = values.transpose(0, 2, 3, 1, 4)
    return values.reshape(-1, *field.image)
