"""Vmapped runs, enabled here on any device and compared with single runs."""

import shutil
import signal
from functools import partial

import jax
import numpy as np
import pytest
from helpers import (
    FAST_COMPILE_SETTINGS,
    SGD_SETTINGS,
    assert_same_weights,
    read_update_count,
    train,
)
from jax.extend.core import jaxprs_in_params
from toy_envs import WalkJaxEnv

import steadyrl
from steadyrl.engine.vmapped_runner import VmappedRuns
from steadyrl.training import vmapped_jobs


@pytest.fixture(autouse=True)
def schedule_calls(monkeypatch):
    """Record the `VmappedRuns` object and the number of runners at each `schedule` call."""
    monkeypatch.setattr(vmapped_jobs, "VMAPPED_PLATFORMS", ("cpu", "gpu"))
    recorded, schedule = [], VmappedRuns.schedule

    def record_schedule(runs, runners):
        recorded.append((runs, len(runners)))
        schedule(runs, runners)

    monkeypatch.setattr(VmappedRuns, "schedule", record_schedule)
    return recorded


def test_seeds_match_single_runs_and_resume_from_different_steps(schedule_calls):
    group = train("CartPole-v1", 640, seeds=3, out="group", **SGD_SETTINGS)
    assert {count for _, count in schedule_calls} == {3}
    for seed, run in enumerate(group.seeds):
        single_run = train("CartPole-v1", 640, seed=seed, **SGD_SETTINGS)
        assert_same_weights(run, single_run, 1e-5)
        np.testing.assert_equal(run.episodes(), single_run.episodes())

    def send_sigint(metrics):
        if metrics.step >= 320:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(steadyrl.Interrupted, match="steadyrl resume interrupted"):
        train("CartPole-v1", 640, seeds=3, out="interrupted", callback=send_sigint, **SGD_SETTINGS)
    assert read_update_count("interrupted/seed-0") > read_update_count("interrupted/seed-1") > 0
    shutil.rmtree("interrupted/seed-2")
    for resumed, run in zip(
        steadyrl.resume("interrupted", progress=False).seeds, group.seeds, strict=True
    ):
        assert_same_weights(resumed, run)
        np.testing.assert_equal(resumed.episodes(), run.episodes())


def test_soap_qr_decomposition_runs_only_inside_cond(monkeypatch):
    def trace_updates(runs):
        runs._loop = lambda *arguments: traced.append(
            jax.jit(runs._run_vmapped_updates).trace(*arguments)
        )
        runs._run(0)
        raise ZeroDivisionError

    def has_qr(jaxpr, skip_branches):
        return any(
            equation.primitive.name in ("qr", "geqrf")
            or any(has_qr(x, skip_branches) for x in jaxprs_in_params(equation.params))
            for equation in jaxpr.eqns
            if not (skip_branches and equation.primitive.name == "cond")
        )

    traced = []
    monkeypatch.setattr(VmappedRuns, "compile", trace_updates)
    with pytest.raises(ZeroDivisionError):
        train(WalkJaxEnv, seeds=2, **FAST_COMPILE_SETTINGS | {"optimizer": "soap"})
    assert has_qr(traced[0].jaxpr, False) and not has_qr(traced[0].jaxpr, True)


def test_tune_vmaps_trials_and_continues_after_divergence(schedule_calls):
    unstable_settings = {"shared": True, "max_kl": "inf", "normalize_rewards": False}
    settings = (
        SGD_SETTINGS | unstable_settings | {"steps": 1280, "eval_episodes": 2, "progress": False}
    )
    search = {"learning_rate": [1000]}
    tune = partial(steadyrl.tune, WalkJaxEnv, trials=4, seeds=1, confirm_seeds=2, search=search)
    tuning = tune(out="search", **settings)
    counts = [count for runs, count in schedule_calls if runs is schedule_calls[0][0]]
    assert counts[0] > counts[-1] and not tuning.changes
    single_run = steadyrl.train(WalkJaxEnv, seed=2, **settings)
    assert_same_weights("search/confirm/default/seed-2", single_run, 1e-5)
