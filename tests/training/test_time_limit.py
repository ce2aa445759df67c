"""`max_seconds` also limits evaluation, and a timed-out run prints its resume command."""

import time
from pathlib import Path

from helpers import train_small
from simulators import CueEnv

import steadyrl


class SlowAfterTrainingEnv(CueEnv):
    """One evaluation episode would take a minute."""

    length = 600

    def step(self, action):
        if Path("slow").exists():
            time.sleep(0.1)
            with Path("slow").open("a") as file:
                file.write(".")
        return super().step(action)


def test_max_seconds_truncates_evaluation_and_prints_resume_command(capsys):
    settings = {"max_seconds": 0, "log_every": 32, "eval_max_steps": 60, "progress": True}
    run = train_small(
        SlowAfterTrainingEnv, 3200, callback=lambda _: Path("slow").touch(), **settings
    )
    assert len(Path("slow").read_text()) < 60  # complete evaluations would take 240 steps
    assert run.summary["eval_timed_out"] and run.summary["eval_interval"] is None
    assert not (run.path / "best.safetensors").exists() and not steadyrl.diagnose(run)
    assert (
        f"max_seconds stopped this run early. Continue with: steadyrl resume {run.path}"
        in capsys.readouterr().err
    )
    Path("slow").unlink()
    resumed = steadyrl.resume(run, max_seconds="inf", progress=False)
    assert resumed.steps == 3200 and not resumed.summary["eval_timed_out"]


def test_diagnose_suggests_resuming_without_adding_steps():
    run = train_small(
        CueEnv, 300_000, env_kwargs={"reward_scale": 0}, eval_episodes=10, max_seconds=0
    )
    (finding,) = steadyrl.diagnose(run)
    assert finding.command == f"steadyrl resume {run.path} --max-seconds inf"
