"""XLA configuration for small programs on a CPU. Accelerators ignore the compiler options."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any

import jax
import threadpoolctl

from steadyrl.runtime import jax_compat
from steadyrl.runtime.cache import install_cache
from steadyrl.runtime.resources import configure_malloc, disable_gpu_preallocation

# In multiplications. Below this size, waking a thread takes longer than the matrix product.
MIN_THREADED_WORK = 4_000_000


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` with the default rank and dtype promotion, regardless of the user's JAX config."""

    @wraps(function)
    def trace_function(*arguments: Any) -> Any:
        with use_default_promotion():
            return function(*arguments)

    return jax.jit(trace_function, **options)


@contextmanager
def use_default_promotion() -> Iterator[None]:
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def configure_jax() -> None:
    disable_gpu_preallocation()
    install_cache()
    configure_malloc()


def create_lapack_limiter() -> Callable[[], AbstractContextManager[Any]]:
    """Return a factory of contexts that limit SciPy's LAPACK, which JAX uses, to one thread.

    Call this after LAPACK is loaded. Its threads busy-wait between calls, which slows a run tenfold
    on a loaded machine.
    """
    controller = threadpoolctl.ThreadpoolController()
    paths = [library["filepath"] for library in controller.info()]
    scipy_paths = [path for path in paths if "scipy" in Path(path).parent.name]
    return partial(controller.select(filepath=scipy_paths).limit, limits=1)


def get_cpu_options(work: int, acts_once: bool = False) -> dict[str, Any]:
    """Return the `compiler_options` for a CPU program.

    Args:
        work: The batch size times the network size, in multiplications.
        acts_once: Whether the program is a single forward pass.
    """
    is_small = work < MIN_THREADED_WORK
    # In one small forward pass, library kernels take longer to set up than to run.
    return jax_compat.get_cpu_compiler_options(
        single_threaded=is_small, library_kernels=not (is_small and acts_once)
    )
