"""The policy file: parameters, statistics, spaces and architecture in one safetensors file."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from steadyrl import storage
from steadyrl.errors import StorageError
from steadyrl.numerics.reward_normalization import RewardStatistics
from steadyrl.numerics.statistics import RunningMoments
from steadyrl.policy.heads import HEADS, Params
from steadyrl.policy.network import Architecture, Network
from steadyrl.policy.torso import TorsoFactory
from steadyrl.rollout import AnyArray
from steadyrl.spaces import Spaces
from steadyrl.version import __version__


class Parameters(NamedTuple):
    """The parts of a policy that training changes."""

    params: Params
    observation_moments: RunningMoments | None
    reward_statistics: RewardStatistics | None
    reward_scale: AnyArray  # [], the env's reward per unit of the critic's output
    value_offset: AnyArray = np.float32(0)  # [], added to the value after scaling


def flatten_with_names(tree: Any) -> dict[str, Any]:
    """Return the leaves of a pytree, keyed by paths such as `params/actor/head`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def restore_tree(
    template: Any, tensors: dict[str, Any], resizable_prefix: str | None = None
) -> Any:
    """Return a pytree like `template`, whose leaves are the `tensors` of the same names.

    Tensors whose names start with `resizable_prefix` may differ in the length of their second axis.

    Raises:
        ValueError: If a tensor is missing or unknown, or has a different shape or dtype.
    """
    leaves, expected = [], flatten_with_names(template)
    if mismatched := sorted(expected.keys() ^ tensors.keys()):
        problem = "missing" if mismatched[0] in expected else "unknown"
        raise ValueError(f"the tensor {mismatched[0]} is {problem}")
    for name, leaf in expected.items():
        tensor, shape = storage.decode_tensor(tensors[name], leaf.dtype), leaf.shape
        if resizable_prefix and name.startswith(resizable_prefix) and len(shape) > 1:
            shape = (shape[0], *tensor.shape[1:2], *shape[2:])
        if tensor.shape != shape or tensor.dtype != leaf.dtype:
            raise ValueError(f"{name} has shape {tensor.shape}, not {leaf.shape}")
        leaves.append(tensor)
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def write_policy(
    path: Path, network: Network, parameters: Parameters, env: str, **extra_header: Any
) -> None:
    header = {
        "spaces": network.spaces.to_json(),
        "architecture": dataclasses.asdict(network.architecture),
        "custom_torso": network.custom_torso is not None,
        "env": env,
        "version": __version__,
    }
    storage.save_tensors(path, "policy", flatten_with_names(parameters), header | extra_header)


def read_policy(path: Path, torso: TorsoFactory | None) -> tuple[Network, Parameters, str]:
    """Return the network, the parameters and the env name from a file or run directory."""
    if path.is_dir():
        if not (path / storage.POLICY_FILE).exists() and (seeds := sorted(path.glob("seed-*"))):
            raise StorageError(f"{path} holds {len(seeds)} seeds. Choose one, such as {seeds[0]}.")
        path = path / storage.POLICY_FILE
    tensors, header = storage.load_tensors(path, "policy")
    with storage.handle_read_errors(path, "policy"):
        if header["custom_torso"] and torso is None:
            raise StorageError(
                f"{path} was trained with a custom torso, and a policy file holds no code. "
                "From Python, pass the same torso=... again."
            )
        architecture = header["architecture"]
        if architecture["head"] not in HEADS:
            raise StorageError(
                f"{path} has a {architecture['head']!r} head. Register its algorithm, from Python."
            )
        spaces = Spaces.from_json(header["spaces"])
        network = Network(
            spaces, Architecture(**architecture), torso if header["custom_torso"] else None
        )

        def create_shape_struct(*shape: int) -> Any:
            return jax.ShapeDtypeStruct(shape, "float32")

        size = network.encoder.size
        template = Parameters(
            {
                network_name: {name: create_shape_struct(*shape) for name, shape in shapes.items()}
                for network_name, shapes in network.shapes.items()
            },
            RunningMoments(
                create_shape_struct(), create_shape_struct(size), create_shape_struct(size)
            )
            if network.normalized
            else None,
            jax.eval_shape(RewardStatistics.create)
            if "reward_statistics/has_terminated" in tensors
            else None,
            create_shape_struct(),
            create_shape_struct(),
        )
        return network, restore_tree(template, tensors), str(header["env"])
