import gc
import os
from functools import lru_cache

import jax
import pytest
from synthetic_runs import write_run, write_seeds

from steadyrl.runtime.resources import count_cores

# Every core runs tests, so extra threads would only busy-wait.
os.environ.setdefault("PJRT_NPROC", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # tests share any GPU
# Compilation dominates the suite's time, so tests and their subprocesses skip most optimizations.
# CI also runs some tests with this variable set to 0, which is what users get.
if os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1":
    jax.config.update("jax_disable_most_optimizations", True)
# The compiler makes many small allocations.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=4000")
gc.set_threshold(50_000)  # tracing makes many objects, and few cycles


@pytest.fixture(scope="session", autouse=True)
def use_private_cache(tmp_path_factory):
    """One cache for the whole session and its child processes, away from the user's own."""
    base = tmp_path_factory.getbasetemp()
    os.environ["XDG_CACHE_HOME"] = str(base.parent if "PYTEST_XDIST_WORKER" in os.environ else base)
    os.environ["XDG_STATE_HOME"] = str(base)
    from steadyrl.runtime.compiler import configure_jax

    configure_jax()


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    """Default run directories are created in the test's temporary directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def enable_optimizations(monkeypatch):
    """Enable XLA's optimizations, for a test that spends longer training than compiling."""
    from steadyrl.training import runner_builder

    monkeypatch.setattr(
        runner_builder, "_get_cached_programs", lru_cache(runner_builder._build_programs)
    )
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def write_synthetic_run():
    return write_run


@pytest.fixture
def write_synthetic_seeds():
    return write_seeds


def pytest_addoption(parser):
    parser.addoption(
        "--libraries", action="store_true", help="fail where an env library is missing"
    )
    parser.addoption("--gpu", action="store_true", help="train even small networks on the GPU")


@pytest.fixture(scope="session", autouse=True)
def select_device(request, use_private_cache):
    if request.config.getoption("--gpu"):
        from steadyrl.training.plan import MIN_ACCELERATOR_WORK

        assert jax.devices("gpu")
        MIN_ACCELERATOR_WORK.update(compiled=0, gymnasium=0)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """More than the cores, since many tests wait on a hung env or another process."""
    return count_cores() + 1


def pytest_collection_modifyitems(items):
    """Start with the tests that mostly wait, so that other tests run meanwhile."""
    items.sort(key=lambda item: item.path.name not in ("test_runners.py", "test_interrupts.py"))
