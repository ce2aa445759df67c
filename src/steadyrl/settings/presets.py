"""Named sets of hyperparameters, as `PRESETS[preset][algo]`."""

import math
from typing import Any

# The baselines disable steadyrl's additions to the standard algorithms.
_BASELINE: dict[str, Any] = {
    "gamma": 0.99,
    "decay": False,
    "optimizer": "adam",
    "layer_norm": False,
    "normalize_observations": False,
    "normalize_rewards": False,
    "level_rate": 0.0,
    "images": "nature",
}
_BASELINE_ACTOR_CRITIC = _BASELINE | {
    "critic_learning_rate": 0.0,
    "max_kl": math.inf,
    "normalize_advantages": "none",
    "choice_floor": 0.0,
    "log_std": 0.0,
    "noise_correlation": 0.0,
    "quiet_error": 0.0,
    "bound_coef": 0.0,
    "curiosity": 0.0,
    "rehearsal": 0.0,
    "soft_start": 0.0,
    "noise_rate": 1.0,
    "adaptive_scale": False,
    "time_aware": False,
    "horizon_warm_up": 0.0,
}
_SB3_ACTOR_CRITIC = _BASELINE_ACTOR_CRITIC | {"entropy_coef": 0.0}
_ATARI = {"num_envs": 16, "gamma": 0.99, "clip_rewards": True, "eval_max_steps": 27_000}

PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "default": {"a2c": {}, "ppo": {}, "dqn": {}, "sac": {}},
    "textbook": {
        "a2c": _BASELINE_ACTOR_CRITIC
        | {
            "num_envs": 16,
            "rollout": 16,
            "learning_rate": 1e-3,
            "shared": True,
            "activation": "relu",
            "gae_lambda": 0.95,
            "entropy_coef": 0.01,
        }
    },
    "sb3": {
        "a2c": _SB3_ACTOR_CRITIC
        | {"rollout": 5, "learning_rate": 7e-4, "optimizer": "rmsprop", "gae_lambda": 1.0},
        "ppo": _SB3_ACTOR_CRITIC
        | {
            "rollout": 2048,
            "learning_rate": 3e-4,
            "gae_lambda": 0.95,
            "normalize_advantages": "batch",
            "epochs": 10,
            "minibatch": 64,
        },
        "dqn": _BASELINE
        | {
            "num_envs": 1,
            "rollout": 4,
            "learning_rate": 1e-4,
            "activation": "relu",
            "buffer": 1_000_000,
            "minibatch": 32,
            "learning_starts": 100,
            "target_every": 10_000,
            "n_step": 1,
            "double": False,
            "dueling": False,
            "epsilon_final": 0.05,
            "epsilon_fraction": 0.1,
            "hindsight": 0.0,
        },
    },
    "atari": {"a2c": _ATARI | {"rollout": 8}, "ppo": _ATARI, "dqn": _ATARI | {"rollout": 1}},
}
