"""Wrappers for the private or undocumented JAX APIs that have no public equivalent.

Check this module after upgrading JAX. Each function imports what it needs, so importing the
module does not import JAX.
"""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# Primitives that only call a nested jaxpr.
_CALL_PRIMITIVES = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")


def replace_compilation_cache(
    get: Callable[[str], bytes | None], put: Callable[[str, bytes], None], directory: Path
) -> None:
    """Make JAX's persistent cache use `get` and `put`. The public API only sets a directory."""
    from jax._src import compilation_cache

    cache: Any = SimpleNamespace(get=get, put=put, _path=directory)  # JAX's `CacheInterface`
    compilation_cache.reset_cache()
    compilation_cache._cache, compilation_cache._cache_initialized = cache, True


def create_cpu_devices(device_count: int) -> tuple[Any, ...]:
    """Start a synchronous CPU client outside JAX's backend registry, and return its devices."""
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=device_count)
    return tuple(client.devices())


def is_local_device(device: Any) -> bool:
    """Whether this process owns `device`. `jax.local_devices` lists only registered backends."""
    return bool(device.process_index == device.client.process_index())


def get_process_index() -> int:
    """Like `jax.process_index`, without initializing any backend."""
    return int(_get_distributed_state().process_id)


def get_process_count() -> int:
    """Like `jax.process_count`, without initializing any backend."""
    return int(_get_distributed_state().num_processes)


def set_distributed_value(key: str, value: str) -> None:
    """Write to the coordinator's key-value store. Requires `jax.distributed.initialize`."""
    _get_distributed_state().client.key_value_set(key, value)


def wait_for_distributed_value(key: str, timeout_ms: int) -> str:
    """Block until a process has called `set_distributed_value(key, ...)`, and return the value."""
    value: str = _get_distributed_state().client.blocking_key_value_get(key, timeout_ms)
    return value


def wait_at_distributed_barrier(name: str, timeout_ms: int) -> None:
    """Block until every process reaches barrier `name`. JAX's public barrier takes no timeout."""
    _get_distributed_state().client.wait_at_barrier(name, timeout_ms)


def _get_distributed_state() -> Any:
    from jax._src import distributed

    return distributed.global_state


def get_open_jaxpr(jaxpr: Any) -> Any:
    """Unwrap a `ClosedJaxpr`. A nested jaxpr without constants may already be unwrapped."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def get_called_jaxpr(equation: Any) -> Any | None:
    """Return the nested jaxpr that `equation` calls, or None if its primitive is not a call."""
    if equation.primitive.name not in _CALL_PRIMITIVES:
        return None
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def get_cpu_compiler_options(single_threaded: bool, library_kernels: bool) -> dict[str, Any]:
    """Return XLA debug options for `jax.jit`. Their names change between minor JAX versions.

    Args:
        single_threaded: Optimize for a program that runs on the calling thread.
        library_kernels: Allow XLA to call YNNPACK kernels instead of generating code.
    """
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}  # harmless without AVX-512
    if single_threaded:
        options["xla_cpu_multi_thread_eigen"] = False
        # Buffer reuse serializes kernels, so fewer are dispatched to sleeping threads.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        # A short reduction gains nothing from a second kernel, which adds compile time.
        options["xla_disable_hlo_passes"] = "tree_reduction_rewriter"
    if not library_kernels:
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
    return options
