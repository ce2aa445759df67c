import importlib
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import (
    ROOT,
    TOY_ENVS_FILE,
    assert_same_weights,
    collect_rollout,
    get_env_properties,
    train,
    train_small,
)
from toy_envs import ContinuousBanditEnv, CounterEnv, MaskedEnv, SignEnv, ToyEnv

from steadyrl import EnvError
from steadyrl.envs.manager import open_envs
from steadyrl.envs.registry import defer_imports
from steadyrl.runs.policy_source import PolicySource


def get_transitions(rollout):
    valid = ... if rollout.valid is None else rollout.valid
    pairs = np.stack(
        [rollout.observation.floats[valid], rollout.next_observation.floats[valid]], -1
    )
    return {tuple(pair) for pair in pairs.reshape(-1, 2).tolist()}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_env_trains_in_every_autoreset_mode(mode):
    def make_envs():
        return SyncVectorEnv([CounterEnv] * 4, autoreset_mode=mode)

    assert get_transitions(collect_rollout(make_envs(), 11, 4)) == {(0, 1), (1, 2), (2, 3)}
    run = train_small(make_envs(), 3200, gamma=0.5, gae_lambda=0, learning_rate=1e-3)
    assert set(run.episodes()["return"]) == set(run.episodes()["length"]) == {3}
    assert run.eval_return == 3


def test_factory_accepts_unresolvable_annotations():
    def make(config: Absent | None = None) -> Absent:  # noqa: F821
        return CounterEnv()

    assert train_small(make, 64).eval_return == 3
    with pytest.raises(EnvError, match=r"make\(config: Absent \| None = None\).*'size'"):
        train_small(make, 64, env_kwargs={"size": 1})


@pytest.mark.parametrize("algo", ["a2c", "dqn"])
def test_autoreset_steps_are_excluded_from_learning(algo):
    """Autoreset steps would bias the value of this env's only observation toward 0."""
    make_constant_env = partial(ToyEnv, get_observation=lambda: np.zeros(1, np.float32))
    run = train_small(SyncVectorEnv([make_constant_env] * 4), 16_000, algo=algo, learning_rate=0.02)
    assert run.policy.predict([0.0]).value == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("mask_source", ["method", "info", "observation"])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_mask_is_detected_and_applied(mask_source, mode):
    def make():
        return gym.wrappers.TimeLimit(MaskedEnv(mask_source=mask_source), 100)

    env = make if mode is None else SyncVectorEnv([make] * 4, autoreset_mode=mode)
    assert train_small(env, eval_episodes=8).policy.network.spaces.masked


@pytest.mark.parametrize("algo", ["a2c", "ppo", "dqn"])
def test_policy_learns_best_legal_action(algo):
    policy = train_small(MaskedEnv, 8000, algo=algo, learning_rate=0.01).policy
    assert policy.act([1.0], mask=[1, 1, 0, 1]) == 3
    assert policy.act([1.0], mask=[1, 0, 1, 0]) == 2
    with pytest.raises(EnvError, match="no legal action"):
        policy.act([1.0], mask=[0, 0, 0, 0])
    with pytest.raises(EnvError, match="trained with action masks"):
        policy.act([1.0])


def test_empty_mask_before_episode_end_is_reported():
    env = partial(ToyEnv, length=9, action_masks=lambda: [False, False])
    with pytest.raises(EnvError, match=r"Env 0, at reset: the action mask leaves no legal action"):
        train_small(env)


def test_in_place_array_mutation_does_not_change_params():
    class CopyingEnv(ContinuousBanditEnv):
        length = 3

    class InPlaceEnv(CopyingEnv):
        shared = np.zeros(1, np.float32)

        def get_observation(self):
            self.shared[:] = self.t
            return self.shared

        def get_reward(self, action):
            reward = super().get_reward(action)
            action *= 0
            return reward

    assert_same_weights(train_small(CopyingEnv), train_small(InPlaceEnv))


def test_all_env_name_forms_give_identical_params():
    gym.register("SignToy-v0", "toy_envs:SignEnv")
    expected = train_small(lambda: SignEnv(length=2))
    assert expected.config.run.env == ""
    for env in (
        SignEnv,
        f"{TOY_ENVS_FILE}:SignEnv",
        "toy_envs:SignEnv",
        "toy_envs:SignToy-v0",
        "SignToy",
    ):
        run = train_small(env, env_kwargs={"length": 2})
        assert_same_weights(run, expected)
        assert PolicySource.from_argument(run).create_env_factory().make().unwrapped.length == 2
    assert_same_weights(train_small(SignEnv(length=2)), expected)


class OldStepEnv(ToyEnv):
    def step(self, action):
        return self.get_observation(), 0.0, True, {}


class OldResetEnv(ToyEnv):
    def reset(self):
        return np.zeros(1)


SINGLETON_ENV = ToyEnv()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Cartpole-v1", "Did you mean 'CartPole-v1'"),
        ("no such env!", "There is no env"),
        (f"{TOY_ENVS_FILE}:SingEnv", "Did you mean 'SignEnv'"),
        (str(TOY_ENVS_FILE), "Add the env's name"),
        ("missing.py:Env", "There is no file"),
        ("no_such_module:Env-v0", "There is no module"),
        (OldStepEnv, "old Gym API"),
        (OldResetEnv, "old Gym API"),
        (lambda: gym.wrappers.TimeLimit(OldStepEnv(), 5), "old Gym API"),
        (lambda: SINGLETON_ENV, "same env instance twice"),
        (lambda size: ToyEnv(), "missing a required argument: 'size'"),
        (42, "Cannot train on 42"),
    ],
)
def test_invalid_env_error_suggests_fix(env, message):
    with pytest.raises(EnvError, match=message):
        train(env)


def test_missing_extra_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium.envs.box2d.lunar_lander", None)
    with pytest.raises(EnvError, match=r'pip install "\.\[box2d\]"'):
        get_env_properties("LunarLander-v3")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_async_vector_env_is_used_and_left_open():
    envs = AsyncVectorEnv([CounterEnv] * 4, context="spawn")
    assert get_transitions(collect_rollout(envs, 8, 4)) == {(0, 1), (1, 2), (2, 3)}
    assert not envs.closed
    envs.close()


def test_atari_is_preprocessed_and_resets_within_the_step():
    pytest.importorskip("ale_py")
    with open_envs("ALE/SpaceInvaders-v5", {"max_num_frames_per_episode": 800}) as envs:
        assert envs.properties.spaces.observations.fields[0].image == (84, 84, 4)
        batch = envs.open_train_batch(250, 1)
        batch.reset([0])
        batch.arrays.action[:] = 1  # fire
        for t in range(250):
            batch.step(t)
        rollout = batch.get_rollout()
    (end,) = np.flatnonzero(rollout.truncated)
    assert not np.array_equal(
        rollout.next_observation.bytes[end], rollout.observation.bytes[end + 1]
    )
    assert rollout.reward.max() > 1


REGISTERING_SOURCE = """
import gymnasium as gym
from toy_envs import SignEnv

class CustomEnv(SignEnv):
    pass

gym.register("ByPath-v0", entry_point=CustomEnv)
"""


def test_id_registered_by_file_resolves_in_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(gym, "registry", gym.registry.copy())
    monkeypatch.setattr(gym.envs.registration, "registry", gym.registry)
    (file := tmp_path / "my.envs.py").write_text(REGISTERING_SOURCE)
    serial, parallel = (
        train_small(f"{file}:ByPath-v0", workers=worker_count) for worker_count in (1, 2)
    )
    assert_same_weights(serial, parallel)


def test_jax_env_from_file_trains_on_parallel_seeds():
    name = f"{ROOT / 'examples' / 'compiled_env.py'}:Homing"
    assert_same_weights(train_small(name, seeds=2).seeds[1], train_small(name, seed=1))


def test_deferred_import_loads_on_first_attribute_access(tmp_path, monkeypatch):
    (tmp_path / "heavy.py").write_text("value = 7")
    (tmp_path / "importer.py").write_text("import heavy")
    monkeypatch.syspath_prepend(tmp_path)
    with defer_imports("heavy"):
        importer = importlib.import_module("importer")
    assert "heavy" not in sys.modules
    assert importer.heavy.value == sys.modules["heavy"].value == 7
