"""Action mask detection. A mask that cannot be applied is an error, never an input feature."""

import itertools
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict

from steadyrl.console import print_status
from steadyrl.envs.factory import EnvFactory
from steadyrl.envs.wrapper_chain import list_layers
from steadyrl.errors import EnvError
from steadyrl.spaces import MASK_KEY, Spaces
from steadyrl.spaces.masks import IGNORE_HINT, infer_mask_layout
from steadyrl.spaces.tree import format_path, list_leaves, remove_keys


def get_observation_space(env: Any) -> Any:
    """Return a single env's observation space, or None if `env` has no Gymnasium space."""
    space = getattr(env, "single_observation_space", getattr(env, "observation_space", None))
    return space if isinstance(space, Space) else None


def infer_masked_spaces(
    env: Any,
    observation_space: Space[Any],
    action_space: Space[Any],
    mask: Any,
    factory: EnvFactory,
) -> Spaces:
    """Return the spaces with their mask layout. The arguments are those of `infer_spaces`."""
    ignored_keys, use_mask = set(factory.ignored), factory.use_mask
    if MASK_KEY in ignored_keys and not _has_mask_key(observation_space):
        ignored_keys, use_mask = ignored_keys - {MASK_KEY}, False
    observation_space = remove_keys(
        observation_space, [key for key in factory.ignored if key in ignored_keys]
    )
    spaces = Spaces(observation_space, action_space, use_mask and mask is not None)
    if _has_mask_key(observation_space):
        fields = [field for field in spaces.observations.fields if field.path[0] == MASK_KEY]
        samples = [np.zeros(field.shape, np.bool_) for field in fields]
        mask = samples[0] if len(samples) == 1 else samples
    elif MASK_KEY in factory.ignored and not (use_mask and mask is not None):
        return spaces
    if not factory.strict:
        if mask is not None and not spaces.masked:
            print_status(
                "The env has an action mask, which this policy was not trained with and ignores."
            )
        return spaces
    if mask is None:
        _reject_hidden_mask(env, observation_space)
        return spaces.replace(rejects_mask=True)
    layout = infer_mask_layout(action_space, mask)
    return Spaces(observation_space, action_space, masked=True, mask_layout=layout)


def _has_mask_key(space: Space[Any] | None) -> bool:
    return isinstance(space, Dict) and MASK_KEY in space.spaces


def _reject_hidden_mask(env: Any, observation_space: Space[Any]) -> None:
    for path, _ in list_leaves(observation_space, "observation"):
        if MASK_KEY in path:
            raise EnvError(
                f"{format_path('observation', path)} is nested, so it would not be applied as a "
                f"mask. Move {MASK_KEY!r} to the top level of the Dict, or rename it if it is a "
                "feature."
            )
    layers = list_layers(env)
    for sub_env in getattr(layers[-1], "envs", [])[:1]:
        layers += list_layers(sub_env)
    for wrapper, inner in itertools.pairwise(layers):
        if _has_mask_key(get_observation_space(inner)):
            raise EnvError(
                f"The wrapper {type(wrapper).__name__} removes the observation's {MASK_KEY!r} key, "
                f"so the mask would not be applied. Remove that wrapper. {IGNORE_HINT}"
            )
