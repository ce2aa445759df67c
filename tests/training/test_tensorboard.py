import struct
import sys
from pathlib import Path

import pytest
from helpers import train_small
from tensorboardX.proto.event_pb2 import Event, SessionLog

import steadyrl
from steadyrl.runs.metrics import Metrics
from steadyrl.training.tensorboard import TensorBoard, to_scalars


def read_scalars(path):
    """Return {tag: [(step, value)]}. As in TensorBoard, a restart purges its step and later."""
    scalars = {}
    for file in sorted((path / "tensorboard").iterdir()):
        data = file.read_bytes()
        while data:
            [size] = struct.unpack("<Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            if event.session_log.status == SessionLog.START:
                scalars = {
                    tag: [p for p in old if p[0] < event.step] for tag, old in scalars.items()
                }
            for value in event.summary.value:
                scalars.setdefault(value.tag, []).append((event.step, value.simple_value))
    return scalars


def test_resumed_run_logs_metrics_with_stable_baselines3_tags():
    run = train_small("CartPole-v1", 1024, tensorboard=True, log_every=512)
    steadyrl.resume(run, steps=2048, progress=False)
    events, metrics = read_scalars(run.path), run.metrics()
    for tag, expected in {
        "rollout/ep_rew_mean": metrics["recent_return"],
        "rollout/ep_len_mean": metrics["episode_length"],
        "train/entropy_loss": -metrics["entropy"],
        "train/explained_variance": metrics["explained_variance"],
        "train/learning_rate": metrics["step_size"],
        "train/value_loss": metrics["value_loss"],
    }.items():
        steps, values = zip(*events[tag], strict=True)
        assert steps == (512, 1024, 1536, 2048) and values == pytest.approx(expected, rel=1e-5)
    assert events["eval/mean_reward"][-1] == (2048, run.eval_return)


def test_ppo_and_dqn_use_algorithm_specific_loss_tags():
    ppo = to_scalars(Metrics(1, 0, policy_loss=2.0, clip_fraction=0.0))
    dqn = to_scalars(Metrics(1, 0, value_loss=3.0, q_value=0.0, epsilon=0.5))
    assert ppo["train/policy_gradient_loss"] == 2
    assert (dqn["train/loss"], dqn["rollout/exploration_rate"]) == (3, 0.5)


def test_steps_repeated_after_crash_replace_earlier_events():
    path = Path("s3:run")  # a local directory, not a bucket URL
    for steps, value in (((1, 2, 3), 0.0), ((2,), 1.0)):
        observer = TensorBoard(path)
        observer.on_chunk_end(None, [Metrics(step, 0, kl=value) for step in steps])
        observer.close()
    assert read_scalars(path)["train/approx_kl"] == [(1, 0), (2, 1)]


def test_info_keys_that_differ_in_punctuation_get_distinct_tags():
    observer, values = TensorBoard(Path("run")), {"a b": 1.0, "a,b": 2.0, "a_b": 3.0}
    observer.on_chunk_end(None, [Metrics(1, 0, extra={f"info.{x}": y for x, y in values.items()})])
    observer.close()
    assert {key: read_scalars(Path("run"))[f"info/{key}"][0][1] for key in values} == values


def test_missing_tensorboard_extra_fails_before_creating_run(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(steadyrl.SteadyError, match=r"\[tensorboard\]"):
        train_small("CartPole-v1", tensorboard=True, out="run")
    assert not Path("run").exists()
