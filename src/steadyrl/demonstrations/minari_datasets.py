"""Reads a local Minari dataset as a table."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from steadyrl.demonstrations.columns import Signal
from steadyrl.demonstrations.tables import Table
from steadyrl.errors import StorageError, import_optional
from steadyrl.spaces import MASK_KEY
from steadyrl.spaces.tree import get_leaf

_ID_PATTERN = re.compile(r"(?:minari:)?([\w/-]+-v\d+)")
_ATTRIBUTES = {"action": "actions", "reward": "rewards"}
_ATTRIBUTES |= {"terminated": "terminations", "truncated": "truncations"}


def is_dataset(source: Any) -> bool:
    """Return whether `source` is a `MinariDataset`, its directory or its id."""
    if isinstance(source, str | os.PathLike):
        return Path(source).is_dir() or bool(_ID_PATTERN.fullmatch(os.fspath(source)))
    return hasattr(source, "iterate_episodes")


def read_dataset(source: Any, signals: Sequence[Signal]) -> Table:
    label = str(getattr(source, "id", source))
    try:
        dataset = source if hasattr(source, "iterate_episodes") else _open_dataset(source)
        episodes = [_read_episode(episode, signals) for episode in dataset.iterate_episodes()]
        columns = {name: np.concatenate([x[name] for x in episodes]) for name in episodes[0]}
    except (OSError, ValueError, LookupError, TypeError, AssertionError) as error:
        raise StorageError(
            f"Cannot read {label} as a Minari dataset of this env: {error!r}. Check its id and "
            "spaces. To fetch a dataset, run `minari download ID`."
        ) from None
    return Table.from_mapping(columns, label)


def _open_dataset(source: str | os.PathLike[str]) -> Any:
    import_optional("minari", "minari")
    from minari import MinariDataset
    from minari.dataset.minari_storage import MinariStorage
    from minari.storage import get_dataset_path

    path = Path(source)
    if not path.is_dir():
        path = get_dataset_path(os.fspath(source).removeprefix("minari:"))
    path = path / "data" if (path / "data").is_dir() else path
    if not MinariStorage.read_raw_metadata(path).keys() >= {"observation_space", "action_space"}:
        raise ValueError("it stores no spaces, so Minari would run the code of its env")
    return MinariDataset(path)


def _find_mask_source(episode: Any) -> Any:
    sources = (episode.observations, episode.infos)
    return next((x for x in sources if isinstance(x, dict) and MASK_KEY in x), None)


def _read_episode(episode: Any, signals: Sequence[Signal]) -> dict[str, Any]:
    """Return one row per step. Observations and infos also have a row after the last step."""
    length = len(episode)
    columns = {"episode": np.full(length, episode.id)}
    for signal in signals:
        if signal.role == "observation":
            values = get_leaf(episode.observations, signal.path)
        elif signal.role in _ATTRIBUTES:
            values = get_leaf(getattr(episode, _ATTRIBUTES[signal.role]), signal.path)
        elif signal.role == MASK_KEY and (source := _find_mask_source(episode)):
            values = source[MASK_KEY]
        else:
            continue
        columns["_".join(map(str, (signal.role, *signal.path)))] = np.asarray(values)[:length]
    return columns
