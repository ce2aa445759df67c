"""Renders each section of the report as HTML."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from steadyrl.console import format_number
from steadyrl.diagnostics import format_verdict
from steadyrl.evaluation import format_comparisons
from steadyrl.plots import charts
from steadyrl.reporting.entries import ReportEntry
from steadyrl.reporting.markup import (
    Markup,
    join_markup,
    render_markdown,
    render_png,
    render_svg,
    render_table,
    render_tag,
)
from steadyrl.runs.aggregate import aggregate_seeds, compute_iqm, compute_iqm_interval
from steadyrl.storage import handle_read_errors

COMPARISON_TEXT, COMPARISON_PLOT = "compare.md", "compare.png"


def render_overview(entries: Sequence[ReportEntry]) -> Markup:
    header = ("Run", "Env", "Algorithm", "Seeds", "Steps", "Greedy return", "Findings")
    table = render_table(header, map(_build_overview_row, entries))
    return render_tag("section", render_tag("h2", "Runs"), table)


def render_comparison(path: Path) -> Markup:
    """Render the summary and the plot that `compare` wrote to the directory `path`."""
    with handle_read_errors(path, "comparison"):
        parts = [render_markdown((path / COMPARISON_TEXT).read_text("utf-8"))]
        if (plot_path := path / COMPARISON_PLOT).exists():
            parts.append(render_png(plot_path.read_bytes(), "The comparison's charts"))
    return render_tag("section", render_tag("h2", "Comparison"), *parts)


def render_training(entries: Sequence[ReportEntry], max_points: int) -> Markup:
    """Render the charts and findings of runs on one env, whose returns can share an axis."""
    runs = [entry.series for entry in entries]
    finding_columns = {finding.column for run in runs for _, finding in run.labeled_findings}

    def render_chart(panel: charts.Panel, size: tuple[float, float], note: str = "") -> Markup:
        with charts.use_style():
            figure = Figure(figsize=size, layout="constrained")
            charts.draw_panel(figure.add_subplot(), panel, runs, max_points)
            caption = render_tag(
                "figcaption",
                render_tag("b", panel.title),
                render_tag("small", panel.caption + note),
            )
            return render_tag("figure", caption, render_svg(figure))

    seed_note = ""
    if any(len(run.tables) > 1 for run in runs):
        seed_note = " Across seeds: the interquartile mean, with a band from minimum to maximum."
    panels = [
        render_chart(panel, (3.6, 2.1))
        for panel in (*charts.create_info_panels(runs), *charts.DIAGNOSTIC_PANELS)
        if panel.column in finding_columns or any(run.has_data(panel) for run in runs)
    ]
    return render_tag(
        "section",
        render_tag("h2", f"Training on {entries[0].env_name}"),
        render_tag("p", *map(_render_label, entries), class_="legend"),
        render_chart(charts.RETURN_PANEL, (11, 3.6), seed_note),
        *map(_render_findings, entries),
        render_tag("div", *panels, class_="panels"),
        render_tag("p", render_tag("small", "Every x-axis shows environment steps per seed.")),
    )


def render_settings(entries: Sequence[ReportEntry]) -> Markup:
    configs = [entry.config.as_dict() for entry in entries]
    names = dict.fromkeys(name for config in configs for name in config)
    rows = [[name, *(_format_value(config.get(name, "")) for config in configs)] for name in names]
    differing_rows = [row for row in rows if len(set(row[1:])) > 1]
    shared_rows = [row[:2] for row in rows if len(set(row[1:])) == 1]
    if differing_rows:
        title, shared_title = "Settings that differ", "Settings that all runs share"
        differences = render_table(["Setting", *map(_render_label, entries)], differing_rows)
    else:
        title, shared_title, differences = "Settings", "All settings", Markup()
    shared = render_tag(
        "details",
        render_tag("summary", shared_title),
        render_table(["Setting", "Value"], shared_rows),
    )
    return render_tag("section", render_tag("h2", title), differences, shared)


def _render_label(entry: ReportEntry) -> Markup:
    swatch = render_tag("span", class_="swatch", style=f"background: {entry.series.color}")
    return render_tag("span", swatch, entry.name)


def _build_overview_row(entry: ReportEntry) -> list[object]:
    settings, series = entry.config.run, entry.series
    steps = max((int(table["step"].max(initial=0)) for table in series.tables), default=0)
    causes = (
        render_tag("div", render_tag("span", label, class_="badge"), finding.cause)
        for label, finding in series.labeled_findings
    )
    return [
        _render_label(entry),
        entry.env_name,
        settings.algo.upper(),
        settings.seeds,
        f"{steps:,}",
        _render_eval_return(entry),
        join_markup(causes) or format_verdict(entry.seeds, []),
    ]


def _render_eval_return(entry: ReportEntry) -> str:
    summaries = [seed.summary for seed in entry.seeds if seed.finished]
    if len(summaries) < entry.config.run.seeds:
        return "not finished"
    returns = [summary["eval_return"] for summary in summaries]
    if len(returns) > 1:
        details = "95% CI: {} to {}".format(*map(format_number, compute_iqm_interval(returns)))
    else:
        details = f"± {format_number(summaries[0]['eval_std'])} (standard deviation)"
    aggregate = aggregate_seeds(summaries)
    if (success_rate := aggregate.get("success_rate")) is not None:
        details += f"; {success_rate:.0%} succeeded"
    if (random_return := aggregate.get("random_return")) is not None:
        details += f"; random baseline {format_number(random_return)}"
    comparisons = (
        render_tag("div", render_tag("small", f"{label}: {text}"))
        for label, text in format_comparisons(aggregate)
    )
    iqm = format_number(compute_iqm(returns))
    return join_markup([render_tag("b", iqm), " ", render_tag("small", details), *comparisons])


def _render_findings(entry: ReportEntry) -> Markup:
    return join_markup(
        render_tag(
            "article",
            render_tag("span", label, class_="badge"),
            render_tag("b", finding.cause.capitalize()),
            f" in {entry.name}",
            render_tag("p", f"{finding.evidence} {finding.advice}"),
            render_tag("pre", finding.command),
        )
        for label, finding in entry.series.labeled_findings
    )


def _format_value(value: Any) -> str:
    """Format a setting's value in the syntax of its command-line flag."""
    if isinstance(value, dict):
        return ",".join(f"{name}={item!r}" for name, item in value.items())
    if isinstance(value, tuple | list):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
