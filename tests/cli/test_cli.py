import json
import math
import re

import pytest
from helpers import FAST_COMPILE_SETTINGS, to_flags

from steadyrl.cli import main
from steadyrl.cli.commands import build_parser
from steadyrl.settings import ALGORITHMS, RunSettings, merge_settings
from steadyrl.settings.schema import SettingGroup, to_flag

SETTINGS_CLASSES = (RunSettings, *ALGORITHMS.values())


def test_train_eval_and_resume_print_json_on_last_line(capsys):
    def run_command(*arguments):
        assert main([*arguments, "--json"]) == 0
        captured = capsys.readouterr()
        return json.loads(captured.out.splitlines()[-1]), captured.err

    trained, progress = run_command(
        "train", "CartPole-v1", "--steps", "1k", "--out", "a", *to_flags(**FAST_COMPILE_SETTINGS)
    )
    assert trained["steps"] == 1024
    assert min(trained["steps_per_second"], trained["compile_seconds"]) > 0
    assert "compiled backend" in progress
    assert "1,024/1,024 steps" in progress
    assert run_command("eval", "a")[0]["eval_return"] == trained["eval_return"]
    assert run_command("eval", "a", "--episodes", "3", "--sampled")[0]["eval_actions"] == "sampled"
    assert run_command("resume", "a", "--steps", "2k")[0]["steps"] == 2016


def test_train_prints_score_and_next_command(capsys):
    flags = to_flags(**FAST_COMPILE_SETTINGS)
    assert main(["train", "CartPole-v1", "--steps", "1k", "--out", "my run", *flags]) == 0
    out = capsys.readouterr().out
    assert "10 greedy episodes" in out
    assert "steadyrl eval 'my run'" in out


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["trian"], 2, "Did you mean 'train'"),
        (["--json", "train"], 2, "Put the command first"),
        (["train"], 2, "No env was given"),
        (["train", "CartPole-v1", "--learnig-rate", "1"], 2, "Did you mean '--learning-rate'"),
        (["train", "CartPole-v1", "--ouf", "a"], 2, "Did you mean '--out'"),
        (["train", "CartPole-v1", "--no-decai"], 2, "Did you mean '--no-decay'"),
        (["train", "CartPole-v1", "--procesess", "2"], 2, "Did you mean '--processes'"),
        (["train", "CartPole-v1", "--learning-rate", "-1e-3"], 2, "at least"),
        (["train", "CartPole-v1", "--processes", "2"], 2, "need --coordinator"),
        (["train", "CartPol-v1"], 1, "Did you mean 'CartPole-v1'"),
        (["eval", "nowhere"], 1, "it does not exist"),
        (["eval", "nowhere.safetensors"], 1, "Cannot read"),
        (["eval", "nowhere", "--episodes", "0"], 2, "at least 1"),
    ],
)
def test_error_prints_one_line_and_sets_exit_code(capsys, arguments, exit_code, message):
    assert main(arguments) == exit_code
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("command", ["train", "resume", "eval", "doctor", "compare", "export"])
def test_help_prints_usage(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: steadyrl {command}" in capsys.readouterr().out


def get_setting_flag(name):
    return "--wrapper" if name == "wrappers" else to_flag(name)


def read_help_sections(command):
    """Return the flags in each section of `steadyrl COMMAND --help`, by title, in display order."""
    parser = build_parser().commands.choices[command]
    parser.color = False
    sections = re.findall(r"^(\S.*):\n((?:  .*\n)+)", parser.format_help(), re.MULTILINE)
    return {title: re.findall(r"^  (--[\w-]+)", body, re.MULTILINE) for title, body in sections}


def test_train_help_lists_common_settings_before_advanced_groups():
    sections = read_help_sections("train")
    positionals, options, first_group, *other_groups = sections
    assert (positionals, options) == ("positional arguments", "options")
    assert first_group == SettingGroup.COMMON
    assert sections[first_group] == [
        *("--env-kwargs", "--wrapper", "--algo", "--preset", "--steps", "--seed", "--seeds"),
        *("--device", "--num-envs", "--gamma", "--learning-rate", "--hidden"),
    ]
    assert other_groups and all(title.startswith("advanced: ") for title in other_groups)


@pytest.mark.parametrize("cls", SETTINGS_CLASSES)
def test_train_help_lists_each_setting_once_in_its_declared_group(cls):
    sections = read_help_sections("train")
    for name, spec in cls.get_specs().items():
        assert spec.group != SettingGroup.OTHER, f"{name} declares no group"
        if name != "env":  # a positional argument
            flag = get_setting_flag(name)
            assert [title for title, flags in sections.items() if flag in flags] == [spec.group]


def test_train_help_names_algorithms_of_algorithm_specific_setting(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "per rollout (ppo only; default: 4)" in text
    assert "parallel env instances (default: 8)" in text


@pytest.mark.parametrize("cls", SETTINGS_CLASSES)
def test_train_accepts_flag_for_each_setting(cls):
    parser = build_parser()
    for name in cls.get_specs().keys() - {"env"}:
        value_type = cls.get_type(name)
        values = [] if value_type is bool else ["a=1"]
        expected = {bool: True, dict: {"a": 1}, list: ["a=1"]}.get(value_type, "a=1")
        assert parser.parse(["train", get_setting_flag(name), *values])[name] == expected


def test_flag_values_may_start_with_minus_sign():
    options = build_parser().parse(
        ["train", "--stop_at", "-inf", "--score-by", "-info.total_cost", "--log-std", "-1e-1"]
    )
    del options["command"]
    config = merge_settings(**options)
    assert (config.run.stop_at, config.run.score_by) == (-math.inf, "-info.total_cost")
    assert config.algorithm.log_std == -0.1
