"""`report`: assembles the sections into one HTML file."""

import os
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

from steadyrl.errors import SettingsError
from steadyrl.plots.series import MAX_POINTS
from steadyrl.reporting import sections
from steadyrl.reporting.entries import ReportEntry, load_entries
from steadyrl.reporting.markup import Markup, render_tag
from steadyrl.runs.stored import StoredRun
from steadyrl.storage import handle_write_errors, write_atomically

type RunArgument = StoredRun | str | os.PathLike[str]

# The points per chart, divided among the runs. This keeps the page under 5 MB.
TOTAL_POINTS = 4000
MIN_POINTS = 20
_META_TAGS = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
"""


def report(
    runs: RunArgument | Iterable[RunArgument], out: str | os.PathLike[str] = "report.html"
) -> Path:
    """Write a self-contained HTML report with learning curves, findings and settings.

    Args:
        runs: One item or an iterable of items. Each is a `Run`, a run directory, a directory of
            runs, or the output directory of `compare`. Runs may be unfinished.
        out: The output file, which must end in .html or .htm. Missing directories are created.

    Returns:
        The path of the report.

    Raises:
        SettingsError: If `runs` is empty, or `out` has another suffix.
        StorageError: If a run cannot be read, or the report cannot be written.
    """
    run_list = [runs] if isinstance(runs, StoredRun | str | os.PathLike) else list(runs)
    paths = [run.path if isinstance(run, StoredRun) else Path(run) for run in run_list]
    out = Path(out)
    if not paths:
        raise SettingsError("runs is empty. Pass at least one run directory.")
    if out.suffix.lower() not in (".html", ".htm"):
        raise SettingsError(f"The report is an HTML page, so its file {out} must end in .html.")
    page = _render_page(paths)
    with handle_write_errors(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, page.encode(errors="replace"))  # run paths may not be valid Unicode
    return out


def _render_page(paths: list[Path]) -> str:
    entries = list(load_entries(paths))
    entries_by_env: dict[tuple[str, str], list[ReportEntry]] = {}
    for entry in entries:
        entries_by_env.setdefault((entry.config.run.env, entry.env_name), []).append(entry)
    max_points = max(min(TOTAL_POINTS // len(entries), MAX_POINTS), MIN_POINTS)
    comparison_paths = [path for path in paths if (path / sections.COMPARISON_TEXT).exists()]
    main = render_tag(
        "main",
        render_tag("h1", "steadyrl report"),
        sections.render_overview(entries),
        *map(sections.render_comparison, comparison_paths),
        *(sections.render_training(group, max_points) for group in entries_by_env.values()),
        sections.render_settings(entries),
    )
    env_names = ", ".join(group[0].env_name for group in entries_by_env.values())
    css = resources.files("steadyrl.reporting").joinpath("page.css").read_text("utf-8")
    head = render_tag(
        "head",
        Markup(_META_TAGS),
        render_tag("title", f"steadyrl: {env_names}"),
        render_tag("style", Markup(css)),
    )
    return "<!doctype html>\n" + render_tag("html", head, render_tag("body", main), lang="en")
