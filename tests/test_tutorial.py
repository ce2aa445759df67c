"""Runs docs/tutorial.md as a reader would: saves each script, then runs each command in order."""

import contextlib
import io
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from helpers import ROOT

from steadyrl.cli import main

PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")
SCRIPTS = dict(re.findall(r"Save this as `(\w+\.py)`:\n\n```python\n(.*?)```", PAGE, re.S))
DOCUMENTED_OUTPUTS = dict(re.findall(r"```console\n\$ (.*?)\n(.*?)```", PAGE, re.S))
NUMBER_PATTERN = r"-?\d+(?:[.,]\d+)*"


def run_command(command):
    """Return stdout and stderr. Runs in this process, so that JAX is imported only once."""
    program, *arguments = shlex.split(command)
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        if program == "python":
            runpy.run_path(*arguments, run_name="__main__")
        else:
            assert (program, main(arguments)) == ("steadyrl", 0), output.getvalue()
    return output.getvalue()


def normalize_output(output):
    """Mask the numbers, which vary between machines, and the line wrapping that depends on them."""
    return " ".join(re.sub(NUMBER_PATTERN, "#", output).split())


def parse_labeled_values(output):
    return {label: float(value) for label, value in re.findall(r"(.+): (\S+)", output)}


def test_every_tutorial_code_block_is_extracted():
    assert PAGE.count("```") == 2 * (len(SCRIPTS) + len(DOCUMENTED_OUTPUTS))


@pytest.mark.learning
def test_tutorial_trains_and_deploys_policy_that_beats_rule(monkeypatch, request):
    monkeypatch.syspath_prepend(Path.cwd())  # as `python script.py` does
    request.addfinalizer(lambda: sys.modules.pop("battery", None))
    for file_name, source in SCRIPTS.items():
        Path(file_name).write_text(source, "utf-8")
    outputs = {command: run_command(command) for command in DOCUMENTED_OUTPUTS}

    returns = parse_labeled_values(outputs["python compare_rule.py"])
    assert returns["policy"] > 2.5 * returns["rule"] > 0
    power_kw = parse_labeled_values(outputs["python run_onnx.py"])
    assert power_kw["hour 3"] > 0.5
    assert power_kw["hour 18"] < -0.5

    for command, documented_output in DOCUMENTED_OUTPUTS.items():
        # A line with only "..." stands for omitted output.
        for excerpt in re.split(r"(?m)^\.\.\.$", documented_output):
            assert normalize_output(excerpt) in normalize_output(outputs[command]), (
                f"docs/tutorial.md is out of date. `{command}` printed:\n{outputs[command]}"
            )
