"""Runs the steadyrl script of each pair in docs/from-stable-baselines3.md, with fewer steps."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT
from toy_envs import SignEnv

import steadyrl

PAGE = (ROOT / "docs/from-stable-baselines3.md").read_text()
STEADYRL_SCRIPTS = {
    section.partition("\n")[0]: scripts[1]
    for section in PAGE.split("\n## ")[1:]
    if (scripts := re.findall(r"```python\n(.*?)```", section, re.S))
}


class MyEnv(SignEnv):
    level = 0

    def raise_level(self):
        self.level += 1
        return self.level

    def step(self, action):
        *transition, _ = super().step(action)
        return *transition, {"is_success": transition[1] > 0, "level": self.level}


class MyMaskedEnv(MyEnv):
    def action_masks(self):
        return np.array([True, False])


# Predicates on the variables that each section's script defines.
CHECKS = {
    "Train and save": lambda scope: scope.action == 1,
    "EvalCallback": lambda scope: (
        scope.best.act(scope.observation) == 1 and scope.run.summary["info"]["level"] == 3
    ),
    "A curriculum": lambda scope: len(scope.levels) == 8 and min(scope.levels) > 1,
    "VecNormalize": lambda scope: scope.action == 1,
    "MaskablePPO": lambda scope: scope.action == 0,
    "RecurrentPPO": lambda scope: scope.action == 1 and scope.policy.network.recurrent,
    "A custom feature extractor": lambda scope: scope.policy.act(scope.observation) == 1,
    "Weights & Biases, or MLflow": lambda scope: scope.logged_rows[-1]["eval_return"] > 0.9,
}


@pytest.mark.learning
@pytest.mark.parametrize("title", STEADYRL_SCRIPTS)
def test_documented_script_gives_expected_result(title):
    logged_rows = []

    def log_values(values, step):
        assert step == values["step"] and np.isfinite([*values.values()]).all()
        logged_rows.append(values)

    scope = {"steadyrl": steadyrl, "MyEnv": MyEnv, "MyMaskedEnv": MyMaskedEnv}
    scope |= {"logged_rows": logged_rows}
    scope |= {"env": MyMaskedEnv(), "observation": np.ones(1, np.float32)}
    scope |= {
        "wandb": SimpleNamespace(log=log_values),
        "mlflow": SimpleNamespace(log_metrics=log_values),
    }
    exec(STEADYRL_SCRIPTS[title].replace("0_000", "_000"), scope)
    assert CHECKS[title](SimpleNamespace(**scope))
