"""The subcommands `check`, `compare`, `tune` and `export`."""

import sys
from typing import Any

from steadyrl.cli.parser import Parser, print_json
from steadyrl.cli.training import ENV_HELP

# The run settings that `compare` and `tune` pass to each of their runs.
SHARED_RUN_SETTINGS = (
    "env_kwargs",
    "wrappers",
    "ignore",
    "entities",
    "max_entities",
    "eval_env",
    "eval_env_kwargs",
    "score_by",
    "steps",
    "seed",
    "backend",
    "device",
    "eval_episodes",
    "eval_max_steps",
    "baseline",
    "demonstrations",
)
OUT_HELP = "output directory; an existing experiment is resumed (default: under runs/)"


def register_commands(parser: Parser) -> None:
    command = parser.add_command("check", run_check)
    command.add_argument("env", metavar="ENV", help=ENV_HELP)
    command.add_integer_flag(
        "--steps", "number of random steps (default: 10,000, or as many as fit in 10 s)"
    )
    command.add_integer_flag(
        "--seed", "random seed of the episodes and actions (default: 0)", low=0
    )
    command.add_json_flag()
    command.add_run_settings(["env_kwargs", "wrappers", "ignore", "entities", "max_entities"])

    command = parser.add_command("compare", run_compare)
    command.add_argument("env", metavar="ENV", help=ENV_HELP)
    command.add_argument(
        "--contenders",
        metavar="NAME",
        nargs="+",
        help="candidates: algorithms, presets such as textbook or ppo:sb3, and TOML files "
        "(default: a2c, ppo, and dqn or sac)",
    )
    command.add_integer_flag("--seeds", "number of runs per candidate (default: 5)")
    command.add_argument(
        "--threshold",
        metavar="X",
        help="return at which the task counts as solved (default: the env's threshold)",
    )
    command.add_argument(
        "--rate-factors",
        metavar="X,X",
        help="learning rate multipliers to sweep, or none (default: 0.1,0.3,3,10,30)",
    )
    command.add_argument(
        "--env-counts",
        metavar="N,N",
        help="values of num_envs to benchmark, or none (default: 32,256)",
    )
    command.add_argument("--out", metavar="DIR", help=OUT_HELP)
    command.add_json_flag()
    command.add_run_settings([*SHARED_RUN_SETTINGS, "cost_limit"])

    command = parser.add_command("tune", run_tune, usage="%(prog)s ENV [options]")
    command.add_argument("env", metavar="ENV", help=ENV_HELP)
    command.add_integer_flag("--trials", "total number of trials in the study (default: 30)")
    command.add_integer_flag("--seeds", "number of runs per trial (default: 3)")
    command.add_integer_flag(
        "--confirm-seeds",
        "number of held-out seeds for the best trial and the default (default: 5)",
    )
    command.add_argument(
        "--objective",
        metavar="final|area",
        help="metric to maximize: the final greedy score, or the area under the training curve "
        " (default: final)",
    )
    command.add_argument(
        "--search", metavar="NAME=[A,B],...", help="custom search space: settings and their choices"
    )
    command.add_argument(
        "--storage",
        metavar="URL|FILE",
        help="Optuna database or journal file, to share a study between machines",
    )
    command.add_argument(
        "--study", metavar="NAME", help="name of the study in --storage (default: ENV-ALGO)"
    )
    command.add_argument(
        "--config", metavar="FILE.toml", help="config file with the baseline settings"
    )
    command.add_argument("--out", metavar="DIR", help=OUT_HELP)
    command.add_json_flag()
    command.add_grouped_settings(["algo", "preset", *SHARED_RUN_SETTINGS])

    command = parser.add_command("export", run_export)
    command.add_argument("run", metavar="RUN", help="run directory or policy file")
    command.add_argument("--out", metavar="FILE.onnx", required=True, help="output file")
    command.add_argument(
        "--float32",
        action="store_true",
        help="use only float32, for runtimes without float64 such as WebGPU",
    )


def _print_result(result: Any, as_json: bool) -> None:
    print(result, file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print_json(result.as_dict())


def run_check(as_json: bool = False, **options: Any) -> int:
    """Check an env for problems that would prevent or slow learning.

    The exit code is 1 if training would fail with an error.
    """
    from steadyrl.env_checker import check

    result = check(**options)
    _print_result(result, as_json)
    return 0 if result.ok else 1


def run_compare(as_json: bool = False, **options: Any) -> None:
    """Compare algorithms, presets or config files on one env."""
    from steadyrl.experiments.compare import compare

    result = compare(**options)
    _print_result(result, as_json)
    print(f"Saved in {result.path}: compare.md, compare.csv, compare.png", file=sys.stderr)


def run_tune(as_json: bool = False, **options: Any) -> None:
    """Tune hyperparameters with Optuna, and validate the result on held-out seeds.

    An algorithm setting that is passed as a flag is excluded from the search.
    """
    from steadyrl.experiments.tune import tune

    _print_result(tune(**options), as_json)


def run_export(run: str, out: str, float32: bool = False) -> None:
    """Export a policy to ONNX, including normalization, action masks and recurrent state."""
    from steadyrl.exporting import describe_onnx_file, export

    path = export(run, out, float32=float32)
    print(f"Saved    {path}", *describe_onnx_file(path), sep="\n")
