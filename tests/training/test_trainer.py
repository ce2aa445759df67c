from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import FAST_COMPILE_SETTINGS, assert_same_weights, read_update_count, train_small
from simulators import CueEnv, LicensedEnv, read_event_log
from toy_envs import SignEnv

import steadyrl
from steadyrl import EnvError, SettingsError, SteadyError, Trainer

QUIET_SETTINGS = FAST_COMPILE_SETTINGS | {"progress": False, "eval_episodes": 2}


@pytest.mark.parametrize("algo", ["a2c", "dqn"])
@pytest.mark.parametrize("env", ["CartPole-v1", SignEnv])
def test_uneven_advance_calls_match_params_and_logs_of_train(env, algo):
    expected = train_small(env, 3200, algo=algo)
    config = expected.path / "config.toml"
    with Trainer(env, config=config, out="incremental", progress=False) as trainer:
        step_counts = []
        for steps in (1, 700, 33, 10**6):
            step_counts.append(trainer.advance(steps).step)
            trainer.evaluate(episodes=1)
        assert trainer.finished and step_counts == [32, 736, 800, 3200]
        with pytest.raises(SteadyError, match="has finished"):
            trainer.advance(1)
    assert_same_weights(expected, "incremental")
    assert {x.name for x in Path("incremental").iterdir()} == {
        x.name for x in expected.path.iterdir()
    }
    for name in ("metrics.csv", "episodes.csv"):
        assert Path("incremental", name).read_bytes() == (expected.path / name).read_bytes()


def test_trainer_without_out_writes_nothing_and_exposes_current_policy():
    with Trainer(CueEnv, steps=6400, learning_rate=0.03, **QUIET_SETTINGS) as trainer:
        untrained, first = trainer.policy, trainer.advance(640)
        last = trainer.advance(5760)
        assert (first.episodes, last.episodes, first.eval_return) == (32, 288, None)
        assert first.episode_return < last.episode_return and last.eval_return > 19
        assert steadyrl.evaluate(trainer.policy, CueEnv, episodes=2) == trainer.evaluate()
        assert untrained.predict([1, 0]).probabilities == pytest.approx(0.5, abs=0.02)
    assert not list(Path().iterdir())


def test_env_calls_reach_wrapped_envs_in_workers():
    class CurriculumEnv(CueEnv):
        reward_scale = 0.0

        def raise_level(self, amount):
            self.bonus += amount
            return self.bonus

    with Trainer(lambda: gym.Wrapper(CurriculumEnv()), workers=2, **QUIET_SETTINGS) as trainer:
        assert trainer.advance(160).episode_return == 0
        assert trainer.envs.call("raise_level", amount=2) == [2] * 4
        assert trainer.advance(160).episode_return == 40
        trainer.envs.set("bonus", 5)
        assert trainer.envs.get("bonus") == [5] * 4
        with pytest.raises(EnvError, match="Did you mean 'bonus'"):
            trainer.envs.set("bonsu", 1)
        assert trainer.advance(160).episode_return == 100


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("vector_class", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_env_calls_reach_sub_envs_of_vector_env(vector_class):
    options = {"context": "spawn"} if vector_class is gym.vector.AsyncVectorEnv else {}
    with Trainer(lambda: vector_class([CueEnv] * 2, **options), **QUIET_SETTINGS) as trainer:
        trainer.envs.set("reward_scale", 3)
        assert trainer.envs.get("reward_scale") == [3, 3]
        assert [len(observation) for observation in trainer.envs.call("get_observation")] == [2, 2]


def test_env_calls_on_jax_env_suggest_gymnasium_backend():
    with (
        Trainer("CartPole-v1", **QUIET_SETTINGS) as trainer,
        pytest.raises(EnvError, match="backend="),
    ):
        trainer.envs.set("gravity", 1)


def test_custom_columns_are_logged_at_their_step_and_persist_on_resume():
    with Trainer(SignEnv, steps=640, log_every=128, out="run", **QUIET_SETTINGS) as trainer:
        trainer.advance(128)
        trainer.log(level=1)
        trainer.advance(32)
        trainer.log(level=2, cost=np.float32(0.5))
        for invalid_columns in ({"kl": 1}, {"=cmd": 1}, {"level": "high"}):
            with pytest.raises(SettingsError):
                trainer.log(**invalid_columns)
    assert read_update_count("run") == 5
    rows = steadyrl.resume("run").metrics()
    np.testing.assert_array_equal(rows["level"], [1, 2, np.nan, np.nan, np.nan])
    assert rows["cost"][1] == 0.5 and rows["step"].tolist() == [128, 256, 384, 512, 640]


def test_error_in_with_block_saves_checkpoint_and_closes_envs():
    with (
        pytest.raises(KeyError),
        Trainer(LicensedEnv, env_kwargs={"seats": 4}, out="run", **QUIET_SETTINGS) as trainer,
    ):
        trainer.advance(320)
        raise KeyError
    assert read_update_count("run") == 10 and read_event_log().count("close") == 4
