import re
import runpy

import pytest
from helpers import ROOT, train, train_small

import steadyrl

EXAMPLES = ROOT / "examples"


@pytest.mark.learning
@pytest.mark.parametrize(
    ("script", "min_return"),
    [
        ("stock_room.py", 250_000),  # selling the whole demand with no waste would earn 372,000
        ("custom_torso.py", 475),
    ],
)
def test_example_script_reaches_min_return(script, min_return, capsys):
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > min_return


@pytest.mark.learning
def test_jax_env_example_learns_to_reach_goal():
    run = train(f"{EXAMPLES}/compiled_env.py:Homing", 50_000, eval_episodes=10)
    assert run.summary["backend"] == "compiled"
    assert run.summary["eval_length"] < 15


def test_hidden_velocity_example_observes_only_positions():
    run = train_small(f"{EXAMPLES}/hidden_velocity.py:make", memory="gru")
    assert run.policy.observation_space.shape == (2,)


def test_api_reference_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    documented_names = re.findall(r"(?m)^::: steadyrl\.(\w+)$", page)
    assert sorted([*documented_names, "__version__"]) == sorted(steadyrl.__all__)
