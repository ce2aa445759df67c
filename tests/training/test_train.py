import itertools
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from helpers import assert_same_weights, has_same_weights, train, train_small
from toy_envs import ContinuousBanditEnv, CounterEnv, SignEnv, ToyEnv

import steadyrl
from steadyrl import SettingsError, StorageError
from steadyrl.runs import aggregate
from steadyrl.runtime.resources import count_cores
from steadyrl.storage import load_tensors
from steadyrl.training import metrics_logger


@pytest.mark.learning
@pytest.mark.parametrize("algo", ["a2c", "ppo"])
@pytest.mark.usefixtures("enable_optimizations")
def test_defaults_solve_cartpole(algo):
    run = steadyrl.train("CartPole-v1", algo=algo)
    assert (run.eval_return, run.summary["backend"]) == (500, "compiled")
    assert run.path == Path(f"runs/CartPole-v1-{algo}-1")
    files = {"config.toml", "metrics.csv", "episodes.csv", "curve.png", "summary.json"}
    files |= {f"{name}.safetensors" for name in ("policy", "best", "checkpoint")}
    assert {path.name for path in run.path.glob("[!.]*")} == files


@pytest.mark.parametrize("env", ["CartPole-v1", SignEnv])
def test_seed_determines_params_regardless_of_logging_and_evaluation(env):
    python_state, numpy_state = random.getstate(), np.random.get_state()
    first = train_small(env, 1280)
    assert_same_weights(first, train_small(env, 1280, log_every=1, eval_every=100, eval_episodes=1))
    assert not has_same_weights(first, train_small(env, 1280, seed=1))
    assert random.getstate() == python_state
    np.testing.assert_equal(np.random.get_state(), numpy_state)


def test_env_seeds_are_unique_across_envs_runs_and_evaluations():
    seeds = []

    class SeedRecordingEnv(SignEnv):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    for seed in (0, 1):
        train_small(SeedRecordingEnv, seed=seed)
    nonzero_seeds = [seed for seed in seeds if seed]  # the env probe uses seed 0
    # Each evaluation seed occurs twice, because the random baseline reuses it.
    assert sorted(map(nonzero_seeds.count, set(nonzero_seeds))) == [1] * 2 * 4 + [2] * 2 * 2


@pytest.mark.parametrize(("requested", "expected"), [(1, 32), (100, 128), (10_000, 10_016)])
def test_steps_round_up_to_whole_rollouts(requested, expected):
    run = train_small("CartPole-v1", requested)
    assert run.steps == run.metrics()["step"][-1] == expected


def test_eval_every_counts_steps_over_all_envs():
    rows = train_small("CartPole-v1", 150_000, num_envs=32, eval_every=50_000).metrics()
    assert rows["step"][~np.isnan(rows["eval_return"])].tolist() == [50_176, 100_096, 150_016]


def test_logs_have_unscaled_returns_and_nan_before_first_episode():
    run = train_small(partial(ToyEnv, length=10, get_reward=lambda _: 100.0), 128, log_every=1)
    assert set(run.episodes()["return"]) == {1000}
    assert run.episodes()["step"][0] == 40
    np.testing.assert_array_equal(run.metrics()["episode_return"], [np.nan, 1000, 1000, 1000])
    assert (run.summary["eval_actions"], run.eval_return) == ("greedy", 1000)


def test_episode_log_is_bounded_but_metrics_count_every_episode(monkeypatch):
    monkeypatch.setattr(metrics_logger, "EPISODES_PER_ROW", 5)
    run = train_small(ToyEnv, 640, log_every=320)
    assert len(run.episodes()["step"]) == 10
    assert run.metrics()["episodes"].tolist() == [320, 320]


def test_evaluation_truncates_episodes_at_max_steps():
    result = steadyrl.evaluate(
        train_small(ToyEnv).policy, partial(ToyEnv, length=10**9), max_steps=50
    )
    assert (result.mean, result.capped) == (50, 10)
    assert "10 truncated at 50 steps" in str(result)


def test_evaluation_is_not_biased_toward_short_episodes():
    policy, lengths = train_small(ToyEnv).policy, itertools.cycle([1, 100])
    envs = SyncVectorEnv([partial(ToyEnv, length=1), partial(ToyEnv, length=100)])
    assert steadyrl.evaluate(policy, envs, episodes=10).mean == 50.5
    assert steadyrl.evaluate(policy, lambda: ToyEnv(length=next(lengths)), episodes=10).mean == 50.5


def test_best_evaluated_policy_is_saved():
    run = train_small("CartPole-v1", 6400, eval_every=320, learning_rate=0.03)
    best = np.nanmax(run.metrics()["eval_return"])
    assert best > np.nanmin(run.metrics()["eval_return"])
    assert load_tensors(run.path / "best.safetensors", "policy")[1]["eval_return"] == best
    assert steadyrl.evaluate(run.path / "best.safetensors", episodes=2).mean == best


def test_callback_receives_every_row_and_can_stop_training():
    rows = []

    def record_row(metrics):
        rows.append(metrics)
        return metrics.step >= 192

    run = train_small("CartPole-v1", 10**6, log_every=64, callback=record_row)
    assert [row.step for row in rows] == [64, 128, 192]
    assert isinstance(rows[0], steadyrl.Metrics)
    assert (run.steps, run.summary["stopped_by"]) == (192, "callback")


def test_stop_at_and_max_seconds_stop_training():
    run = train_small(CounterEnv, 10**9, stop_at=3, log_every=32)
    assert (run.steps, run.summary["stopped_by"]) == (64, "stop_at")  # 20 episodes have ended
    assert train_small(CounterEnv, 10**9, max_seconds=0.2).summary["stopped_by"] == "max_seconds"


def test_existing_run_is_never_overwritten():
    first, second = train_small(ToyEnv), train_small(ToyEnv)
    assert first.path != second.path
    before = {path: path.read_bytes() for path in first.path.iterdir()}
    with pytest.raises(StorageError, match="never overwritten"):
        train_small(ToyEnv, out=first.path)
    assert {path: path.read_bytes() for path in first.path.iterdir()} == before


@pytest.mark.parametrize("units", [{"shift": 100.0}, {"scale": 1000.0}, {}])
def test_fine_tuning_keeps_observation_statistics_unless_they_would_clip(units):
    trained = train_small(SignEnv, 6000, learning_rate=0.03)
    tuned = train_small(lambda: SignEnv(**units), 640, start_from=trained, eval_episodes=20)
    moments, scale = tuned.policy.parameters.observation_moments, units.get("scale", 1)
    assert moments.count == 100 + 20
    assert moments.mean[0] == pytest.approx(units.get("shift", 0), abs=0.4 * scale)
    assert moments.variance[0] ** 0.5 == pytest.approx(scale, rel=0.3)
    assert tuned.eval_return > 3.4  # too few steps to learn this again; random actions score 2


def test_fine_tuning_starts_from_saved_policy():
    trained = train_small(SignEnv, 6000, learning_rate=0.03, eval_episodes=20)
    tuned = train(SignEnv, 32, start_from=trained.path, eval_episodes=20, optimizer="sgd")
    assert min(trained.eval_return, tuned.eval_return) > 3.7
    assert tuned.config.algorithm.hidden == (16,)
    with pytest.raises(SettingsError, match=r"action space is Discrete\(2\), but the env's is Box"):
        train(ContinuousBanditEnv, start_from=trained.path)
    with pytest.raises(SettingsError, match="has hidden"):
        train(SignEnv, start_from=trained.path, hidden=(3,))


@pytest.mark.slow
@pytest.mark.parametrize(("env", "algo"), [("CartPole-v1", "dqn"), (lambda: SignEnv(), "a2c")])
def test_each_seed_equals_single_seed_run(env, algo):
    rows = []
    multi_seed = train_small(env, 1280, algo=algo, seed=4, seeds=3, callback=rows.append)
    assert [run.path.name for run in multi_seed.seeds] == ["seed-4", "seed-5", "seed-6"]
    assert_same_weights(multi_seed.seeds[2], train_small(env, 1280, algo=algo, seed=6))
    assert len(rows) == sum(len(run.metrics()["step"]) for run in multi_seed.seeds)
    low, high = multi_seed.summary["eval_interval"]
    assert low <= multi_seed.eval_return <= high
    with pytest.raises(StorageError, match="holds 3 seeds"):
        steadyrl.load(multi_seed.path)
    assert [run.steps for run in steadyrl.resume(multi_seed, env=env, steps=1600).seeds] == [
        1600
    ] * 3


def test_interquartile_mean_ignores_outliers():
    values = [-1000, 1, 2, 3, 4, 5, 6, 1000]
    assert aggregate.compute_iqm(values) == 3.5
    normal = np.random.default_rng(0).normal(size=400)
    assert np.ptp(aggregate.compute_iqm_interval(normal)) == pytest.approx(
        2 * 1.96 * 1.09 / 20, rel=0.2
    )


def test_callback_list_is_supported_and_stop_is_reported(capsys):
    rows = []
    run = train_small(ToyEnv, 640, log_every=64, callback=[lambda _: True, rows.append])
    assert run.steps == rows[-1].step == 64
    assert "because the callback returned True" in capsys.readouterr().err
    with pytest.raises(SettingsError, match="callback must be a function"):
        train_small(ToyEnv, callback=[object()])


def test_start_from_accepts_run_or_policy():
    first = train_small(SignEnv)
    expected = train_small(SignEnv, start_from=str(first.path))
    for start_from in (first, first.policy):
        assert_same_weights(train_small(SignEnv, start_from=start_from), expected)
    assert not has_same_weights(first, expected)


@pytest.mark.slow
def test_sharded_seed_equals_single_seed_run():
    settings = {"num_envs": 64, "rollout": 32, "hidden": (48, 48)}
    single_seed, multi_seed = (
        train_small("CartPole-v1", 4096, seeds=n, **settings) for n in (1, 2)
    )
    assert (
        single_seed.config.run.devices
        == multi_seed.seeds[0].config.run.devices
        == min(count_cores(), 2)
    )
    assert_same_weights(single_seed, multi_seed.seeds[0])
