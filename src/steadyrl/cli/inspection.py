"""The subcommands `doctor`, `report` and `record`."""

import dataclasses
import sys
from typing import Any

from steadyrl.cli.parser import Parser, print_json


def register_commands(parser: Parser) -> None:
    command = parser.add_command("doctor", run_doctor)
    command.add_argument("run", metavar="RUN", help="run directory; the run may be unfinished")
    command.add_json_flag()

    command = parser.add_command("report", run_report)
    command.add_argument(
        "runs",
        metavar="RUN",
        nargs="+",
        help="run directory, directory of runs, or output directory of compare",
    )
    command.add_argument("--out", metavar="FILE.html", help="output file (default: report.html)")

    command = parser.add_command("record", run_record)
    command.add_argument("run", metavar="RUN", help="run directory or policy file")
    command.add_argument("--out", metavar="FILE", required=True, help="output file: .gif or .mp4")
    command.add_argument("--env", help="env to use instead of the run's env")
    command.add_integer_flag("--episodes", "number of episodes to record (default: 1)")
    command.add_integer_flag("--seed", "random seed of the episodes (default: 0)", low=0)
    command.add_integer_flag("--max-steps", "step limit per episode (default: 1000)")
    command.add_argument(
        "--sampled",
        action="store_true",
        help="sample actions, as in training, instead of acting greedily",
    )
    command.add_argument(
        "--best", action="store_true", help="record the best policy instead of the final one"
    )
    command.add_run_settings(["env_kwargs", "wrappers"])


def run_doctor(run: str, as_json: bool = False) -> None:
    """Diagnose training problems in a run, and suggest a command that fixes each."""
    from steadyrl.diagnostics import diagnose, format_verdict
    from steadyrl.run import Run

    stored_run = Run(run)
    findings = diagnose(stored_run)
    verdict = format_verdict(stored_run.seeds, findings)
    print(f"{run}: {verdict}", *findings, sep="\n\n", file=sys.stderr if as_json else sys.stdout)
    if as_json:
        finding_dicts = [dataclasses.asdict(finding) for finding in findings]
        print_json({"path": run, "verdict": verdict, "findings": finding_dicts})


def run_report(runs: list[str], out: str = "report.html") -> None:
    """Write a self-contained HTML report on any number of runs."""
    from steadyrl.reporting import report

    print(f"Saved    {report(runs, out)}")


def run_record(run: str, out: str, sampled: bool = False, **options: Any) -> None:
    """Record a run's policy as a GIF or MP4 video. No display is needed."""
    from steadyrl.runtime.compiler import configure_jax
    from steadyrl.video import record

    configure_jax()
    recording = record(run, out, deterministic=not sampled, **options)
    print(f"Score    {recording.evaluation}", f"Saved    {recording.path}", sep="\n")
