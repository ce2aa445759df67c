"""Writes run directories with synthetic logs, so that tests of their readers need no training."""

import json
import math
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete

from steadyrl import Run
from steadyrl.runs.metrics import COLUMNS
from steadyrl.settings import merge_settings
from steadyrl.spaces import Spaces
from steadyrl.storage import save_tensors

EPISODES_PER_ROW = 5


def write_run(
    path="run", *, rows=100, noise=5, continuous=False, summary=(), settings=(), **columns
):
    """Write a synthetic run. By default it has no findings, and its return rises from 20 to 200.

    Args:
        rows: The number of rows in metrics.csv, each of 1,000 steps.
        noise: The std of one episode's return.
        continuous: Use a Box action space instead of a Discrete one.
        summary: Overrides for summary.json, or None for an unfinished run.
        settings: Overrides for config.toml.
        columns: Overrides for metrics.csv. Each is a number, an array, or a function of the run's
            progress from 0 to 1.
    """
    path, rng = Path(path), np.random.default_rng(0)
    path.mkdir(parents=True)
    spaces = Spaces(Box(-1, 1, (2,)), Box(-1, 1, (2,)) if continuous else Discrete(2))
    config = merge_settings(
        **{"env": "Synthetic-v0", "steps": 1000 * max(rows, 1)} | dict(settings)
    )
    (path / "config.toml").write_text(config.resolve(spaces.shape).as_toml(), "utf-8")
    header = {"spaces": spaces.to_json(), "architecture": {"layer_norm": True}}
    save_tensors(path / "policy.safetensors", "policy", {}, header)

    progress = np.arange(1, rows + 1) / max(rows, 1)
    default_columns = {
        "step": 1000 * np.arange(1, rows + 1),
        "episodes": EPISODES_PER_ROW,
        "episode_return": lambda t: np.interp(t, [0.02, 0.3], [20, 200]),
        "episode_length": 200,
        "rewarded": 1,
        "explained_variance": 0.84,
        "advantage_scale": 0.2,
        "target_scale": 0.5,
        "value_loss": 0.04,
        "kl": 1e-3,
        "entropy": 1.8 if continuous else lambda t: 0.69 - 0.3 * t,
        "saturation": 0.1 if continuous else math.nan,
    }
    all_columns = dict.fromkeys(COLUMNS, math.nan) | default_columns | columns
    table = {
        name: (column(progress) if callable(column) else column) + np.zeros(rows)
        for name, column in all_columns.items()
    }
    final_return = table["episode_return"][-1:].sum()  # 0 if there are no rows
    returns = table["episode_return"][:, None] + rng.normal(0, noise, (rows, EPISODES_PER_ROW))
    table["episode_return"] = returns.mean(1)
    metric_lines = [
        ",".join(f"{value:.10g}" for value in row) for row in zip(*table.values(), strict=True)
    ]
    text = "\n".join([",".join(table), *metric_lines, ""])
    (path / "metrics.csv").write_text(text.replace("nan", ""))
    episode_lines = [
        f"{step:.0f},{episode_return:.7g},200"
        for step, row_returns in zip(table["step"], returns, strict=True)
        for episode_return in row_returns
    ]
    (path / "episodes.csv").write_text("\n".join(["step,return,length", *episode_lines, ""]))
    if summary is not None:
        default_summary = {
            "eval_return": final_return,
            "eval_std": noise,
            "eval_episodes": 10,
            "stopped_by": "steps",
            "reward_threshold": None,
        }
        (path / "summary.json").write_text(json.dumps(default_summary | dict(summary)))
    return Run(path)


def write_seeds(path, seed_options):
    """Write a synthetic run that is configured for at least 3 seeds.

    Args:
        seed_options: The keyword arguments of `write_run` for each seed that has started.
    """
    settings = {"seeds": max(len(seed_options), 3)}
    parent_run = write_run(path, rows=0, summary=None, settings=settings)
    for seed, options in enumerate(seed_options):
        write_run(parent_run.path / f"seed-{seed}", settings={"seed": seed}, **options)
    return parent_run
