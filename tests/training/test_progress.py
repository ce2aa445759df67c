import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from steadyrl.training import progress
from steadyrl.training.events import Progress
from steadyrl.training.progress import ProgressDisplay


def create_event(steps, job="a", steps_per_second=100.0, recent_return=None, note=""):
    return Progress(Path(job), steps, 1000, steps_per_second, recent_return, note=note)


@pytest.fixture
def disable_throttling(monkeypatch):
    monkeypatch.setattr(progress, "LINE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(progress, "REDRAW_INTERVAL_SECONDS", 0)


def test_piped_output_prints_each_note_once_and_throttles_lines(capsys):
    with ProgressDisplay("A2C", 2000) as display:
        for job, recent_return in (("a", 10), ("b", 20)):
            display(create_event(0, job, note="compiled backend"))
            for steps in range(100, 1001, 100):
                display(create_event(steps, job, recent_return=recent_return))
    lines = "A2C: compiling\nA2C: compiled backend\n"
    lines += "2,000/2,000 steps  100 steps/s  return 15 (sampled)\n"
    assert capsys.readouterr() == ("", lines)


def test_progress_sums_jobs_and_excludes_stopped_job_from_estimate(disable_throttling, capsys):
    with ProgressDisplay("A2C", 2000) as display:
        for event in (create_event(200, "a"), create_event(400, "b"), create_event(200, "a")):
            display(event)
    assert capsys.readouterr().err.splitlines()[2:4] == [
        "600/2,000 steps  200 steps/s  0:00:07 left",
        "600/2,000 steps  100 steps/s  0:00:06 left",
    ]


def test_quiet_display_prints_nothing(disable_throttling, capsys):
    with ProgressDisplay("A2C", 1000, quiet=True) as display:
        display(create_event(500, note="compiled backend"))
    assert capsys.readouterr() == ("", "")


def test_terminal_shows_bar_and_restores_cursor_after_error(
    disable_throttling, capsys, monkeypatch
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(KeyError), ProgressDisplay("[bold]Env", 10**8) as display:
        display(
            create_event(
                12_345_678, steps_per_second=1e6, recent_return=-1234, note="compiled backend"
            )
        )
        raise KeyError
    stderr = capsys.readouterr().err
    text = re.sub(r"\x1b\[[\d;?]*\w", "", stderr)
    assert "━" in text and "[bold]Env: compiled backend" in text
    assert "12,345,678/100,000,000 steps  1,000,000 steps/s  0:01:28 left" in text
    assert stderr.rindex("\x1b[?25h") > stderr.rindex("\x1b[?25l")


def install_mock_ipython(monkeypatch, shell):
    display = Mock()
    monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    return display


def test_notebook_updates_a_single_output(disable_throttling, capsys, monkeypatch):
    ipython_display = install_mock_ipython(monkeypatch, SimpleNamespace(kernel=object()))
    with ProgressDisplay("A2C", 1000) as display:
        display(create_event(250))
        display(create_event(500))
    assert ipython_display.call_count == 1 and capsys.readouterr().err == ""
    html_outputs = [
        call.args[0]["text/html"] for call in ipython_display.return_value.update.call_args_list
    ]
    assert 'value="0.250"' in html_outputs[0] and "500/1,000 steps" in html_outputs[-1]


def test_importing_ipykernel_does_not_enable_notebook_output(capsys, monkeypatch):
    ipython_display = install_mock_ipython(monkeypatch, None)
    with ProgressDisplay("A2C", 1000) as display:
        display(create_event(1000))
    assert not ipython_display.called and "1,000/1,000 steps" in capsys.readouterr().err
