"""Inference of an env's `Spaces` from its Gymnasium spaces, its mask and its entity keys."""

from collections.abc import Sequence
from typing import Any

from gymnasium import Space

from steadyrl.envs.action_masks import infer_masked_spaces
from steadyrl.envs.factory import EnvFactory
from steadyrl.spaces import Spaces
from steadyrl.spaces.entity_inference import infer_entities


def infer_spaces(
    env: Any,
    observation_space: Space[Any],
    action_space: Space[Any],
    mask: Any,
    factory: EnvFactory,
) -> Spaces:
    """Infer an env's observation, action and mask layouts, and the entity sets of its arrays.

    Args:
        env: The env, whose wrappers are checked for hiding a mask.
        observation_space: A single env's space, including the keys in `factory.ignored`.
        action_space: A single env's space.
        mask: A single env's mask from `action_masks()` or the `info` of `reset`, or None.
        factory: Specifies which keys to ignore, and whether to use the mask.
    """
    spaces = infer_masked_spaces(env, observation_space, action_space, mask, factory)
    spaces = spaces.replace(max_entities=factory.max_entities)
    return spaces.replace(entities=infer_entities(spaces, get_entity_keys(env, factory)))


def get_entity_keys(env: Any, factory: EnvFactory) -> Sequence[str]:
    """Return the `entities` setting, or else the keys that an adapter knows."""
    return factory.entities or getattr(env, "__dict__", {}).get("entity_keys", ())
