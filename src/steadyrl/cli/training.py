"""The subcommands `train`, `resume` and `eval`."""

import sys
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadyrl.cli.parser import Parser, print_json
from steadyrl.console import format_command, format_number
from steadyrl.errors import SettingsError
from steadyrl.settings import RESUMABLE, RunSettings, merge_settings
from steadyrl.settings.run import EVAL_EPISODES

if TYPE_CHECKING:
    from steadyrl.run import Run

ENV_HELP = RunSettings.get_specs()["env"].help
MAX_SHOWN_INFO_METRICS = 8
START_TIME = time.perf_counter()  # taken before any slow import


def register_commands(parser: Parser) -> None:
    command = parser.add_command("train", run_train, usage="%(prog)s [ENV] [options]")
    command.add_argument("env", metavar="ENV", nargs="?", help=ENV_HELP)
    command.add_argument(
        "--out", metavar="DIR", help="run directory to create (default: under runs/)"
    )
    command.add_argument(
        "--config", metavar="FILE.toml", help="config file; flags override its settings"
    )
    command.add_json_flag()
    command.add_grouped_settings(name for name in RunSettings.get_specs() if name != "env")
    _add_cluster_flags(command)

    command = parser.add_command("resume", run_resume)
    command.add_argument("run", metavar="RUN", help="run directory")
    command.add_argument(
        "--env", help="the run's env; required if the run has no name for it or is untrusted"
    )
    command.add_json_flag()
    command.add_run_settings([*RESUMABLE, "eval_env", "wrappers", "demonstrations"])
    _add_cluster_flags(command)

    command = parser.add_command("eval", run_eval)
    command.add_argument(
        "run", metavar="RUN", help="run directory, policy file, or controller (file.py:name)"
    )
    command.add_argument("--env", help="env to use instead of the run's env")
    command.add_integer_flag("--episodes", f"number of episodes (default: {EVAL_EPISODES})")
    command.add_integer_flag("--seed", "random seed of the episodes (default: 0)", low=0)
    command.add_integer_flag("--max-steps", "step limit per episode (default: the run's limit)")
    command.add_argument(
        "--sampled",
        action="store_true",
        help="sample actions, as in training, instead of acting greedily",
    )
    command.add_json_flag()
    command.add_run_settings(["env_kwargs", "wrappers", "max_entities", "baseline", "cost_limit"])


def _add_cluster_flags(command: Parser) -> None:
    group = command.add_argument_group("advanced: distributed training on several machines")
    command.add_argument(
        "--coordinator",
        group=group,
        metavar="HOST:PORT",
        help="address of process 0, or auto on SLURM or Open MPI",
    )
    command.add_argument(
        "--processes", group=group, metavar="N", type=int, help="total number of processes"
    )
    command.add_argument(
        "--process-id",
        group=group,
        metavar="N",
        type=int,
        help="index (rank) of this process, from 0",
    )


def _pop_cluster_flags(options: dict[str, Any]) -> list[Any]:
    return [options.pop(name, None) for name in ("coordinator", "processes", "process_id")]


def _initialize_process(
    coordinator: str | None, process_count: int | None, process_id: int | None
) -> bool:
    """Join the cluster, if any, and return whether this is the primary process."""
    from steadyrl.runtime.processes import mark_process_owned

    mark_process_owned()
    from steadyrl.engine import sharding

    if coordinator is None:
        if process_count is not None or process_id is not None:
            raise SettingsError("--processes and --process-id need --coordinator HOST:PORT.")
        return True
    return sharding.join_cluster(coordinator, process_count, process_id) == 0


def run_train(
    out: str | None = None, config: str | None = None, as_json: bool = False, **options: Any
) -> None:
    """Train a policy on an env, and save it in a new run directory.

    Flags override the config file, which overrides the preset.
    """
    cluster_flags = _pop_cluster_flags(options)
    merge_settings(config, **options)  # reject invalid settings before the slow JAX import
    is_primary = _initialize_process(*cluster_flags)
    from steadyrl.api import train

    run = train(out=out, config=config, **options)
    if is_primary:
        _print_summary(run, as_json)


def run_resume(run: str, as_json: bool = False, **options: Any) -> None:
    """Resume a run from its checkpoint. To extend it, pass the new total as --steps."""
    is_primary = _initialize_process(*_pop_cluster_flags(options))
    from steadyrl.api import resume

    resumed = resume(run, **options)
    if is_primary:
        _print_summary(resumed, as_json)


def _format_score_lines(run: Run) -> Iterator[str]:
    from steadyrl.evaluation import format_clone, format_comparisons, format_evaluation

    summary, settings = run.summary, run.config.run
    if clone := summary.get("seeds", [summary])[0].get("clone"):
        yield f"Cloned   {format_clone(clone)}"
    if "seeds" in summary:
        low, high = map(format_number, summary["eval_interval"])
        yield (
            f"Score    {format_number(summary['eval_return'])} "
            f"(greedy; interquartile mean of seeds, 95% interval {low} to {high})"
            f"{_format_success_rate(summary['success_rate'])}"
        )
        seed_returns = (format_number(seed["eval_return"]) for seed in summary["seeds"])
        yield "Seeds    " + ", ".join(seed_returns)
    else:
        yield _wrap_line("Score", format_evaluation(summary, settings.eval_max_steps))
        if metrics := list(summary["info"].items()):
            entries = [
                f"{name} {format_number(value)}" for name, value in metrics[:MAX_SHOWN_INFO_METRICS]
            ]
            if len(metrics) > MAX_SHOWN_INFO_METRICS:
                entries.append("...")
            yield _wrap_line("Info", ", ".join(entries))
    yield from (_wrap_line(label, text) for label, text in format_comparisons(summary))
    yield (
        f"Random   {format_number(summary['random_return'])}"
        f"{_format_success_rate(summary['random_success_rate'])}"
    )
    if summary.get("best_feasible") and not summary["feasible"]:
        best_return = format_number(summary["best_return"])
        yield f"Best     {best_return} within the limit, in best.safetensors"
    elif settings.has_eval_env and summary.get("best_return") not in (None, summary["eval_return"]):
        yield f"Best     {format_number(summary['best_return'])}, in best.safetensors"


def _format_success_rate(rate: float | None) -> str:
    return "" if rate is None else f"; {rate:.0%} succeeded"


def _wrap_line(label: str, text: str) -> str:
    return textwrap.fill(text, 100, initial_indent=f"{label:<9}", subsequent_indent=" " * 9)


def _print_summary(run: Run, as_json: bool) -> None:
    summary = run.summary
    next_command = ["resume", run.path] if run.timed_out else ["eval", run.path, "--episodes", 100]
    restarts = sum(seed.get("env_restarts", 0) for seed in summary.get("seeds", [summary]))
    restart_note = f"; {restarts} env restarts" if restarts else ""
    stop_reason = summary.get("stopped_by", "steps")
    stop_note = "" if stop_reason == "steps" else f", stopped by {stop_reason}"
    print(
        f"Trained  {summary['steps']:,} steps in {summary['train_seconds']:.1f} s{stop_note}"
        f" ({summary['steps_per_second']:,.0f} steps/s{restart_note})",
        f"Time     {time.perf_counter() - START_TIME:.1f} s in total, including"
        f" {summary['compile_seconds']:.1f} s of compilation"
        f" and {summary['eval_seconds']:.1f} s of evaluation",
        *_format_score_lines(run),
        f"Saved    {run.path}",
        f"Next     {format_command(*next_command)}",
        sep="\n",
        file=sys.stderr if as_json else sys.stdout,
    )
    if as_json:
        print_json(summary)


def run_eval(run: str, sampled: bool = False, as_json: bool = False, **options: Any) -> None:
    """Evaluate a saved policy in its original env, or a controller."""
    from steadyrl.api import evaluate
    from steadyrl.evaluation import format_comparisons
    from steadyrl.run import Run
    from steadyrl.runs import aggregate, directory
    from steadyrl.runtime.compiler import configure_jax

    configure_jax()
    seeds = Run(run).seeds if (Path(run) / directory.CONFIG).exists() else []
    paths: list[Any] = [seed.path for seed in seeds] or [run]
    results = [evaluate(path, deterministic=not sampled, **options) for path in paths]
    summary = results[0].as_dict() | {"returns": results[0].returns}
    lines = [f"{path}: {result}" for path, result in zip(paths, results, strict=True)]
    if len(results) > 1:
        summary = aggregate.aggregate_seeds([result.as_dict() for result in results])
        iqm, (low, high) = summary["eval_return"], summary["eval_interval"]
        lines.append(
            f"Interquartile mean {format_number(iqm)}, "
            f"95% interval {format_number(low)} to {format_number(high)}"
        )
        lines += (f"{label}: {text}" for label, text in format_comparisons(summary))
    print(*lines, sep="\n", file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print_json(summary)
