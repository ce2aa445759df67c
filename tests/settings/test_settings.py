import dataclasses
import math
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import (
    FAST_COMPILE_SETTINGS,
    ROOT,
    SMALL_SETTINGS,
    assert_same_weights,
    has_same_weights,
    train,
    train_small,
)
from toy_envs import AnySpaceEnv, BitFlipEnv, ContinuousBanditEnv, SignEnv, ToyEnv

from steadyrl import A2C, DQN, PPO, SettingsError
from steadyrl.cli import main
from steadyrl.settings import ALGORITHMS, RunSettings, TaskShape, merge_settings


@pytest.mark.parametrize("text", ["100000", "100_000", "1e5", "100k", "0.1M", 1e5])
def test_integer_settings_accept_suffixes_and_exponents(text):
    assert merge_settings(steps=text).run.steps == 100_000


def test_flags_override_config_file_which_overrides_preset():
    Path("custom.toml").write_text('preset = "textbook"\nrollout = 7\nnum-envs = 3\n')
    settings = merge_settings("custom.toml", algo=A2C(num_envs=A2C.num_envs), gamma=0.5).algorithm
    assert (settings.shared, settings.rollout, settings.num_envs) == (True, 7, A2C.num_envs)
    assert (settings.gamma, settings.gae_lambda, settings.entropy_coef) == (0.5, 0.95, 0.01)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"epochs": 3}, "a setting of ppo, not of a2c"),
        ({"gamma": 1.5}, "nearest valid value is 1"),
        ({"gamma": math.nan}, "must be a number"),
        ({"gamma": "0,99"}, "must be a number"),
        ({"steps": 0}, "at least 1"),
        ({"steps": "1.5"}, "must be an integer"),
        ({"steps": True}, "must be an integer"),
        ({"hidden": "64,0"}, "at least 1"),
        ({"optimizer": "adamw"}, "Did you mean 'adam'"),
        ({"algo": "dqn", "preset": "textbook"}, "dqn has no preset"),
        ({"config": "missing.toml"}, "Cannot read"),
    ],
)
def test_invalid_setting_raises_error_with_suggestion(kwargs, message):
    with pytest.raises(SettingsError, match=message):
        merge_settings(**kwargs)


def test_settings_constructors_validate_arguments():
    with pytest.raises(SettingsError, match="Did you mean 'clip'"):
        PPO(clipp=0.1)
    with pytest.raises(SettingsError, match="at most 1"):
        DQN(gamma=2)


def test_env_kwargs_string_is_parsed_into_literals():
    env_kwargs = merge_settings(
        env_kwargs="size=8, slippery=false,name=4x4,shape=[2, 3]"
    ).run.env_kwargs
    assert env_kwargs == {"size": 8, "slippery": False, "name": "4x4", "shape": [2, 3]}


def test_config_file_accepts_bom_and_crlf_and_rejects_utf16():
    text = "# réglages\nenv = 'C:\\my envs\\环境.py:Café'\nsteps = \"10k\"\n"
    Path("配置 1.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    run = merge_settings("配置 1.toml").run
    assert (run.env, run.steps) == ("C:\\my envs\\环境.py:Café", 10_000)
    Path("utf16.toml").write_bytes(text.encode("utf-16"))
    with pytest.raises(SettingsError, match="Save it again as UTF-8"):
        merge_settings("utf16.toml")


def test_changing_steps_recomputes_only_automatic_intervals():
    old = merge_settings(steps=200_000, eval_every=777).resolve(TaskShape(4, 0, 0))
    Path("old.toml").write_text(old.as_toml())
    run = merge_settings("old.toml", steps="200M").resolve(TaskShape(4, 0, 0)).run
    assert (run.log_every, run.eval_every) == (10**6, 777)


def test_saved_config_reproduces_run():
    first = train_small("CartPole-v1", 640, seed=3, preset="textbook")
    assert_same_weights(first, train(None, 640, config=first.path / "config.toml"))


@pytest.mark.parametrize(
    "oversized", [{"num_envs": "1e9"}, {"hidden": "1e6,1e6"}, {"algo": "dqn", "buffer": "1e12"}]
)
def test_settings_exceeding_memory_are_rejected_before_run_is_created(oversized):
    with pytest.raises(SettingsError, match=rf"need about [\d,.]+ GB.*Lower {list(oversized)[-1]}"):
        train("CartPole-v1", **oversized)
    assert not Path("runs").exists()


def test_settings_error_imports_no_jax_numpy_or_gymnasium():
    code = (
        "import sys; from steadyrl.cli import main; main(['train', 'CartPole-v1', '--gamma', '2']);"
        "print({'jax', 'numpy', 'gymnasium'} & sys.modules.keys())"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
        == "set()\n"
    )


@pytest.mark.parametrize("cls", [RunSettings, *ALGORITHMS.values()])
def test_docs_have_row_with_help_text_of_each_setting(cls):
    page = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    for name, spec in cls.get_specs().items():
        rows = [line for line in page.splitlines() if line.startswith(f"| `{name}` |")]
        assert any(spec.help.lower() in row.replace("`", "").lower() for row in rows), name


CHANGED_VALUES = {
    "a2c": {
        "num_envs": 2,
        "rollout": 4,
        "gamma": 0.5,
        "learning_rate": 1e-4,
        "decay": False,
        "decay_fraction": 1,
        "optimizer": "rmsprop",
        "max_grad_norm": 1e-6,
        "hidden": (8,),
        "activation": "silu",
        "layer_norm": True,
        "normalize_observations": False,
        "normalize_rewards": False,
        "level_rate": 1,
        "clip_rewards": True,
        "gae_lambda": 0.1,
        "entropy_coef": 1,
        "choice_floor": 1,
        "value_coef": 0.01,
        "critic_learning_rate": 1e-4,
        "max_kl": 1e-9,
        "kl_aim": 0,
        "warm_up": 10**9,
        "quiet_error": 1,
        "noise_credit": 1,
        "normalize_advantages": "batch",
        "shared": True,
        "log_std": -2,
        "noise_correlation": 0,
        "bound_coef": 100,
        "memory": "gru",
        "images": "nature",
        "rehearsal": 1,
        "curiosity": 0,
        "soft_start": 0,
        "noise_rate": 0,
        "adaptive_scale": False,
        "time_aware": False,
        "horizon_warm_up": 0,
        "centering_rate": 1,
    },
    "ppo": {"epochs": 1, "minibatch": 8, "clip": 1e-4},
    "dqn": {
        "buffer": 32,
        "minibatch": 8,
        "gradient_steps": 3,
        "learning_starts": 128,
        "target_every": 32,
        "n_step": 1,
        "double": False,
        "dueling": False,
        "epsilon_final": 1,
        "epsilon_fraction": 1,
        "hindsight": 0,
    },
    "sac": {"critic_learning_rate": 1e-4, "log_std": -2, "target_rate": 1, "entropy_aim": -10},
}
# Envs for the settings that have no effect on the default env, a continuous bandit.
ENV_BY_SETTING = {
    "choice_floor": SignEnv,
    "rehearsal": SignEnv,
    "quiet_error": partial(ToyEnv, action_space=ContinuousBanditEnv.action_space),
    "images": partial(AnySpaceEnv, observation_space=Box(0, 9, (7, 7, 3), np.uint8)),
    "curiosity": partial(ToyEnv, length=3),
    "soft_start": partial(ToyEnv, get_reward=lambda action: -1000.0 if action else 1.0, length=40),
    "hindsight": BitFlipEnv,
    "centering_rate": partial(ContinuousBanditEnv, length=3, terminates=False, truncates=True),
}


def test_changed_values_cover_every_algorithm_setting():
    """The tests of DQN, cloning and constraints check the exempt settings."""
    exempt = {"frames", "imitation_coef", "imitation_steps", "prefill", "cost_limit"}
    for algo, cls in ALGORITHMS.items():
        assert cls.get_specs().keys() - exempt <= {
            *CHANGED_VALUES["a2c"],
            *CHANGED_VALUES["dqn"],
            *CHANGED_VALUES[algo],
        }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "name"), [(algo, name) for algo, values in CHANGED_VALUES.items() for name in values]
)
def test_changing_setting_changes_trained_params(algo, name):
    env = ENV_BY_SETTING.get(
        name, SignEnv if algo == "dqn" else partial(ContinuousBanditEnv, length=3)
    )
    if algo in ("dqn", "sac"):
        base = SMALL_SETTINGS | {"algo": algo, "learning_starts": 0, "learning_rate": 0.05}
    else:
        base = FAST_COMPILE_SETTINGS | {"algo": algo, "max_kl": 10, "learning_rate": 0.1}
        base["noise_rate"] = 1
        # Each optional component takes time to compile, so only its own case enables it.
        if name in FAST_COMPILE_SETTINGS.keys() - SMALL_SETTINGS.keys():
            del base[name]
    assert not has_same_weights(
        train(env, **base), train(env, **base | {name: CHANGED_VALUES[algo][name]})
    )


def test_defaults_depend_on_task_shape():
    def resolve_settings(features, dimensions, **kwargs):
        return merge_settings(**kwargs).resolve(TaskShape(features, 0, dimensions)).algorithm

    small, large = resolve_settings(64, 1), resolve_settings(65, 9)
    assert (small.hidden, small.log_std, small.noise_correlation) == ((64, 64), 0, 0.7)
    assert (large.hidden, large.noise_correlation) == ((128, 128), 0.33)
    assert large.log_std == pytest.approx(math.log(1 / 4))
    assert resolve_settings(65, 9, preset="sb3").hidden == (64, 64)


def test_equal_settings_resolve_to_equal_defaults():
    def resolve_settings(settings):
        return merge_settings(algo=settings).resolve(TaskShape(100, 0, 6)).algorithm

    replaced = dataclasses.replace(A2C(), gamma=0.9)
    assert replaced == A2C(gamma=0.9) == pickle.loads(pickle.dumps(replaced))
    assert resolve_settings(replaced) == resolve_settings(A2C(gamma=0.9))
    assert resolve_settings(replaced).log_std < 0
    assert A2C(log_std=0.0) != A2C() and resolve_settings(A2C(log_std=0.0)).log_std == 0


@pytest.mark.parametrize(
    ("sb3_name", "setting_name"),
    [
        ("n_steps", "rollout"),
        ("total_timesteps", "steps"),
        ("clip_range", "clip"),
        ("net_arch", "hidden"),
        ("policy_kwargs", "hidden"),
    ],
)
def test_stable_baselines3_name_suggests_equivalent_setting(sb3_name, setting_name, capsys):
    for constructor in (merge_settings, PPO):
        with pytest.raises(SettingsError, match=f"Did you mean '{setting_name}'"):
            constructor(**{sb3_name: 1})
    assert main(["train", "CartPole-v1", f"--{sb3_name}", "1"]) == 2
    assert f"Did you mean '--{setting_name}'" in capsys.readouterr().err


def test_edited_and_appended_lines_of_saved_config_are_explicit():
    text = merge_settings(steps=200_000).resolve(TaskShape(4, 0, 0)).as_toml()
    edited = text.replace("log_every = 1000", "log_every = 7", 1).replace("gamma = 0.995\n", "")
    Path("edited.toml").write_text(edited + "gamma = 0.5\n")
    config = merge_settings("edited.toml")
    assert (config.run.log_every, config.run.eval_every, config.algorithm.gamma) == (7, 0, 0.5)
