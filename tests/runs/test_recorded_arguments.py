"""A run's recorded env arguments: how they are stored, which env gets them, and resuming."""

import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from helpers import ROOT, SIMULATORS_FILE, train_small
from simulators import CueEnv

import steadyrl
from steadyrl import EnvError, SettingsError, StorageError


class LoggingEnv(CueEnv):
    def __init__(self, log_path=None):
        if log_path:
            Path(log_path).touch()


def copy_untrusted_run(**changes):
    shutil.copytree(ROOT / "tests/fixtures/format-2/dqn", "untrusted")
    config = Path("untrusted/config.toml")
    config.write_text(tomli_w.dumps(tomllib.loads(config.read_text()) | changes))


@pytest.mark.parametrize(
    ("recorded", "settings"),
    [
        ({}, {}),
        ({"eval_env": "untrusted.py:Hard"}, {"eval_env": LoggingEnv}),
    ],
)
def test_recorded_eval_env_kwargs_reach_only_the_recorded_env(recorded, settings):
    table = {"env": "untrusted.py:Easy", "eval_env_kwargs": {"log_path": "written"}} | recorded
    Path("untrusted.toml").write_text(tomli_w.dumps(table))
    run = train_small(LoggingEnv, config="untrusted.toml", **settings)
    assert not Path("written").exists() and run.config.run.eval_env_kwargs == {}


@pytest.mark.parametrize("setting", ["env_kwargs", "eval_env_kwargs"])
def test_resume_does_not_pass_untrusted_kwargs_to_another_env(setting):
    copy_untrusted_run(env="untrusted.py:Easy", **{setting: {"log_path": "written"}})
    with pytest.raises(EnvError, match="may be invalid for another env"):
        steadyrl.resume("untrusted", env=LoggingEnv)
    assert not Path("written").exists()


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize(
    "name", ["it's\t$(touch ran)\"':Env", "a\n';touch ran;'é:Env", "a b'$(touch ran):E"]
)
def test_suggested_env_flag_is_shell_quoted(name, shell):
    copy_untrusted_run(env=name)
    with pytest.raises(EnvError) as error:
        steadyrl.evaluate("untrusted")
    quoted_name = str(error.value).partition("add --env ")[2].partition(" (for train")[0]
    output = subprocess.run(
        [shell, "-c", f"printf %s {quoted_name}"], capture_output=True, text=True
    ).stdout
    assert quoted_name.isprintable() and not Path("ran").exists()
    assert output == name or shell == "sh"


def test_suggested_wrapper_flag_has_the_relocated_path():
    copy_untrusted_run(wrappers=["/home/sender/untrusted/shaping.py:Shaped"])
    Path("untrusted/shaping.py").touch()
    with pytest.raises(
        EnvError, match=f"--wrapper '?{Path('untrusted').resolve()}/shaping.py:Shaped"
    ):
        steadyrl.evaluate("untrusted")


def test_world_writable_trust_markers_are_ignored(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    run = train_small(CueEnv)
    (tmp_path / "steadyrl/trusted").chmod(0o777)
    with pytest.raises(EnvError, match="specify it once"):
        steadyrl.evaluate(run)


def test_resume_rejects_changed_wrappers_eval_env_and_env_kwargs():
    settings = {
        "wrappers": "TimeLimit(max_episode_steps=5)",
        "eval_env": f"{SIMULATORS_FILE}:CueEnv",
    }
    run = train_small(CueEnv, **settings)
    for name, value in (
        ("wrappers", "TimeLimit(max_episode_steps=9)"),
        ("wrappers", "RecordEpisodeStatistics"),
        ("eval_env", f"{SIMULATORS_FILE}:PrintingEnv"),
        ("env_kwargs", {"reward_scale": 2}),
    ):
        with pytest.raises(SettingsError, match=f"{name} cannot change"):
            steadyrl.resume(run, steps=512, **{name: value})
    assert steadyrl.resume(run, steps=512, progress=False, **settings).steps == 512


class TableEnv(CueEnv):
    def __init__(self, table, render_mode="missing", reward_scale=1):
        assert render_mode is None
        self.bonus, self.reward_scale = float(np.sum(table)), reward_scale


def test_env_kwargs_support_none_and_arrays():
    kwargs = {"table": np.ones(3), "render_mode": None, "reward_scale": np.int64(0)}
    run = train_small(TableEnv, env_kwargs=kwargs, eval_env_kwargs={"table": np.ones(4)})
    assert run.eval_return == 80 and run.config.run.env_kwargs["render_mode"] is None
    for command in (steadyrl.resume, steadyrl.evaluate):
        with pytest.raises(EnvError, match=r"env_kwargs={'table': \.\.\.}"):
            command(run)
    assert steadyrl.evaluate(run, env_kwargs={"table": np.ones(5)}).mean == 100
    array_kwargs = {"env_kwargs": {"table": np.ones(3)}, "eval_env_kwargs": {"table": np.ones(4)}}
    resumed = steadyrl.resume(run, steps=512, progress=False, **array_kwargs)
    assert (resumed.episodes()["return"][-1], resumed.eval_return) == (60, 80)


def test_non_numeric_csv_cell_error_names_column_and_row():
    copy_untrusted_run()
    header, *rows = Path("untrusted/episodes.csv").read_text().splitlines()
    lines = [f"{header},comment", *(f"{row},looks fine" for row in rows)]
    Path("untrusted/episodes.csv").write_text("\n".join(lines))
    with pytest.raises(StorageError, match="column 'comment' has 'looks fine' in row 2"):
        steadyrl.Run("untrusted").episodes()


def test_non_policy_argument_is_rejected():
    with pytest.raises(SettingsError, match="Expected a Policy, a Run, or the path"):
        steadyrl.export(lambda observation: 0, "a.onnx")
    with pytest.raises(EnvError, match="A controller has no recorded env"):
        steadyrl.evaluate(lambda observation: 0)
    with pytest.raises(SettingsError, match="start_from must be a Policy, a Run, or the path"):
        train_small(CueEnv, start_from=object())
