"""An untrusted run directory executes no code, and the user's own runs need no flag."""

import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w
from helpers import ROOT, SIMULATORS_FILE, train_small
from simulators import CueEnv

import steadyrl
from steadyrl import EnvError
from steadyrl.cli import main

ENV_SOURCE = "from simulators import CueEnv\n\nclass CustomEnv(CueEnv):\n    pass\n"
# Creates the file MARK when it is imported.
MARKING_ENV_SOURCE = "open('MARK', 'w').close()\n" + ENV_SOURCE


def copy_untrusted_run(**changes):
    shutil.copytree(ROOT / "tests/fixtures/format-1/dqn", "untrusted")
    config = Path("untrusted/config.toml")
    config.write_text(tomli_w.dumps(tomllib.loads(config.read_text()) | changes))


@pytest.mark.parametrize(
    "recorded",
    [
        {"env": "os:system", "env_kwargs": {"command": "touch MARK"}},
        {"env": "untrusted/marking_env.py:CustomEnv"},
        {"env": "/gone/untrusted/marking_env.py:CustomEnv"},
        {"env": "untrusted.marking_env:CartPole-v1"},
        {"env": "GymV26Environment-v0", "env_kwargs": {"env_id": "untrusted.marking_env:X"}},
        {"env": "Hopper-v5", "env_kwargs": {"xml_file": "./untrusted/plugin.xml"}},
        {"env": "envpool:Pong-v5", "env_kwargs": {"base_path": "untrusted"}},
    ],
)
def test_no_command_opens_an_untrusted_recorded_env(recorded, capsys):
    copy_untrusted_run(**recorded)
    Path("untrusted/marking_env.py").write_text(MARKING_ENV_SOURCE)
    for command in (
        "eval untrusted",
        "eval untrusted/best.safetensors",
        "resume untrusted --steps 9k",
        "record untrusted --out a.gif",
        "train --config untrusted/config.toml",
    ):
        assert main(command.split()) == 1
        assert "specify it once: add --env" in capsys.readouterr().err
    for command in ("doctor untrusted", "report untrusted", "export untrusted --out a.onnx"):
        assert main(command.split()) == 0
    assert not Path("MARK").exists()


def test_gymnasium_ids_need_no_trust():
    copy_untrusted_run(env_kwargs={"sutton_barto_reward": True})
    assert steadyrl.evaluate("untrusted", episodes=1).mean == -1


def test_trust_covers_only_the_specified_env_arguments(monkeypatch, tmp_path):
    run = train_small(CueEnv, env_kwargs={"reward_scale": 3})
    assert steadyrl.evaluate(run).mean > 20
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another-user"))
    with pytest.raises(EnvError, match="specify it once"):
        steadyrl.evaluate(run)
    assert steadyrl.evaluate(run, f"{SIMULATORS_FILE}:CueEnv") == steadyrl.evaluate(run)
    config = run.path / "config.toml"
    config.write_text(config.read_text().replace("reward_scale = 3", "reward_scale = 4"))
    with pytest.raises(EnvError, match="'reward_scale': 4"):
        steadyrl.evaluate(run)


def test_trust_in_a_module_does_not_cover_the_same_name_in_another_directory(monkeypatch):
    for directory, text in (("trusted", ENV_SOURCE), ("untrusted", MARKING_ENV_SOURCE)):
        Path(directory).mkdir()
        Path(directory, "my_trusted_env.py").write_text(text)
    with monkeypatch.context() as patch:
        patch.chdir("trusted")
        patch.setattr("sys.path", [*sys.path])
        train_small("my_trusted_env:CustomEnv", out="../untrusted/run")
    monkeypatch.chdir("untrusted")
    with pytest.raises(EnvError, match="specify it once"):
        steadyrl.evaluate("run")


def test_trust_survives_a_move_but_not_a_replaced_env_file():
    Path("project/envs").mkdir(parents=True)
    Path("project/envs/custom.py").write_text(ENV_SOURCE)
    run = train_small("project/envs/custom.py:CustomEnv", out="project/runs/a")
    score = steadyrl.evaluate(run)
    shutil.copytree("project", "returned")
    Path("returned/envs/custom.py").write_text(MARKING_ENV_SOURCE)
    Path("project").rename("moved")
    assert steadyrl.evaluate("moved/runs/a") == score
    assert "moved" in steadyrl.resume("moved/runs/a", steps=512).config.run.env
    with pytest.raises(EnvError, match="specify it once"):
        steadyrl.evaluate("returned/runs/a")
    assert not Path("MARK").exists()


def test_resume_does_not_write_through_symlinks():
    copy_untrusted_run()
    Path("link_target").write_bytes(content := Path("untrusted/metrics.csv").read_bytes())
    Path("untrusted/metrics.csv").unlink()
    for name in ("metrics.csv", ".policy.safetensors.partial"):
        Path("untrusted", name).symlink_to("../link_target")
    steadyrl.resume("untrusted", steps=600)
    assert Path("link_target").read_bytes() == content
