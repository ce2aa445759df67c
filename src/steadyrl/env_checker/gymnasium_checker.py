"""Runs Gymnasium's `check_env`, with support for action masks."""

import re
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import check_env

from steadyrl.envs.host.sync_batch import Env, create_mask_reader
from steadyrl.spaces import Spaces

# These do not apply: steadyrl rescales observations and actions, and checks the wrapped env because
# that is the one that it trains on.
_IGNORED_WARNINGS = re.compile(
    "probably too (low|high)|symmetric and normalized|the unwrapped version"
)
_LOGGER_FORMATTING = re.compile(r"\x1b\[\d+m|WARN: ")


class _LegalActionWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """Replaces each action with a deterministic legal one, because `check_env` ignores masks."""

    def __init__(self, env: Env, spaces: Spaces) -> None:
        super().__init__(env)
        self.actions, self.read_mask = spaces.actions, create_mask_reader(env, spaces)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.last_result = self.env.reset(seed=seed, options=options)
        return self.last_result

    def step(self, action: Any) -> Any:
        observation, info = self.last_result[0], self.last_result[-1]
        mask = self.actions.flatten_mask(self.read_mask(observation, info))
        legal_action = self.actions.sample_uniform(np.random.default_rng(0), mask)
        result = self.env.step(self.actions.decode_each(legal_action)[0])
        self.last_result = result[0], result[-1]
        return result


def run_gymnasium_checker(env: Env, spaces: Spaces) -> list[str]:
    """Return the distinct warnings of `check_env`, followed by its first failure."""
    failures = []
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        try:
            is_masked = spaces.masked and isinstance(env, gym.Env)
            checked_env = _LegalActionWrapper(env, spaces) if is_masked else env
            check_env(checked_env, skip_render_check=True, skip_close_check=True)
        except Exception as error:  # check_env raises several types, mostly AssertionError
            failures.append(str(error) or repr(error))
    texts = [*(str(warning.message) for warning in caught_warnings), *failures]
    relevant_texts = (text for text in texts if not _IGNORED_WARNINGS.search(text))
    return list(dict.fromkeys(_LOGGER_FORMATTING.sub("", text) for text in relevant_texts))
