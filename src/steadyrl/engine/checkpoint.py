"""The checkpoint file: learner state, env state if it is restorable, and the logger's position."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from steadyrl import storage
from steadyrl.engine.learner import Learner
from steadyrl.engine.state import LearnerState
from steadyrl.errors import StorageError
from steadyrl.policy.network import Network
from steadyrl.policy.serialization import flatten_with_names, restore_tree
from steadyrl.spaces import Spaces

ALGORITHM_STATE_PREFIX = "learner/per_env/algorithm/"


class Checkpoint(NamedTuple):
    state: LearnerState
    envs: Any  # None for host envs
    header: dict[str, Any]

    def write(self, path: Path, network: Network) -> None:
        network_header = {
            "spaces": network.spaces.to_json(),
            "architecture": dataclasses.asdict(network.architecture),
        }
        tensors = flatten_with_names(
            {"learner": self.state.replace_hyperparams(None), "envs": self.envs}
        )
        storage.save_tensors(path, "checkpoint", tensors, self.header | network_header)

    def read(self, path: Path, learner: Learner) -> Checkpoint:
        """Read the checkpoint at `path`, using this one as a template.

        All shapes must match the template's, except for the replay buffer's capacity.
        """
        tensors, header = storage.load_tensors(path, "checkpoint")
        with storage.handle_read_errors(path, "checkpoint"):
            stored_spaces = Spaces.from_json(header["spaces"])
        if stored_spaces.to_json() != learner.network.spaces.to_json():
            raise StorageError(
                f"{path} was trained on other observation or action spaces than this env's. "
                "Resume it with the env that it was trained on."
            )
        env_tensors = {
            name: tensors.pop(name) for name in list(tensors) if name.startswith("envs/")
        }
        template = {"learner": self.state}
        _match_optional_tensors(tensors, flatten_with_names(template))
        try:
            restored = restore_tree(template, tensors, ALGORITHM_STATE_PREFIX)
            state = restored["learner"].map_algorithm_state(learner.untraced.restore)
        except ValueError as error:
            raise StorageError(
                f"{path} does not fit the settings in its config.toml ({error}). Undo any edit to "
                "that file, or start a new run with --start-from."
            ) from None
        try:
            envs = restore_tree({"envs": self.envs}, env_tensors)["envs"]
        except ValueError:  # the env state's shapes have changed, so episodes restart
            envs = None
        return Checkpoint(state, envs, header)


def _match_optional_tensors(tensors: dict[str, Any], expected: dict[str, Any]) -> None:
    """Add or remove the tensors that only some runs with the same settings have."""
    # A replay buffer has a `valid` mask only if steps can be lost, as with `env_restarts`.
    valid, terminated = (ALGORITHM_STATE_PREFIX + name for name in ("valid", "terminated"))
    if valid in expected and terminated in tensors:
        tensors.setdefault(valid, tensors[terminated] | True)
    for name in tensors.keys() - expected.keys():
        if name == valid or name.startswith("learner/replicated/stages/hindsight/"):
            del tensors[name]
