"""Inference with symbolic numbers of entities, so that one ONNX model takes sets of any size.

Packed rows have a fixed width, so the sets bypass them.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from steadyrl.exporting.graph import create_symbolic_size
from steadyrl.numerics.distributions import ILLEGAL_LOGIT
from steadyrl.policy import entities
from steadyrl.policy.heads import apply_head
from steadyrl.policy.policy import Policy
from steadyrl.spaces import Spaces
from steadyrl.spaces.actions import MaskLayout
from steadyrl.spaces.entities import list_option_counts
from steadyrl.spaces.observations import Field


def create_set_sizes(spaces: Spaces) -> list[Any]:
    """Return the size of each set in the model. Under a joint mask, the sizes are fixed."""
    capacities = spaces.observations.capacities
    if spaces.actions.mask_layout == MaskLayout.JOINT:
        return [*capacities]
    return [create_symbolic_size(f"entities_{index}") for index in range(len(capacities))]


def list_mask_sizes(spaces: Spaces, set_sizes: list[Any]) -> list[Any]:
    """Return the number of flags that each categorical has in a flat mask."""
    if spaces.actions.mask_layout == MaskLayout.JOINT or not spaces.entities.pointers:
        return [*spaces.actions.category_counts]
    sizes = list_option_counts(spaces.actions.space)
    for element, set_index, fixed_count in spaces.entities.pointers:
        sizes[element] = set_sizes[set_index] + fixed_count
    return sizes


def run_entity_policy(
    policy: Policy, values: Mapping[Field, Array], mask: Array | None, hidden_state: Array | None
) -> tuple[Array, Array, Array | None]:
    """Return the greedy flat action, the head's feature vector and the next hidden state."""
    network, (layers, normalizer) = policy.network, policy.actor
    spaces, encoder, size = network.spaces, network.encoder, len(next(iter(values.values())))
    leaves = [x if f.entity_set is None else jnp.zeros((size, *f.shape)) for f, x in values.items()]
    packed = spaces.pack(leaves, mask)
    mask, fields = packed.mask, encoder(normalizer, packed, network.torso.embedded_fields)
    sets = [
        {
            field: x.reshape(*x.shape[:2], math.prod(field.shape[1:])).astype(jnp.float32)
            for field, x in values.items()
            if field.entity_set == index
        }
        for index in range(len(spaces.entities.sets))
    ]
    set_features = [encoder.encode_entities(normalizer, x) for x in sets]
    mask_sizes = list_mask_sizes(spaces, [x.shape[1] for x in set_features])
    masks = None if mask is None else list(lax.split(mask, mask_sizes, 1))
    is_joint = spaces.actions.mask_layout == MaskLayout.JOINT
    element_masks = entities.split_mask(spaces, mask) if is_joint else masks
    for index, x in enumerate(set_features):
        fields.append(entities.append_flags(spaces, index, x, jnp.ones(x.shape[:2]), element_masks))
    features, hidden_state = network.step(layers, fields, hidden_state)
    vector, pointers = entities.get_vector(features), network.head.pointers
    if is_joint or pointers is None:
        return (
            network.head.compute_distribution(layers, features, mask).sample(None),
            vector,
            hidden_state,
        )
    mean, outputs = jnp.split(apply_head(layers, features), [spaces.actions.continuous_count], 1)
    logits = pointers.compute_element_logits(outputs, features)
    if masks:
        logits = [jnp.where(x, y, ILLEGAL_LOGIT) for x, y in zip(masks, logits, strict=True)]
    indices = [jnp.expand_dims(x.argmax(1), 1).astype(jnp.float32) for x in logits]
    return jnp.concatenate([mean, *indices], 1), vector, hidden_state
