"""Serialization of `Trainer.envs.call` and `Trainer.envs.set` for a checkpoint's header.

Replaying a change executes the env's code, so it needs the same trust as a recorded env name.
"""

import ast
from collections.abc import Sequence
from typing import Any

import numpy as np

from steadyrl.envs.batch import EnvChange
from steadyrl.runs import trust


def encode_env_changes(changes: Sequence[EnvChange]) -> list[dict[str, str]]:
    """Return each change's name and arguments, and mark the change as trusted.

    The arguments are stored as a Python literal, or as "" if they cannot be written as one.
    """
    records = [{"name": x.name, "arguments": _format_literal((x.args, x.kwargs))} for x in changes]
    for name, arguments in {(record["name"], record["arguments"]) for record in records}:
        if arguments:
            trust.record_env_change(name, ast.literal_eval(arguments))
    return records


def decode_env_changes(records: Sequence[dict[str, str]]) -> tuple[EnvChange, ...] | None:
    """Return the changes, or None unless all have stored arguments and are trusted."""
    changes = []
    for record in records:
        try:
            args, kwargs = arguments = ast.literal_eval(record["arguments"])
        except ValueError, SyntaxError, TypeError:
            return None
        if not trust.is_trusted_env_change(record["name"], arguments):
            return None
        changes.append(EnvChange(record["name"], args, kwargs))
    return tuple(changes)


def _format_literal(value: Any) -> str:
    def to_builtin(node: Any) -> Any:
        if type(node) in (list, tuple):
            return type(node)(map(to_builtin, node))
        if type(node) is dict:
            return {to_builtin(key): to_builtin(item) for key, item in node.items()}
        if isinstance(node, np.number | np.bool_):
            return node.item()
        if node is None or type(node) in (bool, int, float, str, bytes):
            return node
        raise ValueError("not a literal")

    try:
        text = repr(to_builtin(value))
        ast.literal_eval(text)  # rejects inf and nan, whose repr is not a literal
    except ValueError:
        return ""
    return text
