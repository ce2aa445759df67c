"""Container and process limits, full disks, and device selection."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import (
    FAST_COMPILE_SETTINGS,
    TOY_ENVS_FILE,
    read_update_count,
    run_cli,
    to_flags,
    train,
    train_small,
)
from toy_envs import SignEnv

import steadyrl
from steadyrl import SettingsError, StorageError
from steadyrl.engine.sharding import join_cluster
from steadyrl.experiments.study import open_study
from steadyrl.runtime import resources
from steadyrl.runtime.cache import CompilationCache

CGROUP_V2_FILES = {
    "membership": "0::/pod/box\n",
    "pod/cpu.max": "150000 100000\n",
    "pod/box/cpu.max": "max 100000\n",
    "pod/memory.max": "max\n",
    "pod/box/memory.max": "4000000000\n",
}
CGROUP_V1_FILES = {
    "membership": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n",
    "cpu,cpuacct/cpu.cfs_quota_us": "200000\n",
    "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    "memory/memory.limit_in_bytes": "4000000000\n",
}


@pytest.mark.parametrize("files", [CGROUP_V1_FILES, CGROUP_V2_FILES])
def test_cgroup_limits_override_host_resources(files, monkeypatch, tmp_path):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (resources.count_cores(), resources.get_memory_limit()) == (2, 4 * 10**9)
    with pytest.raises(SettingsError, match=r"may use 4.0 GB. Lower buffer"):
        train("CartPole-v1", algo="dqn", buffer="30M")


@pytest.mark.slow
def test_address_space_limit_is_reported_in_one_line():
    result = run_cli(
        "train",
        "CartPole-v1",
        "--algo",
        "dqn",
        "--buffer",
        "1B",
        under=["prlimit", f"--as={6 * 10**9}"],
    )
    assert result.returncode == 2 and len(result.stderr.splitlines()) == 1 and "GB" in result.stderr
    assert float(result.stderr.partition("may use ")[2].split()[0]) < 6


@pytest.fixture
def small_disk(tmp_path):
    """Yield the mount point of a 1 MB tmpfs, and a function that fills it."""
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("this user cannot mount a file system")

    def fill_disk():
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(2**21))

    yield disk, fill_disk
    subprocess.run(["umount", "-l", disk], check=True)


def test_resume_on_full_disk_preserves_the_run(small_disk):
    disk, fill_disk = small_disk
    run = train_small("CartPole-v1", out=disk / "run")
    fill_disk()
    with pytest.raises(StorageError, match="No space left on device"):
        steadyrl.resume(run, steps=512)
    assert run.finished and read_update_count(run) == 8
    (disk / "filler").unlink()
    assert steadyrl.resume(run, steps=512).steps == 512


def test_cache_recovers_after_full_disk(small_disk):
    disk, _ = small_disk
    cache = CompilationCache(disk / "cache")
    cache.put("key", value := os.urandom(2**21))
    assert cache.get("key") is None
    cache.put("key", value[:1000])
    assert cache.get("key") == value[:1000]


@pytest.mark.slow
def test_truncated_cache_entries_are_rewritten_without_warning(tmp_path):
    def run_training():
        arguments = ["train", "CartPole-v1", "--steps", 64, *to_flags(**FAST_COMPILE_SETTINGS)]
        return run_cli(*arguments, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")})

    run_training()
    entries = [path for path in Path("cache/steadyrl").iterdir() if path.stat().st_size > 100]
    for entry in entries:
        os.truncate(entry, 50)
    assert "Warning" not in run_training().stderr
    assert entries and all(entry.stat().st_size > 100 for entry in entries)


def test_workers_need_no_space_in_the_temporary_directory(small_disk, monkeypatch):
    disk, fill_disk = small_disk
    fill_disk()
    monkeypatch.setattr("tempfile.tempdir", str(disk))
    assert train_small(SignEnv, workers=2).finished
    monkeypatch.setattr("steadyrl.runtime.shared_memory.CDLL", lambda _: None)  # as on macOS
    with pytest.raises(StorageError, match=r"No space left on device.*set workers=1"):
        train_small(SignEnv, workers=2)


def test_study_raises_storage_error_on_full_disk_and_reopens(small_disk):
    disk, fill_disk = small_disk
    study = open_study("", disk, "name", {})
    fill_disk()
    with pytest.raises(StorageError, match="No space left"):
        study.set_user_attr("long", "x" * 10_000)
    (disk / "filler").unlink()
    open_study("", disk, "name", {}).set_user_attr("short", 1)
    assert open_study("", disk, "name", {}).user_attrs == {"terms": {}, "short": 1}


@pytest.mark.slow
def test_programs_compile_only_for_the_selected_device():
    code = f"""
import jax, steadyrl
from jax._src import compiler
jax.config.update("jax_default_device", jax.devices()[1])
used_ids, compile = set(), compiler.compile_or_get_cached
def record_devices(*arguments, **options):
    executable = compile(*arguments, **options)
    used_ids.update(device.id for device in executable.local_devices())
    return executable
compiler.compile_or_get_cached = record_devices
for env in ("{TOY_ENVS_FILE}:WalkJaxEnv", "{TOY_ENVS_FILE}:SignEnv"):
    run = steadyrl.train(env, steps=64, device="cpu", progress=False, **{FAST_COMPILE_SETTINGS})
    steadyrl.evaluate(steadyrl.resume(run, steps=128, progress=False))
print(used_ids)
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert result.stdout == b"{0}\n", result.stderr.decode()


def test_join_cluster_rejects_hostname_that_resolves_to_loopback(monkeypatch):
    monkeypatch.setattr("socket.gethostbyname", lambda _: "127.0.1.1")
    monkeypatch.setattr("jax.distributed.initialize", pytest.fail)
    with pytest.raises(SettingsError, match=r"node0 resolves to 127.0.1.1"):
        join_cluster("node0:7000", 2, 0)
