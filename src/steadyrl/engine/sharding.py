"""Device selection, sharding of the envs over devices, and multi-process coordination."""

import contextlib
import itertools
import json
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from steadyrl.errors import SettingsError, format_install_hint
from steadyrl.runtime import jax_compat
from steadyrl.runtime.compiler import jit
from steadyrl.runtime.cpu_client import get_cpu_devices, set_thread_count
from steadyrl.runtime.processes import is_process_owned
from steadyrl.runtime.resources import count_cores

ENV_AXIS = "envs"
REPLICATED = PartitionSpec()
MAX_CPU_DEVICES = 8  # a machine with more cores may use one device per core
BARRIER_TIMEOUT_MS = 7 * 24 * 3600 * 1000
# IDs of barriers and broadcasts. All processes call them in the same order, so the IDs match.
_sync_counter = itertools.count()


def shard_along(axis: int) -> PartitionSpec:
    return PartitionSpec(*[None] * axis, ENV_AXIS)


@dataclass(frozen=True)
class DeviceMesh:
    """The devices of a run. Each holds an equal shard of the envs.

    `all_reduce_mean`, `all_gather`, `get_local_shard` and `get_env_indices` work only inside a
    function passed to `compile`.
    """

    devices: tuple[Any, ...]

    @cached_property
    def mesh(self) -> Mesh | None:
        return Mesh(np.array(self.devices), (ENV_AXIS,)) if len(self.devices) > 1 else None

    @property
    def process_count(self) -> int:
        return len({device.process_index for device in self.devices})

    @property
    def rank(self) -> int:
        return jax.process_index() if self.process_count > 1 else 0

    @cached_property
    def local_device(self) -> Any:
        """The first device of this process."""
        return next(device for device in self.devices if jax_compat.is_local_device(device))

    def all_reduce_mean(self, tree: Any) -> Any:
        """Average each leaf over the devices."""
        if self.mesh is None:
            return tree
        flat, unflatten = ravel_pytree(tree)  # one collective, since each one is a barrier
        return unflatten(jax.lax.pmean(flat, ENV_AXIS))

    def all_gather(self, tree: Any) -> Any:
        """Stack each leaf of all devices on a new first axis. Integers must be exact in float32."""
        if self.mesh is None:
            return jax.tree.map(lambda x: x[None], tree)
        flat, unflatten = ravel_pytree(tree)
        return jax.vmap(unflatten)(jax.lax.all_gather(flat, ENV_AXIS))

    def get_local_shard(self, tree: Any, axis: int) -> Any:
        """Slice this device's envs from arrays that hold all envs along `axis`."""

        def slice_leaf(x: Any) -> Any:
            size = x.shape[axis] // len(self.devices)
            return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(ENV_AXIS) * size, size, axis)

        return tree if self.mesh is None else jax.tree.map(slice_leaf, tree)

    def get_env_indices(self, num_envs: int) -> Any:
        """Return the global indices of this device's `num_envs` envs."""
        offset = 0 if self.mesh is None else jax.lax.axis_index(ENV_AXIS) * num_envs
        return offset + jax.numpy.arange(num_envs)

    def compile(
        self, function: Callable[..., Any], in_specs: Any, out_specs: Any, **options: Any
    ) -> Any:
        """Jit `function`, sharding its arguments by `in_specs` and its results by `out_specs`."""
        if self.mesh is not None:
            # The inner jit stops constants from becoming arguments. JAX 0.11 crashes on empty ones.
            function = jax.shard_map(
                jax.jit(function),
                mesh=self.mesh,
                in_specs=in_specs,
                out_specs=out_specs,
                check_vma=False,
            )
        return jit(function, **options)

    def put_on_devices(self, tree: Any, specs: Any, local: bool = False) -> Any:
        """Transfer host arrays to the devices. If `local`, `tree` is this process's shard only."""
        if (mesh := self.mesh) is None:
            return jax.device_put(tree, self.devices[0])

        def put_subtree(spec: PartitionSpec, subtree: Any) -> Any:
            sharding = NamedSharding(mesh, spec)
            return jax.tree.map(
                lambda x: jax.make_array_from_process_local_data(
                    sharding, np.asarray(x), None if local else np.shape(x)
                ),
                subtree,
            )

        return jax.tree.map(
            put_subtree, specs, tree, is_leaf=lambda x: isinstance(x, PartitionSpec)
        )

    def fetch(self, tree: Any) -> Any:
        """Gather the global arrays on the host. Every process must call this at the same point."""
        if self.process_count == 1:
            return jax.tree.map(np.asarray, tree)
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(tree, tiled=True)

    def get_local_replica(self, tree: Any) -> Any:
        """Return the first local device's replica of replicated arrays, without blocking."""
        return tree if self.mesh is None else jax.tree.map(lambda x: x.addressable_data(0), tree)

    def all_reduce_max(self, *values: int) -> list[int]:
        """Return the maximum of each value over all processes, so that they decide identically."""
        if self.process_count == 1:
            return list(values)
        from jax.experimental import multihost_utils

        wait_at_barrier()
        gathered = multihost_utils.process_allgather(np.array(values, np.int32))
        return [int(value) for value in gathered.max(0)]


def restrict_to_cpu() -> None:
    """Keep JAX from initializing an accelerator, which would take memory from other processes.

    Does nothing unless steadyrl owns the process and `jax_platforms` is unset.
    """
    if is_process_owned() and not jax.config.jax_platforms:
        jax.config.update("jax_platforms", "cpu")


def select_devices(platform: str, device_count: int, threaded: bool) -> DeviceMesh:
    """Select `device_count` devices of `platform`, or all of them in a multi-process run.

    Args:
        threaded: Whether a CPU device may use one thread per core.
    """
    if platform == "cpu" and get_process_count() == 1:
        max_count = max(count_cores(), MAX_CPU_DEVICES)
        if device_count > max_count:
            raise SettingsError(
                f"devices={device_count} exceeds the limit of {max_count} CPU devices. "
                f"Set devices={max_count} or lower."
            )
        return DeviceMesh(get_cpu_devices(device_count, threaded and device_count == 1))
    try:
        available = _get_backend_devices(platform, threaded)
    except RuntimeError:
        raise SettingsError(
            f"device={platform!r}, but JAX found no such device. {format_install_hint('cuda')}"
        ) from None
    if get_process_count() > 1:
        return DeviceMesh(tuple(available))
    if device_count > len(available):
        raise SettingsError(
            f"devices={device_count} exceeds the number of {platform} devices that JAX found. "
            f"Set devices={len(available)} or lower."
        )
    return DeviceMesh(tuple(available[:device_count]))


def _get_backend_devices(platform: str, threaded: bool) -> list[Any]:
    """Return the devices of JAX's own backend, the only ones with cross-process collectives.

    In a process that steadyrl owns, the backend is configured like a private CPU client.
    """
    if not is_process_owned():
        return jax.devices(platform)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    with set_thread_count(threaded):
        return jax.devices(platform)


def join_cluster(coordinator: str, process_count: int | None, process_id: int | None) -> int:
    """Join a multi-process run, and return the index of this process.

    Args:
        coordinator: "HOST:PORT", or "auto" to detect the cluster from SLURM or Open MPI.
    """
    address = None if coordinator == "auto" else coordinator
    if address:
        _check_reachable(address.rpartition(":")[0])
    try:
        jax.distributed.initialize(
            address,
            process_count,
            process_id,
            coordinator_bind_address=address,  # the default would listen on every interface
            heartbeat_timeout_seconds=20,
            shutdown_timeout_seconds=20,
        )
    except ValueError as error:
        raise SettingsError(
            f"Cannot join the multi-process run: {error} Outside SLURM and Open MPI, pass "
            "--coordinator HOST:PORT, --processes and --process-id."
        ) from None
    return get_process_index()


def _check_reachable(host: str) -> None:
    """Reject a hostname that resolves to loopback, as Debian's own hostname does (127.0.1.1)."""
    with contextlib.suppress(OSError):  # JAX reports a name that does not resolve
        address = socket.gethostbyname(host)
        if address.startswith("127.") and host not in (address, "localhost"):
            raise SettingsError(
                f"The coordinator {host} resolves to {address}, which no other machine can reach. "
                "Map that name to its network address in /etc/hosts, or use 127.0.0.1 if all "
                "processes run on this machine."
            )


def is_primary_process() -> bool:
    """Whether this process writes files and reports progress. Initializes no JAX backend."""
    return get_process_index() == 0


def get_process_index() -> int:
    """Unlike `jax.process_index`, initializes no backend before steadyrl has configured it."""
    return jax_compat.get_process_index()


def broadcast_from_primary(value: Any) -> Any:
    """Return process 0's `value`, sent as JSON. Every process must call this at the same point."""
    if not jax.distributed.is_initialized():
        return value
    key = f"steadyrl-{next(_sync_counter)}"
    if is_primary_process():
        jax_compat.set_distributed_value(key, json.dumps(value))
    return json.loads(jax_compat.wait_for_distributed_value(key, BARRIER_TIMEOUT_MS))


def get_process_count() -> int:
    """Unlike `jax.process_count`, initializes no backend."""
    return jax_compat.get_process_count()


def wait_at_barrier() -> None:
    """Block until every process has called this, for at most `BARRIER_TIMEOUT_MS`.

    JAX's collectives time out after 30 s, which slow envs can exceed. The coordinator still
    detects a process that has exited.
    """
    if jax.distributed.is_initialized():
        jax_compat.wait_at_distributed_barrier(
            f"steadyrl-{next(_sync_counter)}", BARRIER_TIMEOUT_MS
        )
