"""The Optuna study behind `tune`, which can be resumed and shared between machines."""

import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import FrozenTrial, Trial, TrialState

from steadyrl.errors import StorageError
from steadyrl.migrations import clip_buffer_size, restore_defaults_3
from steadyrl.storage import handle_write_errors, write_atomically

JOURNAL_FILE, OWNER_FILE = "study.journal", ".owner"
JOURNAL_PREFIX = b'{"op_code"'
# Keys of Optuna's user attributes. Stored studies contain them, so the values must not change.
DIRECTORY_KEY, OWNER_KEY, CONDITIONS_KEY = "folder", "owner", "terms"
SAMPLER_STARTUP_TRIALS = 8  # sampled at random, before TPE starts to model the results
PRUNER_STARTUP_TRIALS = 4
RATE_RANGE_FACTOR = 10  # learning rates range from default / factor to default * factor


class Study:
    """An Optuna study whose trial 0 has the default hyperparameters.

    Args:
        search_space: The choices of each hyperparameter, or None for a log-uniform range.
        path: The search's directory, which the caller has locked.
        is_shared: Whether other machines may be running trials of this study.
    """

    def __init__(
        self,
        study: optuna.Study,
        search_space: Mapping[str, list[Any] | None],
        defaults: dict[str, Any],
        path: Path,
        seed: int,
        is_shared: bool,
    ) -> None:
        self.study, self.search_space = study, search_space
        self.defaults, self.seed = defaults, seed
        owner_path = path / OWNER_FILE
        if not owner_path.exists():  # stored, so that the ID stays the same if `path` is moved
            write_atomically(owner_path, f"{socket.gethostname()}:{path.resolve()}".encode())
        self.owner_id = owner_path.read_text("utf-8")
        if not study.trials:
            study.enqueue_trial(defaults)
        # The directory is locked, so any of its trials that is still RUNNING was interrupted.
        # Optuna cannot reopen a trial, so a new trial takes over its parameters and its runs.
        for trial in study.get_trials(states=[TrialState.RUNNING]):
            if not is_shared or trial.user_attrs.get(OWNER_KEY) == self.owner_id:
                params = trial.system_attrs.get("fixed_params", {}) | trial.params
                attributes = {DIRECTORY_KEY: self.get_directory_name(trial)}
                study.enqueue_trial(params, user_attrs=attributes)
                study.tell(trial.number, state=TrialState.FAIL)

    @property
    def finished_trials(self) -> list[FrozenTrial]:
        return self.study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])

    @property
    def pruned_count(self) -> int:
        return sum(trial.state == TrialState.PRUNED for trial in self.finished_trials)

    @property
    def best_trial(self) -> FrozenTrial:
        """The earliest trial with the highest value, so that the default wins a tie."""
        complete_trials = self.study.get_trials(states=[TrialState.COMPLETE])
        return max(complete_trials, key=lambda trial: trial.values[0])

    def start_trial(self) -> Trial:
        trial = self.study.ask()
        # Seeded by the trial number, or a resumed or joining process would repeat earlier samples.
        self.study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=SAMPLER_STARTUP_TRIALS,
            seed=(self.seed * 100_003 + trial.number) % 2**32,
        )
        for name, choices in self.search_space.items():
            if choices is None:
                center = self.defaults[name]
                trial.suggest_float(
                    name, center / RATE_RANGE_FACTOR, center * RATE_RANGE_FACTOR, log=True
                )
            else:
                trial.suggest_categorical(name, choices)
        trial.set_user_attr(DIRECTORY_KEY, self.get_directory_name(trial))
        trial.set_user_attr(OWNER_KEY, self.owner_id)
        return trial

    @staticmethod
    def get_directory_name(trial: Trial | FrozenTrial) -> str:
        """Return `trial-N`. A shared study is untrusted, so no other stored name is accepted."""
        stored = str(trial.user_attrs.get(DIRECTORY_KEY))
        return stored if re.fullmatch(r"trial-\d+", stored) else f"trial-{trial.number}"

    def complete_trial(self, trial: Trial, value: float) -> None:
        self.study.tell(trial, value)

    def prune_trial(self, trial: Trial) -> None:
        self.study.tell(trial, state=TrialState.PRUNED)


@contextmanager
def suppress_optuna_logs() -> Iterator[None]:
    previous_verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(previous_verbosity)


def _open_storage(location: str) -> optuna.storages.BaseStorage:
    if "://" not in location:
        return JournalStorage(_JournalBackend(Path(location).resolve()))
    from sqlalchemy.pool import NullPool  # Optuna never closes a pooled connection

    return optuna.storages.RDBStorage(location, engine_kwargs={"poolclass": NullPool})


def open_study(
    storage: str, directory: Path, name: str, conditions: dict[str, Any]
) -> optuna.Study:
    """Create a study, or load the one with this name.

    Args:
        storage: A database URL, the path of a journal file, or "" for a journal in `directory`.
        conditions: The env, objective, search space and settings. Trials are comparable only
            if these are equal, so a study that was created with others is rejected.
    """
    if not storage:  # the directory is locked, so only a killed process can have left this file
        (directory / f"{JOURNAL_FILE}.lock").unlink(missing_ok=True)
    location = storage or str(directory / JOURNAL_FILE)
    try:
        study = optuna.create_study(
            storage=_open_storage(location),
            study_name=name,
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=PRUNER_STARTUP_TRIALS),
            load_if_exists=True,
        )
    except StorageError:
        raise
    except Exception as error:  # each database driver has its own exception types
        reason = str(error).partition("\n")[0]
        raise StorageError(
            f"Cannot open the study's storage ({reason}). Set storage to an SQLAlchemy URL "
            "whose driver is installed, or to the path of a journal file."
        ) from None
    if CONDITIONS_KEY not in study.user_attrs:
        study.set_user_attr(CONDITIONS_KEY, conditions)
    stored_conditions = clip_buffer_size(study.user_attrs[CONDITIONS_KEY])
    if "decay_fraction" not in stored_conditions:  # the study predates format 4
        conditions = restore_defaults_3(conditions)
    for key, stored_value in stored_conditions.items():
        if conditions.get(key, stored_value) != stored_value:
            raise StorageError(
                f"The study {name!r} has {key} = {stored_value}, not {conditions.get(key)}. "
                "Use the study's value, or choose another output directory or study name."
            )
    return study


class _JournalBackend(JournalFileBackend):
    """A journal file that recovers from partial writes. Unlike SQLite, it is safe on NFS."""

    def __init__(self, path: Path) -> None:
        if path.is_file():
            with path.open("rb") as file:  # Optuna would append to any file
                if not JOURNAL_PREFIX.startswith(file.read(len(JOURNAL_PREFIX))):
                    raise ValueError(f"{path} is not an Optuna journal")
        # Optuna's default lock is a symlink, which it never detects as stale once it dangles.
        self.path, self.lock = path, JournalFileOpenLock(str(path))
        super().__init__(str(path), self.lock)

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with handle_write_errors(self.path):
            self.lock.acquire()
            try:
                self._remove_partial_line()
            finally:
                self.lock.release()
            super().append_logs(logs)

    def _remove_partial_line(self) -> None:
        """A killed process or a full disk can leave one, and it would corrupt the next line."""
        with self.path.open("r+b") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            if file.read(1) not in (b"\n", b""):
                file.truncate(self.path.read_bytes().rfind(b"\n") + 1)
