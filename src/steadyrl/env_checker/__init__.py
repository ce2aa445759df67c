"""Checks an env for problems that would stop or slow training, without training on it."""

from steadyrl.env_checker.checker import check

__all__ = ["check"]
