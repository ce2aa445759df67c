import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor

from steadyrl.cli import main
from steadyrl.plots.charts import FINDING_COLOR
from steadyrl.plots.series import COLORS
from steadyrl.reporting import report

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
UNESCAPED_HTML = '<img src=x onerror="alert(1)">&amp;'


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, text):
        if text.strip():
            self.texts.append(text.strip())

    def get_texts_between(self, first, last):
        start = self.texts.index(first) + 1
        return self.texts[start : self.texts.index(last, start)]


def test_report_shows_differing_settings_and_findings(write_synthetic_run):
    write_synthetic_run("runs/fast", kl=0.5, settings={"learning_rate": 0.5, "gamma": 0.9})
    write_synthetic_run("runs/slow", settings={"learning_rate": 0.25, "gamma": 0.9})
    assert main(["report", "runs", "runs/slow", "--out", "new/page.html"]) == 0
    page = ParsedPage("new/page.html")
    differing = page.get_texts_between("Settings that differ", "Settings that all runs share")
    assert differing == ["Setting", "fast", "slow", "learning_rate", "0.5", "0.25"]
    assert "Updates too large" in page.texts and "No problem found." in page.texts
    assert (
        "1" in page.get_texts_between("KL per update", "Entropy")[-1:]
    )  # the finding's annotation
    assert "script" not in page.tags and all(link.startswith("#") for link in page.links)


def test_report_escapes_names_paths_and_comparison_markdown(write_synthetic_run):
    settings = {"env": UNESCAPED_HTML, "env_kwargs": {"name": "</td><script>"}}
    for seed in range(2):  # the directory layout of a comparison
        write_synthetic_run(
            f"out/{UNESCAPED_HTML}/seed-{seed}", kl=0.5, settings=settings | {"seed": seed}
        )
    text = f"| Score |\n| --- |\n| {UNESCAPED_HTML} |\n\n![](http://localhost/a.png) [b](http://localhost)"
    Path("out/compare.md").write_text(text)
    Image.new("RGB", (2, 2)).save("out/compare.png")
    page = ParsedPage(report("out"))
    assert page.get_texts_between("Runs", "Comparison")[7:11] == [
        UNESCAPED_HTML,
        UNESCAPED_HTML,
        "A2C",
        "2",
    ]
    assert page.get_texts_between("Comparison", "[b](http://localhost)")[0] == "Score"
    assert "name='</td><script>'" in page.texts
    assert page.tags.count("img") == 1 and "script" not in page.tags
    assert all(link.startswith(("#", "data:image/png")) for link in page.links)


def test_report_downsamples_long_run(write_synthetic_run):
    assert report(write_synthetic_run(rows=20_000)).stat().st_size < 100_000


def test_report_marks_unfinished_runs(write_synthetic_run, write_synthetic_seeds):
    runs = [
        write_synthetic_run(rows=0, summary=None),
        write_synthetic_seeds("none", []),
        write_synthetic_seeds("one", [{}]),
    ]
    assert ParsedPage(report(runs)).texts.count("not finished") == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "it does not exist"),
        (["empty"], "it has no config.toml"),
        (["run/metrics.csv"], "not a run directory"),
        (["run", "--out", "run/metrics.csv"], "must end in .html"),
        (["run", "--out", "run/config.toml/page.html"], "Cannot write"),
    ],
)
def test_report_rejects_invalid_arguments_with_one_line_error(
    write_synthetic_run, capsys, arguments, message
):
    write_synthetic_run(rows=0)
    Path("empty").mkdir()
    assert main(["report", *arguments]) != 0
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium: apt install chromium")
def test_browser_renders_lines_band_and_finding_annotations(
    write_synthetic_run, write_synthetic_seeds, tmp_path
):
    def compute_collapsing_return(progress):
        return np.interp(progress, [0.02, 0.3, 0.6, 0.63], [20, 200, 200, 30])

    seeds = write_synthetic_seeds("seeds", [{"episode_return": x} for x in (40, 100, 160)])
    page = report([seeds, write_synthetic_run(episode_return=compute_collapsing_return)])
    offline_options = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path}/profile"]
    screenshot_options = [f"--screenshot={tmp_path}/screenshot.png", "--window-size=1200,760"]
    command = [CHROMIUM, *offline_options, *options, *screenshot_options, page.resolve().as_uri()]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    chart = np.asarray(Image.open("screenshot.png").convert("RGB"), int)[450:]

    def count_pixels(color, opacity=1):
        expected = 255 + opacity * (np.array(ImageColor.getrgb(color)) - 255)
        return (np.abs(chart - expected).max(-1) < 8).sum()

    assert count_pixels(COLORS[0]) > 300 and count_pixels(COLORS[1]) > 300
    assert count_pixels(COLORS[0], opacity=0.16) > 50_000
    assert count_pixels(FINDING_COLOR) > 100


def test_unnamed_envs_get_separate_charts(write_synthetic_run):
    runs = [
        write_synthetic_run(name, settings={"env": ""}, summary={"env_name": name})
        for name in ("Arm", "Maze")
    ]
    page = report(runs).read_text()
    assert "Training on Arm" in page and "Training on Maze" in page
