"""Inspects an env's wrapper chain, and detects wrappers that would distort reported returns."""

import copy
import re
from typing import Any

import gymnasium as gym

_CLIPPING_FIX = "To learn from clipped rewards, set clip_rewards."
_OBSERVATION_PROBLEM = (
    "its running statistics would be missing from the saved policy, whose return would then be "
    "lower than reported. Remove it: steadyrl normalizes observations, and saves the statistics."
)
_REWARD_PROBLEM = (
    "returns would be sums of normalized rewards. Remove it: steadyrl normalizes rewards itself."
)
_CLIPPING_PROBLEM = f"returns would be sums of clipped rewards. Remove it. {_CLIPPING_FIX}"
# By class name, which also covers the vector, Stable-Baselines3 and PureJaxRL wrappers.
_PROBLEMS_BY_WRAPPER = {
    "NormalizeObservation": _OBSERVATION_PROBLEM,
    "NormalizeVecObservation": _OBSERVATION_PROBLEM,
    "NormalizeReward": _REWARD_PROBLEM,
    "NormalizeVecReward": _REWARD_PROBLEM,
    "ClipReward": _CLIPPING_PROBLEM,
    "ClipRewardEnv": _CLIPPING_PROBLEM,
    "EpisodicLifeEnv": "returns would cover single lives. Pass the game's ALE/ id instead.",
}


def list_layers(env: Any) -> list[Any]:
    """List the wrappers from the outermost inward, then the env itself."""
    layers = [env]
    while True:
        attributes = getattr(layers[-1], "__dict__", {})  # wrappers forward `getattr`
        inner = attributes.get("env", attributes.get("_env"))
        if not hasattr(inner, "step") or any(inner is layer for layer in layers):
            return layers
        layers.append(inner)


def list_env_and_first_sub_env(env: Any) -> list[Any]:
    """List `env` and, for a `SyncVectorEnv`, its first sub-env, which stands for all of them."""
    return [env, *getattr(getattr(env, "unwrapped", env), "envs", [])[:1]]


def replace_core(env: Any, core: Any) -> Any:
    """Wrap `core` in shallow copies of the wrappers of `env`, which is not modified."""
    for wrapper in reversed(list_layers(env)[:-1]):
        wrapper = copy.copy(wrapper)
        wrapper.env, core = core, wrapper
    return core


def describe_reward_clipping(option: str) -> str:
    return f"{option} is on, so returns would be clipped too. Set {option}=False. {_CLIPPING_FIX}"


def find_score_distortion(env: Any) -> str:
    """Explain why the env's returns would differ from a deployed policy's, or return "".

    An adapter reports a library's own options in the attribute `score_distortion`.
    """
    layers, class_names = list_layers(env), list[str]()
    if isinstance(core := layers[-1], gym.vector.SyncVectorEnv):
        layers += [layer for sub_env in core.envs for layer in list_layers(sub_env)]
    elif isinstance(core, gym.vector.AsyncVectorEnv):  # its envs are in other processes
        class_names += re.findall(r"<(\w+)", "".join(core.call("__str__")))
    for layer in layers:
        if distortion := getattr(layer, "__dict__", {}).get("score_distortion"):
            return str(distortion)
        # Frozen observation statistics are a fixed transform, like any other wrapper's.
        if not (hasattr(layer, "obs_rms") and not getattr(layer, "update_running_mean", True)):
            class_names += [cls.__name__ for cls in type(layer).__mro__]
    for name in class_names:
        if name in _PROBLEMS_BY_WRAPPER:
            return f"The env has the wrapper {name}, so {_PROBLEMS_BY_WRAPPER[name]}"
    return ""
