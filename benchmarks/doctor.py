"""Injects faults, and measures how often `steadyrl doctor` detects them and its fix helps.

    python benchmarks/doctor.py                 # the held-out tasks, which the docs report
    python benchmarks/doctor.py --calibration   # the tasks on which thresholds are calibrated

Finished runs are reused, so a change to the diagnostics is evaluated in seconds.
"""

import argparse
import hashlib
import shlex
import shutil
from collections import Counter
from pathlib import Path

from doctor_suites import CALIBRATION, FAULTS, HELD_OUT, UNBOUNDED_UPDATES

import steadyrl
from steadyrl.cli.commands import build_parser
from steadyrl.diagnostics import Cause, diagnose
from steadyrl.envs.manager import open_envs
from steadyrl.settings import Config, merge_settings
from steadyrl.training.plan import plan_job


class RunCache:
    """Trains each distinct run once, and stores it under a hash of its settings."""

    def __init__(self, directory):
        self.directory = directory

    def get_path(self, *key):
        return self.directory / hashlib.sha256(repr(key).encode()).hexdigest()[:12]

    def load_or_create(self, path, create_run):
        if not (path / "summary.json").exists():
            shutil.rmtree(path, ignore_errors=True)
            create_run(path)
        return steadyrl.Run(path)

    def train(self, config=None, **settings):
        """Key the run by its resolved settings, since many fixes restore a healthy run's."""
        unresolved = merge_settings(config, **{"eval_every": 10**9, "workers": 1} | settings)
        with open_envs(unresolved.run.env, unresolved.run.env_kwargs) as envs:
            resolved = plan_job(unresolved, envs.factory, envs.properties).config.as_dict()
        return self.load_or_create(
            self.get_path(resolved),
            lambda path: steadyrl.train(out=path, progress=False, **resolved),
        )

    def resume(self, run, edits, **settings):
        """Resume a copy of `run`, after applying `edits` to its config.toml."""

        def create_run(path):
            shutil.copytree(run.path, path, ignore=shutil.ignore_patterns("summary.json"))
            edited = merge_settings(path / "config.toml", **edits)
            (path / "config.toml").write_text(Config(edited.run, edited.algorithm).as_toml())
            steadyrl.resume(path, progress=False, **settings)

        return self.load_or_create(self.get_path(run.path.name, edits, settings), create_run)

    def inject_fault(self, cause, task):
        if cause == Cause.COLLAPSE:  # resume a healthy run with huge, unbounded updates
            return self.resume(self.train(**task), UNBOUNDED_UPDATES, steps=task["steps"] * 4 // 3)
        return self.train(**task | FAULTS[cause][1])

    def apply_fix(self, run, command):
        """Execute a suggested `command`, parsed by the real CLI parser."""
        arguments = shlex.split(command)[1:]
        options = build_parser().parse(arguments)
        del options["command"]
        if arguments[0] == "resume":
            del options["run"]
            return self.resume(run, {}, **options)
        return self.train(**options)


def format_task(task):
    kwargs = ",".join(map(str, task.get("env_kwargs", {}).values()))
    return f"{task['env'].rpartition(':')[2]}({kwargs}) {task.get('algo', 'a2c')}"


def format_causes(findings):
    return "; ".join(finding.cause for finding in findings) or "nothing"


def measure_faults(cache, suite, seeds, apply_fixes):
    rows, total = [], Counter()
    for cause, (category, _) in FAULTS.items():
        count = Counter()
        for task in getattr(suite, category):
            for seed in range(seeds):
                run = cache.inject_fault(cause, task | {"seed": seed})
                findings = diagnose(run)
                fixed_run = run
                if findings and apply_fixes:
                    fixed_run = cache.apply_fix(run, findings[0].command)
                is_detected = any(finding.cause == cause for finding in findings)
                is_improved = fixed_run.eval_return > run.eval_return
                count.update(runs=1, detected=int(is_detected), improved=int(is_improved))
                print(
                    f"{cause}: {format_task(task)} seed {seed} [{run.path.name}]: score "
                    f"{run.eval_return:.4g} -> {fixed_run.eval_return:.4g}; "
                    f"{'found' if is_detected else 'MISSED, found'} {format_causes(findings)}",
                    flush=True,
                )
        rows.append((cause, count))
        total.update(count)
    return [*rows, ("all", total)]


def count_false_positives(cache, suite, seeds):
    tasks = {
        format_task(task): task
        for task in suite.learnable + suite.discrete + suite.continuous + suite.other_healthy
    }
    false_positives = 0
    for label, task in tasks.items():
        for seed in range(seeds):
            run = cache.train(**task, seed=seed)
            findings = diagnose(run)
            false_positives += bool(findings)
            print(
                f"healthy: {label} seed {seed} [{run.path.name}]: score {run.eval_return:.4g}; "
                f"found {format_causes(findings)}",
                flush=True,
            )
    return false_positives, len(tasks) * seeds


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--calibration", action="store_true", help="use the calibration tasks")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no-cures", action="store_true", help="do not run the suggested fixes")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/doctor"))
    options = parser.parse_args()
    cache, suite = RunCache(options.out), CALIBRATION if options.calibration else HELD_OUT
    false_positives, healthy_count = count_false_positives(cache, suite, options.seeds)
    rows = measure_faults(cache, suite, options.seeds, not options.no_cures)
    print("\n| Planted cause | Runs | Named | Score raised by the first command |")
    print("| --- " * 4 + "|")
    for cause, count in rows:
        print(f"| {cause} | {count['runs']} | {count['detected']} | {count['improved']} |")
    print(f"\nHealthy runs with a finding: {false_positives} of {healthy_count}")


if __name__ == "__main__":
    main()
