"""JAX configuration and the compilation cache, as set by the user and by steadyrl."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium.spaces import MultiDiscrete
from helpers import ROOT, SMALL_SETTINGS, assert_same_weights, train, train_small
from jax.extend.backend import get_compile_options
from toy_envs import ToyEnv, WalkJaxEnv

import steadyrl
from steadyrl.runtime import cache


def run_python(code, **variables):
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("XLA_PYTHON")
    }
    result = subprocess.run(
        [sys.executable, "-c", code], env=inherited | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("shared_path", ["cache", "cache/key"])
def test_cache_ignores_entries_writable_by_other_users(shared_path):
    compilation_cache = cache.CompilationCache(Path("cache"))
    compilation_cache.put("key", b"program")
    assert compilation_cache.get("key") == b"program"
    Path(shared_path).chmod(0o777)
    assert compilation_cache.get("key") is None


def test_cache_is_pruned_despite_a_subdirectory(monkeypatch):
    Path("cache").mkdir(0o700)
    Path("cache/old").write_bytes(bytes(10_000))
    os.utime("cache/old", (0, 0))
    Path("cache/subdirectory").mkdir()
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    cache.CompilationCache(Path("cache")).put("key", b"program")
    assert sorted(path.name for path in Path("cache").iterdir()) == ["key", "subdirectory"]


def test_xla_autotune_cache_is_disabled():
    options = get_compile_options(1, 1).executable_build_options.debug_options
    assert not options.xla_gpu_per_fusion_autotune_cache_dir


@pytest.mark.parametrize(
    "call", ["load(FIXTURE)", "check('CartPole-v1', steps=9)", "Trainer('CartPole-v1', algo='sac')"]
)
def test_no_gpu_memory_is_preallocated(call):
    code = f"""
import contextlib, os, steadyrl
FIXTURE = {str(ROOT / "tests/fixtures/format-2/dqn")!r}
with contextlib.suppress(steadyrl.SettingsError):
    steadyrl.{call}
print(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))
"""
    assert run_python(code) == "false"


def test_join_cluster_initializes_no_backend():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    code = f"""
from jax._src import xla_bridge
from steadyrl.engine import sharding
index = sharding.join_cluster("127.0.0.1:{port}", 1, 0)
print(index, sharding.is_primary_process(), xla_bridge.backends_are_initialized())
"""
    assert run_python(code).splitlines()[-1] == "0 True False"


def test_importing_jax_compat_does_not_import_jax():
    code = "import sys, steadyrl.runtime.jax_compat; print({'jax', 'jaxlib'} & sys.modules.keys())"
    assert run_python(code) == "set()"


def test_bfloat16_env_state_resumes_exactly():
    class Bfloat16Walk(WalkJaxEnv):
        def reset(self, key):
            return (jnp.bfloat16(0), 0), np.zeros(2, np.float32)

    uninterrupted = train_small(Bfloat16Walk)
    paused = train_small(Bfloat16Walk, callback=lambda metrics: metrics.step >= 96)
    assert_same_weights(uninterrupted, steadyrl.resume(paused, env=Bfloat16Walk, progress=False))


@pytest.mark.parametrize(
    ("env", "settings"),
    [("Pendulum-v1", {"memory": "gru"}), ("Pendulum-v1", {"algo": "sac", "backend": "gymnasium"})],
)
def test_strict_promotion_config_does_not_affect_steadyrl(env, settings):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        # No other test uses this hidden size, so the network is traced under the strict rules.
        run = train(env, 64, **SMALL_SETTINGS | settings | {"hidden": (7,)})
        assert run.policy.predict([1, 0, 0]).action.shape == (1,)
        assert steadyrl.export(steadyrl.resume(run, steps=128, progress=False), "a.onnx").exists()


def test_categories_beyond_float32_precision_remain_distinct():
    start = 2**24 + 1

    class LargeIdEnv(ToyEnv):
        observation_space = MultiDiscrete([4], start=[start])

        def get_observation(self):
            self.index = self.np_random.integers(4)
            return np.array([start + self.index])

        def get_reward(self, action):
            return float(action == self.index % 2)

    run = train_small(LargeIdEnv, 3200, learning_rate=0.03)
    observations = start + np.arange(4)[:, None]
    assert run.policy.act(observations).tolist() == [0, 1, 0, 1]
    session = onnxruntime.InferenceSession(steadyrl.export(run, "policy.onnx"))
    assert session.run(None, {"observation": observations})[0].tolist() == [0, 1, 0, 1]


def test_onnx_metadata_is_strict_json():
    model = onnx.load(steadyrl.export(ROOT / "tests/fixtures/format-2/dqn", "policy.onnx"))
    (text,) = (entry.value for entry in model.metadata_props if entry.key == "spaces")
    low = json.loads(text, parse_constant=pytest.fail)["observation"]["low"]
    assert [float(value) for value in low[:2]] == [pytest.approx(-4.8), -np.inf]
