"""A job's baseline and demonstrations, which may be Python objects that config.toml cannot hold."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from steadyrl.demonstrations.dataset import Demonstrations
from steadyrl.demonstrations.logs import is_log, read_log
from steadyrl.runs.controllers import resolve_source
from steadyrl.settings import RunSettings
from steadyrl.spaces import Spaces

SOURCE_SETTINGS = ("baseline", "demonstrations")


@dataclass(frozen=True)
class Sources:
    """Each source is an object, a trusted name, or None."""

    baseline: Any = None
    demonstrations: Any = None
    names: dict[str, Any] = field(default_factory=dict)  # for config.toml, by setting
    log: Demonstrations | None = None  # the content of `demonstrations`, once that is read
    log_encoding: Any = None  # the options of the spaces that `log` was packed for

    @classmethod
    def from_settings(
        cls,
        run: RunSettings,
        file: Path,
        explicit_settings: dict[str, Any],
        settings: tuple[str, ...] = SOURCE_SETTINGS,
    ) -> Sources:
        """Resolve `settings`. See `resolve_source`."""
        resolved = {name: resolve_source(name, run, file, explicit_settings) for name in settings}
        names = {setting: name for setting, (_, name) in resolved.items()}
        return cls(**{setting: source for setting, (source, _) in resolved.items()}, names=names)

    def read_log(self, spaces: Spaces) -> Sources:
        """Return a copy with `log`, if the demonstrations are a log."""
        encoding = (spaces.origin, spaces.sinh_actions, spaces.entities)
        if encoding == self.log_encoding or not is_log(self.demonstrations):
            return self
        return replace(self, log=read_log(self.demonstrations, spaces), log_encoding=encoding)
