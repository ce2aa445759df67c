"""Upgrades of older stored formats to the current one, applied in memory when a file is read.

A numeric suffix is the format that a name applies to. The strings here are names in stored files,
so they must not change.
"""

import math
from collections.abc import Collection
from typing import Any

Tensors = dict[str, Any]
Header = dict[str, Any]

# Format 1 one-hot encoded every categorical input, whatever its size, and never pooled images.
_INPUT_ENCODING_1 = {"most_one_hot": 2**31, "images": "nature", "origin": [], "ignored": []}
# Settings that format 1 did not have, with the values that reproduce its behavior.
_SETTINGS_1 = {"images": "nature"}
_ACTOR_CRITIC_SETTINGS_1 = {
    "curiosity": 0.0,
    "rehearsal": 0.0,
    "noise_rate": 1.0,
    "soft_start": 0.0,
}
_DQN_SETTINGS_1 = {"hindsight": 0.0, "frames": 0}
# The order of the metric sums in a format 1 checkpoint.
_ACTOR_CRITIC_SUMS_1 = (
    "policy_loss value_loss entropy kl shrunk step_size actor_grad_norm critic_grad_norm "
    "saturation advantage_power residual_variance target_variance clip_fraction"
)
_DQN_SUMS_1 = (
    "value_loss q_value epsilon step_size critic_grad_norm residual_variance target_variance"
)

# Settings that format 3 did not have, with the values that reproduce its behavior.
_SETTINGS_3 = {"decay_fraction": 1.0}
_ACTOR_CRITIC_SETTINGS_3 = {
    "horizon_warm_up": 0.0,
    "time_aware": False,
    "centering_rate": 0.0,
    "adaptive_scale": False,
}
_CHANGED_DEFAULTS_3 = {"bound_coef": (0.01, 0.1), "soft_start": (0.7, 0.9)}  # (old, new)

# Fields that format 3 renamed: {parent's name in format 2: {old name: new name}}.
_RENAMED_FIELDS = {
    "": {"weights": "params", "rewards": "reward_statistics"},
    "envs": {"memory": "hidden_state"},
    "learner": {"shared": "replicated", "per_copy": "per_env"},
    "shared": {
        "weights": "params",
        "rewards": "stages/normalization",
        "curiosity": "stages/intrinsic_reward",
        "updates": "update_count",
    },
    "per_copy": {"episode": "stages/normalization", "curiosity": "stages/intrinsic_reward"},
    "algorithm": {
        "advantage_power": "advantage_mean_square",
        "step": "trust_region",
        "real": "valid",
        "film": "frame_buffer",
    },
    "step": {"boost": "lr_multiplier"},
    "film": {"latest": "last_image", "written": "write_count"},
    "optimizer": {"steps": "step_count", "stacks": "groups"},
    "stacks": {"power": "second_moment"},
    "rewards": {"peaks": "max_abs", "zero": "offset", "terminates": "has_terminated"},
    "penalty": {"size": "magnitude", "share": "frequency", "others": "max_other"},
    "zero": {"best": "max_reward", "steady": "max_fraction", "slack": "residual"},
    "curiosity": {
        "lowest": "min_return",
        "silence": "uninformative_fraction",
        "episodes": "episode_count",
        "seen": "state_moments",
        "grid": "hash_moments",
        "moves": "is_varying",
        "visits": "counts",
        "cells": "hashes",
    },
    # In the header:
    "architecture": {"most_one_hot": "max_one_hot"},
    "log": {
        "updates": "update_count",
        "recent": "recent_returns",
        "reported": "recent_info_metrics",
        "own": "user_columns",
    },
    "sums": {"advantage_power": "advantage_mean_square"},
}


def upgrade_tensor_file(tensors: Tensors, header: Header) -> tuple[Tensors, Header]:
    """Upgrade a policy or a checkpoint. `tensors` is empty if only the header was read."""
    if header["format"] == 1:
        upgrade = _upgrade_policy_1 if header["kind"] == "policy" else _upgrade_checkpoint_1
        upgrade(tensors, header)
    if header["format"] <= 2:
        _upgrade_format_2(tensors, header)
        tensors = {_rename_tensor(name): tensor for name, tensor in tensors.items()}
    if header["format"] <= 3:
        header["architecture"] |= {"sinh_actions": False}
    if header["format"] <= 4:
        header["architecture"] |= {"entities": []}
    return tensors, header


def _rename_tensor(name: str) -> str:
    if name.startswith("envs/state"):  # the env defines these field names
        return name
    parent, renamed = "", []
    for field in name.split("/"):
        renamed.append(_RENAMED_FIELDS.get(parent, {}).get(field, field))
        parent = parent if field.isdigit() else field
    return "/".join(renamed)


def _rename_entries(header: Header, key: str) -> None:
    header[key] = {_RENAMED_FIELDS[key].get(name, name): x for name, x in header[key].items()}


def _upgrade_format_2(tensors: Tensors, header: Header) -> None:
    # Format 2 flattened stacks of channel-first frames, and accepted envs that are now rejected.
    inputs = {"channel_first_stacks": False, "strict_env": False, "critic_only": []}
    header["architecture"] = header["architecture"] | inputs
    _rename_entries(header, "architecture")
    header["spaces"] |= {"mask_layout": "discrete"}
    if header["kind"] != "checkpoint":
        return
    header["env_changes"] = []
    _rename_entries(header, "log")
    _rename_entries(header["log"], "sums")
    if tensors:
        initial = {"enabled": 1, "min_continuing": math.inf}
        initial |= {"max_continuing": -math.inf, "max_terminal": -math.inf}
        tensors |= {
            f"learner/shared/stages/hindsight/{name}": _create_tensor(x)
            for name, x in initial.items()
        }


def upgrade_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Return a seed's summary with defaults for the results that format 1 did not record."""
    defaults = dict.fromkeys(("success_rate", "random_return", "random_success_rate"))
    return defaults | {"score": summary["eval_return"], "info": {}} | summary


def select_recorded_settings(
    settings: dict[str, Any], recorded_names: Collection[str]
) -> dict[str, Any]:
    """Return the settings of a stored run that can be compared with those of a new request.

    Args:
        recorded_names: The settings in the run's config.toml. Any other setting was added in a
            later version, so its value is only the current default.
    """
    return {name: value for name, value in settings.items() if name in recorded_names}


def restore_defaults_3(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that the same request would have resolved to before format 4."""
    restored = settings | _SETTINGS_3 | _ACTOR_CRITIC_SETTINGS_3
    for name, (old_default, new_default) in _CHANGED_DEFAULTS_3.items():
        if settings.get(name) == new_default:
            restored[name] = old_default
    return {name: restored[name] for name in settings}


def clip_buffer_size(settings: dict[str, Any]) -> dict[str, Any]:
    """Limit `buffer` to `steps`, so that equivalent settings compare equal across formats.

    The default `buffer` has changed, but all replay buffers that hold the whole run are equivalent.
    """
    if not settings.keys() >= {"buffer", "steps"}:
        return settings
    return settings | {"buffer": min(settings["buffer"], settings["steps"])}


def upgrade_config(table: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a run's config.toml and remove its format number. Other configs are unchanged."""
    table = _upgrade_config_1(table)
    automatic = table.get("automatic")
    if not isinstance(automatic, dict):
        return table
    config_format = automatic.pop("format", 2)
    if config_format == 2 and isinstance(table.get("steps"), int):
        automatic |= _find_step_defaults_2(table)
    if config_format in (2, 3):
        table = _SETTINGS_3 | (_ACTOR_CRITIC_SETTINGS_3 if "max_kl" in table else {}) | table
    return table


def _find_step_defaults_2(table: dict[str, Any]) -> dict[str, Any]:
    """Identify by value the defaults that depend on `steps`, which format 2 did not mark."""
    steps = max(table["steps"], 1)
    defaults = {"warm_up": min(25_000, steps // 4)}
    if table.get("algo") == "sac":
        defaults["buffer"] = min(1_000_000, steps)
    if steps < 100_000:
        defaults["noise_rate"] = round(min(100_000 / steps, 10.0), 2)
    return {name: value for name, value in defaults.items() if table.get(name) == value}


def _upgrade_config_1(table: dict[str, Any]) -> dict[str, Any]:
    """Add the missing settings and the `[automatic]` table, which marks the derived values."""
    if "automatic" in table or not {"steps", "backend", "devices", "log_every"} <= table.keys():
        return table
    steps = table["steps"] if isinstance(table["steps"], int) else 0
    automatic = {"log_every": max(steps // 200, 500), "eval_every": max(steps // 5, 50_000)}
    if "max_kl" in table:
        table = _SETTINGS_1 | _ACTOR_CRITIC_SETTINGS_1 | table
    elif "double" in table:
        table = _SETTINGS_1 | _DQN_SETTINGS_1 | table
    else:
        table = _SETTINGS_1 | table
    if "max_kl" in table and not table.get("normalize_rewards"):
        table = table | {"quiet_error": 0.0}  # format 1 applied it only to normalized rewards
    return table | {"automatic": automatic | {"backend": table["backend"]}}


def _upgrade_policy_1(tensors: Tensors, header: Header) -> None:
    header["architecture"] |= _INPUT_ENCODING_1
    header |= {"env": "", "version": "0.1.0"}
    if "eval_return" in header:
        header["score"] = header["eval_return"]
    tensors["value_offset"] = _create_tensor(0)
    _upgrade_reward_statistics_1(tensors, "")
    if (variance := tensors.get("observation_moments/variance")) is not None:
        # Format 1 did not ignore zero-variance features. This minimum keeps them in use, and is
        # too small to change a normalized value.
        tensors["observation_moments/variance"] = variance.clip(1e-37)


def _create_tensor(value: float, *shape: int) -> Any:
    import numpy  # imported on use, so that reading settings does not load NumPy

    return numpy.full(shape, value, numpy.float32)


def _upgrade_reward_statistics_1(tensors: Tensors, prefix: str) -> None:
    """Format 1 never centered rewards. Setting the `terminates` flag disables centering."""
    if f"{prefix}return_moments/count" in tensors:
        tensors[f"{prefix}rewards/terminates"] = _create_tensor(1)
        tensors |= {
            f"{prefix}rewards/zero/{x}": _create_tensor(0) for x in ("best", "steady", "slack")
        }
        tensors |= {
            f"{prefix}rewards/penalty/{x}": _create_tensor(0) for x in ("size", "share", "others")
        }
        tensors[f"{prefix}rewards/peaks"] = _create_tensor(0, 3)
        for name, shape in (("count", ()), ("mean", (3,)), ("variance", (3,))):
            stored = tensors.pop(f"{prefix}return_moments/{name}")
            tensors[f"{prefix}rewards/returns/{name}"] = _create_tensor(stored, *shape)


def _upgrade_checkpoint_1(tensors: Tensors, header: Header) -> None:
    header |= {"architecture": _INPUT_ENCODING_1, "env_restarts": 0}
    log = header["log"]
    # Format 1 stored one list: the sums in a fixed order, followed by their counts.
    metric_count = len(log["sums"]) // 2
    algorithm_names = _DQN_SUMS_1 if metric_count == 9 else _ACTOR_CRITIC_SUMS_1
    names = ["healthy", "rewarded", *algorithm_names.split()]
    pairs = zip(log["sums"][:metric_count], log["sums"][metric_count:], strict=True)
    sums = dict(zip(names, pairs, strict=False))
    sums.pop("healthy", None)
    if log["episodes"]:
        count, returns, lengths = log["episodes"]
        sums |= {"episode_return": (returns, count), "episode_length": (lengths, count)}
    header["log"] = {"updates": log["updates"], "recent": log["recent"], "sums": sums}
    header["log"] |= {"reported": {}, "own": {}}
    if not tensors:
        return

    episode_totals = tensors.pop("learner/per_copy/tallies")
    for name, columns in {"discounted": [0, 0, 0], "total": 1, "length": 2}.items():
        tensors[f"learner/per_copy/episode/{name}"] = episode_totals[:, columns]
    _upgrade_reward_statistics_1(tensors, "learner/shared/")
    if (lr_multiplier := tensors.pop("learner/shared/algorithm/boost", None)) is not None:
        tensors["learner/shared/algorithm/step/boost"] = lr_multiplier
    for name in ("learning_rate", "total_updates"):  # config.toml has both
        tensors.pop(f"learner/shared/{name}", None)
