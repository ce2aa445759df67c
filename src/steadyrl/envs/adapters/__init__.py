"""One adapter per env library. Only `table` decides which library an env belongs to."""

from steadyrl.envs.adapters.base import EnvAdapter, EnvKind
from steadyrl.envs.adapters.table import ADAPTERS, find_adapter, register_adapter

__all__ = ["ADAPTERS", "EnvAdapter", "EnvKind", "find_adapter", "register_adapter"]
