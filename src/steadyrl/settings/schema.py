"""Setting declarations, and the parsing and validation of CLI, TOML and Python values."""

import ast
import dataclasses
import functools
import math
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from steadyrl.errors import SettingsError, format_suggestion

_SUFFIX_MULTIPLIERS = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_BOOLEAN_VALUES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
UNNAMED = "<python>"  # placeholder for a Python object that has no importable name
_TYPE_DESCRIPTIONS = {
    int: "an integer such as 100000, 100_000, 1e5 or 100k",
    float: "a number such as 0.001 or 1e-3",
    bool: "true or false",
    str: "a string",
    tuple: "integers such as 64,64",
    dict: "a table, or name=value pairs such as size=8,slippery=true",
}


# Maps Stable-Baselines3's names to settings. Fuzzy matching would suggest the wrong setting.
_SB3_NAMES = {
    "batch_size": "minibatch",
    "buffer_size": "buffer",
    "clip_range": "clip",
    "ent_coef": "entropy_coef",
    "eval_freq": "eval_every",
    "exploration_final_eps": "epsilon_final",
    "exploration_fraction": "epsilon_fraction",
    "log_std_init": "log_std",
    "lr": "learning_rate",
    "n_envs": "num_envs",
    "n_epochs": "epochs",
    "n_eval_episodes": "eval_episodes",
    "n_steps": "rollout",
    "n_timesteps": "steps",
    "net_arch": "hidden",
    "normalize_advantage": "normalize_advantages",
    "policy_kwargs": "hidden",
    "target_kl": "max_kl",
    "target_update_interval": "target_every",
    "tensorboard_log": "tensorboard",
    "total_timesteps": "steps",
    "train_freq": "rollout",
    "wrapper_class": "wrappers",
    "save_freq": "save_every",
    "tau": "target_rate",
    "target_entropy": "entropy_aim",
    "vf_coef": "value_coef",
}


def suggest_setting(name: str, valid_names: Collection[str]) -> str:
    """Return a "Did you mean" hint for an unknown setting name or flag."""
    equivalent = _SB3_NAMES.get(name.lstrip("-").replace("-", "_"))
    if equivalent is None:
        return format_suggestion(name, valid_names)
    return format_suggestion(name, [to_flag(equivalent) if name.startswith("-") else equivalent])


def to_flag(name: str) -> str:
    """Convert a setting name such as `num_envs` to its flag, `--num-envs`."""
    return "--" + name.replace("_", "-")


class SettingGroup(StrEnum):
    """The sections of `steadyrl train --help`, in display order. Each value is a title."""

    COMMON = "common settings"
    CONTROLLER = "advanced: baselines, demonstrations and constraints"
    ENV = "advanced: env"
    RUN_CONTROL = "advanced: fine-tuning and early stopping"
    EVALUATION = "advanced: evaluation"
    LOGGING = "advanced: logging and checkpoints"
    HARDWARE = "advanced: hardware and parallelism"
    NETWORK = "advanced: network architecture"
    OPTIMIZATION = "advanced: optimization"
    TRUST_REGION = "advanced: trust region"
    VALUE_ESTIMATION = "advanced: value estimation"
    NORMALIZATION = "advanced: normalization and clipping"
    EXPLORATION = "advanced: exploration"
    REPLAY = "advanced: experience replay"
    IMITATION = "advanced: imitation learning"
    OTHER = "advanced: other"  # for custom algorithms' settings that declare no group


@dataclass(frozen=True)
class SettingSpec:
    """The help text and the valid values of a setting. `low` and `high` are inclusive."""

    help: str
    low: float = 0
    high: float = 1e15
    choices: Collection[str] = ()
    auto: bool = False  # accepts "auto", which is stored as 0
    traced: bool = False  # passed to jitted code as an array, unless it is 0 or infinite
    is_list: bool = False  # a list of strings, whose flag can be repeated
    accepts_objects: bool = False  # the Python API accepts objects as well as names
    default_key: str = ""  # makes a table hold numbers, and names a number that is passed alone
    group: SettingGroup = SettingGroup.OTHER


def setting(default: Any, help: str, **spec_fields: Any) -> Any:
    """Declare a field of a `Settings` dataclass. `spec_fields` are those of `SettingSpec`."""
    metadata = {"spec": SettingSpec(help, **spec_fields)}
    if isinstance(default, dict | list):
        return dataclasses.field(default_factory=type(default), metadata=metadata, hash=False)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Validates its fields, and records which are explicit, since only those override a preset."""

    # The fields that were not passed. It is an init field so that `dataclasses.replace` copies it.
    _unset: frozenset[str] = dataclasses.field(default=frozenset(), repr=False)

    def __new__(cls, **kwargs: Any) -> Self:
        for name in kwargs.keys() - cls.get_specs().keys() - {"_unset"}:
            hint = suggest_setting(name, cls.get_specs())
            raise SettingsError(f"{cls.__name__} has no setting {name!r}. {hint}")
        self = super().__new__(cls)
        vars(self)["_passed"] = set(kwargs)
        return self

    def __post_init__(self) -> None:
        values = vars(self)  # bypasses the frozen dataclass's __setattr__
        unset = self.get_specs().keys() - values.pop("_passed")
        for name in self.get_specs().keys() - unset:
            values[name] = self.convert(name, values[name])
            # `dataclasses.replace` passes every field. One that still has its default stays unset.
            default = getattr(type(self), name, self.get_type(name)())
            if name in self._unset and values[name] == default:
                unset.add(name)
        values["_unset"] = frozenset(unset)

    @classmethod
    @functools.cache
    def get_specs(cls) -> dict[str, SettingSpec]:
        """Return the spec of each setting, by name.

        A subclass that overrides a default by plain assignment inherits its parent's spec.
        """
        return {
            name: field.metadata["spec"]
            for base in reversed(cls.__mro__)
            for name, field in getattr(base, "__dataclass_fields__", {}).items()
            if field.metadata
        }

    @classmethod
    def convert(cls, name: str, value: Any) -> Any:
        """Parse and validate `value` for the setting `name`."""
        return convert(name, value, cls.get_type(name), cls.get_specs()[name])

    @classmethod
    def get_type(cls, name: str) -> type:
        # Dict and list fields have a default factory, and so no class attribute.
        return list if cls.get_specs()[name].is_list else type(getattr(cls, name, {}))

    def get_explicit(self) -> dict[str, Any]:
        """Return the settings that were passed explicitly."""
        return {name: getattr(self, name) for name in self.get_specs() if name not in self._unset}

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.get_specs()}


def convert(name: str, value: Any, value_type: type, spec: SettingSpec) -> Any:
    """Parse `value` as `value_type`, and validate it against `spec`.

    Raises:
        SettingsError: If `value` is invalid. The message suggests the nearest valid value.
    """
    if spec.auto and value in ("auto", 0):
        return value_type(0)
    if value_type is list:
        return [convert(name, item, str, spec) for item in to_list(value)]
    if spec.accepts_objects and not isinstance(value, str | os.PathLike):
        return "" if value is None else UNNAMED
    if spec.default_key and value_type is dict:
        return _convert_numbers(name, value, spec)
    try:
        parsed = _parse_value(value, value_type)
    except ValueError, TypeError, KeyError, OverflowError:
        expected = _TYPE_DESCRIPTIONS[value_type]
        raise SettingsError(f"{name} must be {expected}, not {value!r}.") from None
    if spec.choices and parsed not in spec.choices:
        choices, hint = ", ".join(spec.choices), format_suggestion(parsed, spec.choices)
        raise SettingsError(f"{name} must be one of {choices}, not {value!r}. {hint}")
    if value_type in (int, float, tuple):
        for number in to_list(parsed):
            if not spec.low <= number <= spec.high:
                side, bound = ("least", spec.low) if number < spec.low else ("most", spec.high)
                raise SettingsError(
                    f"{name} must be at {side} {bound:.12g}, not {value!r}. "
                    f"The nearest valid value is {bound:.12g}."
                )
    return parsed


def _convert_numbers(name: str, value: Any, spec: SettingSpec) -> dict[str, float]:
    """Parse a table of numbers, or one number."""
    if value is None or value == "":
        return {}
    is_table = isinstance(value, Mapping) or "=" in str(value)
    table = convert(name, value, dict, SettingSpec("")) if is_table else {spec.default_key: value}
    return {str(key): convert(name, number, float, spec) for key, number in table.items()}


def to_list(value: Any) -> list[Any]:
    """Convert a list, a tuple or a single value to a list. None gives an empty list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _parse_value(value: Any, value_type: type) -> Any:
    if value_type is bool:
        return _BOOLEAN_VALUES[str(value).lower()]
    if value_type is str:
        return str(os.fspath(value))
    if value_type is dict:
        return dict(value) if isinstance(value, Mapping) else _parse_pairs(value)
    if value_type is tuple:
        return _parse_integers(value)
    if value_type is int:
        return _parse_integer(str(value))
    if isinstance(value, bool) or math.isnan(float(value)):
        raise ValueError(value)
    return float(value)


def _parse_integers(value: Any) -> tuple[int, ...]:
    """Parse a sequence, or a string such as `64,64`, `64x64` or `[64, 64]`."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip("[]")
    return tuple(_parse_integer(part) for part in re.split(r"[,x\s]+", text) if part)


def _parse_integer(text: str) -> int:
    """Parse a string such as `100000`, `100_000`, `1e5` or `100k`."""
    text = text.strip().lower()
    multiplier = _SUFFIX_MULTIPLIERS.get(text[-1:], 1)
    number = round(float(text[:-1] if multiplier > 1 else text) * multiplier, 6)
    if number != int(number):
        raise ValueError(text)
    return int(number)


def _parse_pairs(text: str) -> dict[str, Any]:
    """Parse a string such as `size=8,name=big,shape=[2,3]`."""
    pairs = (pair.split("=", 1) for pair in re.split(r",\s*(?=\w+=)", text) if pair)
    return {name.strip(): _parse_literal(value.strip()) for name, value in pairs}


def _parse_literal(text: str) -> Any:
    """Parse a Python literal, `true` or `false`. Anything else remains a string."""
    try:
        return ast.literal_eval(text.title() if text in ("true", "false") else text)
    except ValueError, SyntaxError:
        return text
