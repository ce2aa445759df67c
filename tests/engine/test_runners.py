import json
import re
import socket
import subprocess
import time
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import (
    CLI_COMMAND,
    FAST_COMPILE_SETTINGS,
    SGD_SETTINGS,
    SIMULATORS_FILE,
    TOY_ENVS_FILE,
    assert_same_weights,
    run_cli,
    to_flags,
    train,
    train_small,
)
from toy_envs import RecallEnv, SignEnv, WalkJaxEnv

import steadyrl
from steadyrl.storage import load_tensors


@pytest.mark.parametrize(
    "settings",
    [{}, {"algo": "ppo", "memory": "gru", "curiosity": 0}, {"algo": "dqn", "learning_starts": 0}],
)
def test_jax_and_host_runners_produce_same_params(settings):
    runs = [
        train(WalkJaxEnv(), 640, backend=b, **SGD_SETTINGS | settings)
        for b in ("compiled", "gymnasium")
    ]
    assert [run.summary["backend"] for run in runs] == ["compiled", "gymnasium"]
    assert_same_weights(*runs, 1e-5)
    np.testing.assert_equal(runs[0].episodes(), runs[1].episodes())


@pytest.mark.parametrize("env", ["CartPole-v1", SignEnv])
def test_two_devices_match_one(env):
    one_device, two_devices = (train(env, 640, devices=count, **SGD_SETTINGS) for count in (1, 2))
    assert two_devices.config.run.devices == 2
    assert_same_weights(one_device, two_devices, 1e-5)
    np.testing.assert_equal(one_device.episodes(), two_devices.episodes())


def test_default_update_uses_five_collectives():
    """One each for the statistics, advantage scale, gradients, KL check and metrics."""
    with steadyrl.Trainer(
        SignEnv, devices=2, curiosity=0, progress=False, **SGD_SETTINGS
    ) as trainer:
        program = trainer._loop.runner._learn.as_text()
    assert len(re.findall(r" all-(?:reduce|gather)\(", program)) == 5


@pytest.mark.learning
def test_dqn_learns_on_two_devices():
    run = train_small(
        SignEnv, 16_000, algo="dqn", devices=2, gamma=0, learning_rate=0.01, eval_episodes=20
    )
    assert run.eval_return > 3.7


@pytest.mark.learning
@pytest.mark.parametrize(
    ("algo", "env_kwargs"), [("a2c", {}), ("ppo", {"terminates": False, "truncates": True})]
)
def test_hidden_state_persists_across_rollouts_but_not_episodes(algo, env_kwargs):
    settings = {"algo": algo, "memory": "gru", "rollout": 8, "eval_episodes": 40}
    run = train_small(
        partial(RecallEnv, **env_kwargs), 12_000, learning_rate=0.01, gamma=0.8, **settings
    )
    assert run.eval_return == 1
    policy = run.policy
    for cue in (0, 1):
        policy.reset()
        assert [policy.act([observation]) for observation in (2.0 * cue - 1, 0.0, 0.0)][-1] == cue


class LinearTorso(eqx.Module):
    layer: eqx.nn.Linear

    def __init__(self, observation_space, *, key):
        self.layer = eqx.nn.Linear(observation_space.shape[0], 8, key=key)

    def __call__(self, observation):
        return jax.nn.gelu(self.layer(observation))


def test_custom_torso_learns_and_reloads():
    run = train(SignEnv, 6000, torso=LinearTorso, eval_episodes=20, curiosity=0)
    assert run.eval_return > 3.7
    assert steadyrl.load(run.path, torso=LinearTorso).act([[2.0], [-2.0]]).tolist() == [1, 0]
    with pytest.raises(steadyrl.StorageError, match="pass the same torso"):
        steadyrl.load(run.path)


def test_changing_seed_steps_or_traced_settings_does_not_recompile():
    train_small("CartPole-v1")
    lowering_events = []

    def record_lowering(event, *_, **__):
        if "jaxpr_to_mlir" in event:
            lowering_events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_lowering)
    try:
        train_small("CartPole-v1", 999, seed=5, learning_rate=0.0123, gamma=0.123, entropy_coef=0.5)
        assert not lowering_events
        train_small("CartPole-v1", rollout=3)
        assert lowering_events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_lowering)


def launch_processes(*arguments):
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{port_socket.getsockname()[1]}"
    command = [*CLI_COMMAND, *map(str, arguments), "--coordinator", address, "--processes", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return [subprocess.Popen([*command, "--process-id", str(rank)], **pipes) for rank in range(2)]


def wait_for_processes(processes):
    try:
        outputs = [process.communicate(timeout=120) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], outputs


@pytest.mark.slow
@pytest.mark.parametrize("env", ["CartPole-v1", f"{TOY_ENVS_FILE}:SignEnv"])
def test_two_processes_match_one(env):
    exit_codes, outputs = wait_for_processes(
        launch_processes(
            "train", env, "--steps", 640, "--out", "two", "--json", *to_flags(**SGD_SETTINGS)
        )
    )
    assert exit_codes == [0, 0], outputs
    assert json.loads(outputs[0][0].splitlines()[-1])["steps"] == 640
    assert "steps" not in outputs[1][0]
    assert_same_weights(train(env, 640, **SGD_SETTINGS), "two", 1e-5)


@pytest.mark.slow
def test_killing_one_process_fails_the_other_and_run_resumes():
    def read_checkpoint_update_count():
        return (
            load_tensors(checkpoint, "checkpoint")[1]["log"]["update_count"]
            if checkpoint.exists()
            else 0
        )

    checkpoint = Path("run/checkpoint.safetensors")
    arguments = [
        "--steps",
        "1e9",
        "--out",
        "run",
        "--checkpoint-seconds",
        0,
        *to_flags(**FAST_COMPILE_SETTINGS),
    ]
    processes = launch_processes("train", "CartPole-v1", *arguments)
    deadline = time.monotonic() + 90
    while not read_checkpoint_update_count() and time.monotonic() < deadline:
        time.sleep(0.05)
    processes[1].kill()
    exit_codes, outputs = wait_for_processes(processes)
    assert 0 not in exit_codes
    steps = 32 * read_checkpoint_update_count() + 64
    assert steps > 64, outputs
    exit_codes, outputs = wait_for_processes(launch_processes("resume", "run", "--steps", steps))
    assert exit_codes == [0, 0], outputs
    assert run_cli("resume", "run", "--steps", steps + 32, "--devices", 1).returncode == 0
    assert steadyrl.Run("run").steps == steps + 32


@pytest.mark.slow
def test_processes_wait_for_peer_delayed_in_startup_step_or_evaluation():
    """JAX's collectives time out after 30 s. The three runs execute concurrently."""
    processes = []
    for phase in ("open", "step", "score"):
        arguments = [
            "--env-kwargs",
            f"when={phase}",
            "--steps",
            640,
            "--out",
            phase,
            *to_flags(**FAST_COMPILE_SETTINGS),
        ]
        processes += launch_processes("train", f"{SIMULATORS_FILE}:DelayedEnv", *arguments)
    exit_codes, outputs = wait_for_processes(processes)
    assert exit_codes == [0] * 6, outputs
