"""A permutation-equivariant encoder of entity sets (Zaheer et al., 2017), and its pointer outputs.

E is a set's capacity and D the width of an entity's embedding. An encoded set is one [B, E, F + 1]
array, whose last channel is 1 for an entity and 0 for padding.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from steadyrl.policy import layers
from steadyrl.policy.torso import Layers, StandardTorso
from steadyrl.spaces import Spaces
from steadyrl.spaces.actions import MaskLayout
from steadyrl.spaces.entities import list_option_counts
from steadyrl.spaces.observations import Field


class EntityFeatures(NamedTuple):
    """The output of a torso whose actions point at entities."""

    vector: Array  # [..., width], which all other outputs read
    embeddings: tuple[Array, ...]  # [..., E, D] per set


type Features = Any  # an array, or `EntityFeatures`


def get_vector(features: Features) -> Array:
    vector: Array = features.vector if isinstance(features, EntityFeatures) else features
    return vector


def append_to_vector(features: Features, values: Array) -> Features:
    vector = jnp.concatenate([get_vector(features), values], -1)
    return features._replace(vector=vector) if isinstance(features, EntityFeatures) else vector


def get_embedding_size(widths: tuple[int, ...]) -> int:
    return max(max(widths, default=0) // 2, 8)


def count_entity_features(field: Field) -> int:
    """Return the number of inputs that a field gives each entity."""
    return field.feature_count // field.shape[0]


class EntityTorso:
    """Embeds each entity, then applies one residual block per hidden layer.

    Each block also reads the context: the global features, and each set's mean and maximum. Unlike
    attention, that takes time linear in the number of entities.

    Args:
        global_torso: Encodes the fields that belong to no set, without hidden layers.
        returns_embeddings: Whether to return `EntityFeatures`, and not only their vector.
    """

    def __init__(
        self, spaces: Spaces, global_torso: StandardTorso, mlp: layers.MLP, returns_embeddings: bool
    ) -> None:
        layout, self.global_torso = spaces.observations, global_torso
        self.returns_embeddings = returns_embeddings
        self.embedded_fields = global_torso.embedded_fields
        self.block_count = len(mlp.widths)
        self.mlp, size = mlp._replace(widths=mlp.widths[-1:]), get_embedding_size(mlp.widths)
        self.is_counted = [roots[0] in layout.sequence_paths for roots in spaces.entities.sets]
        self.context_size = (
            global_torso.width + sum(self.is_counted) + 2 * size * len(self.is_counted)
        )
        self.width = self.mlp.get_output_width(self.context_size)
        self.entity_shapes: dict[str, tuple[int, ...]] = {}
        self.activations = global_torso.activations + 3 * self.width
        for index, capacity in enumerate(layout.capacities):
            fields = (field for field in layout.fields if field.entity_set == index)
            input_size = sum(map(count_entity_features, fields)) + has_legality(spaces, index)
            self.entity_shapes[f"set{index}.embed"] = (input_size + 1, size)
            self.activations += capacity * (input_size + size)
            for depth, width in enumerate(mlp.widths):
                self.entity_shapes[f"set{index}.block{depth}.input"] = (size + 1, width)
                self.entity_shapes[f"set{index}.block{depth}.context"] = (
                    self.context_size + 1,
                    width,
                )
                self.entity_shapes[f"set{index}.block{depth}.output"] = (width + 1, size)
                self.activations += capacity * 2 * (size + width)
        self.shapes = (
            global_torso.shapes | self.entity_shapes | self.mlp.get_shapes(self.context_size)
        )

    def init(self, rng: np.random.Generator) -> Layers:
        # Layer norm would discard the magnitude of an embedding without a bias.
        params = {
            name: layers.init_orthogonal(rng, shape, 1, name.endswith("embed"))
            for name, shape in self.entity_shapes.items()
        }
        return self.global_torso.init(rng) | params | self.mlp.init(rng, self.context_size)

    def __call__(self, params: Layers, fields: list[Array]) -> Features:
        sets = fields[-len(self.is_counted) :]
        presence = [lax.slice_in_dim(x, x.shape[2] - 1, x.shape[2], axis=2) for x in sets]
        counts = [x.sum(1) for x in presence]  # [B, 1]
        global_features = [jnp.log1p(x) for x in itertools.compress(counts, self.is_counted)]
        if self.global_torso.width:
            global_features.append(self.global_torso(params, fields))
        embeddings = [
            _apply_per_entity(
                params[f"set{index}.embed"], lax.slice_in_dim(x, 0, x.shape[2] - 1, axis=2)
            )
            for index, x in enumerate(sets)
        ]
        for depth in range(self.block_count + 1):
            normalized = [
                layers.layer_norm(x) * y for x, y in zip(embeddings, presence, strict=True)
            ]
            pooled = map(_pool, normalized, counts, strict=True)
            context = jnp.concatenate([*global_features, *itertools.chain(*pooled)], -1)
            for index, x in enumerate(normalized if depth < self.block_count else ()):
                block = f"set{index}.block{depth}"
                hidden = _apply_per_entity(params[f"{block}.input"], x)
                hidden += jnp.expand_dims(
                    layers.apply_dense(params[f"{block}.context"], context), 1
                )
                embeddings[index] += _apply_per_entity(
                    params[f"{block}.output"], jax.nn.relu(hidden)
                )
        vector = self.mlp(params, context)
        return EntityFeatures(vector, tuple(normalized)) if self.returns_embeddings else vector


def _apply_per_entity(layer: Array, x: Array) -> Array:
    output = layers.apply_dense(layer, x.reshape(x.shape[0] * x.shape[1], x.shape[2]))
    return output.reshape(*x.shape[:2], output.shape[1])


def _pool(x: Array, count: Array) -> tuple[Array, Array]:
    """Return the [B, D] mean and maximum of the entities in `x`, whose padding is 0.

    The maximum is at least 0, so that padding and an empty set need no special case.
    """
    return x.sum(1) / jnp.maximum(count, 1), x.max(1, initial=0)


def has_legality(spaces: Spaces, set_index: int) -> bool:
    """Return whether the env's mask adds a feature to a set's entities."""
    return spaces.has_env_mask and any(x.set_index == set_index for x in spaces.entities.pointers)


def split_mask(spaces: Spaces, mask: Array) -> list[Array]:
    """Return [B, options] flags for each discrete element, given a flat [B, M] mask."""
    counts = list_option_counts(spaces.actions.space)
    if spaces.actions.mask_layout != MaskLayout.JOINT:
        return list(lax.split(mask, counts, 1))
    joint, axes = mask.reshape(-1, *counts).astype(jnp.float32), range(1, len(counts) + 1)
    return [joint.max(tuple(x for x in axes if x != axis)) for axis in axes]


def append_flags(
    spaces: Spaces, set_index: int, features: Array, presence: Array, masks: list[Array] | None
) -> Array:
    """Return an encoded set, given its [B, E, F] features and [B, E] presence."""
    flags = [presence]
    if masks and has_legality(spaces, set_index):
        elements = [x.element for x in spaces.entities.pointers if x.set_index == set_index]
        legal = [lax.slice_in_dim(masks[x], 0, presence.shape[1], axis=1) for x in elements]
        flags.insert(0, sum(x.astype(jnp.float32) for x in legal) / len(legal))  # type: ignore[arg-type]
    return jnp.concatenate([features, *(jnp.expand_dims(x, 2) for x in flags)], -1)


class PointerOutputs:
    """Turns a head's outputs into logits. A pointer's outputs are a query, then its fixed logits.

    An entity's logit is the scaled dot product of its embedding and the query.
    """

    def __init__(self, spaces: Spaces, embedding_size: int) -> None:
        self.actions, self.embedding_size = spaces.actions, embedding_size
        self.pointers = {pointer.element: pointer for pointer in spaces.entities.pointers}
        self.widths = list_option_counts(spaces.actions.space)
        for element, pointer in self.pointers.items():
            self.widths[element] = embedding_size + pointer.fixed_count

    def compute_element_logits(self, outputs: Array, features: Features) -> list[Array]:
        """Return [..., options] logits for each discrete element."""
        logits = list(lax.split(outputs, self.widths, outputs.ndim - 1))
        for element, (_, set_index, fixed_count) in self.pointers.items():
            query, fixed = lax.split(
                logits[element], [self.embedding_size, fixed_count], outputs.ndim - 1
            )
            scores = (features.embeddings[set_index] * jnp.expand_dims(query, -2)).sum(-1)
            logits[element] = jnp.concatenate([scores / math.sqrt(self.embedding_size), fixed], -1)
        return logits

    def compute_logits(self, outputs: Array, features: EntityFeatures) -> Array:
        """Return logits in the order of a flat mask."""
        logits = self.compute_element_logits(outputs, features)
        if self.actions.mask_layout != MaskLayout.JOINT:
            return jnp.concatenate(logits, -1)
        batch_shape, sizes = outputs.shape[:-1], [x.shape[-1] for x in logits]

        def align_axes(x: Array, *elements: int) -> Array:
            return x.reshape(
                *batch_shape, *(n if i in elements else 1 for i, n in enumerate(sizes))
            )

        joint = sum(align_axes(x, element) for element, x in enumerate(logits))
        # A sum of logits cannot express which entities suit each other. Their dot product does.
        for first, second in itertools.combinations(self.pointers.values(), 2):
            left, right = (features.embeddings[x.set_index] for x in (first, second))
            padding = [(0, 0)] * len(batch_shape) + [(0, x.fixed_count) for x in (first, second)]
            scores = jnp.pad(left @ right.mT / self.embedding_size, padding)
            joint += align_axes(scores, first.element, second.element)
        return jnp.reshape(joint, (*batch_shape, -1))
