"""Envs from other libraries. gymnax pins older JAX and Gymnasium, so they need their own venv.

A test is skipped if its library is missing, except under `--libraries`.
"""

import importlib
import re

import gymnasium as gym
import numpy as np
import pytest
from helpers import ROOT, collect_rollout, count_life_losses, run_cli, train, train_small
from simulators import CueEnv

import steadyrl
from steadyrl import EnvError
from steadyrl.envs.manager import open_envs

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def import_library(request):
    return importlib.import_module if request.config.getoption("libraries") else pytest.importorskip


def test_envpool_trains_by_name_and_by_instance(import_library):
    envpool = import_library("envpool")
    for env in ("envpool:CartPole-v1", envpool.make_gymnasium("CartPole-v1", num_envs=4)):
        episodes = train_small(env, 640).episodes()
        assert len(episodes["return"]) > 5
        np.testing.assert_array_equal(episodes["return"], episodes["length"])


def test_gymnax_run_shards_over_devices(import_library):
    import_library("gymnax")
    result = run_cli("train", "gymnax:CartPole-v1", "--steps", 256, "--devices", 2)
    assert result.returncode == 0, result.stderr


def test_envpool_reset_applies_each_seed(import_library):
    import_library("envpool")
    with open_envs("envpool:CartPole-v1") as envs:
        batch, initial_observations = envs.open_train_batch(1, 1), []
        for seed in (10, 20, 10):
            batch.reset([seed])
            initial_observations.append(batch.observations[0].floats.tolist())
    assert initial_observations[0] == initial_observations[2] != initial_observations[1]


def test_envpool_returns_cover_full_games(import_library):
    import_library("envpool")
    assert count_life_losses("envpool:Breakout-v5") == 5


def test_snake_final_observation_may_be_outside_its_space(import_library):
    import_library("envpool")
    with open_envs("envpool:Jumanji/Snake-v1") as envs:
        batch, out_of_space_count = envs.open_train_batch(500, 8), 0
        batch.reset([0])
        field = next(x for x in batch.spaces.observations.fields if x.path == ("step_count",))
        for _ in range(9):
            for t in range(500):
                batch.arrays.action[t] = t % 4  # move in a circle until the time limit
                batch.step(t)
            out_of_space_count += (field.read(batch.get_rollout().next_observation) == 4000).sum()
            batch.start_next_rollout(500)
    assert out_of_space_count > 0
    assert train_small("envpool:Jumanji/Snake-v1", eval_max_steps=50).finished


def test_gymnax_uses_compiled_backend_and_truncates_at_time_limit(import_library):
    import_library("gymnax")
    run = train_small("gymnax:Pendulum-v1", 1600)
    assert run.summary["backend"] == "compiled"
    assert set(run.episodes()["length"]) == {run.summary["eval_length"]} == {200}
    rollout = collect_rollout("gymnax:Pendulum-v1", 200)
    assert (rollout.truncated.sum(), rollout.terminated.sum()) == (1, 0)


def make_gymnax_wrapper(gymnax, function):
    """Pendulum, inside a wrapper that maps each step's observation and reward by `function`."""
    from gymnax.wrappers.purerl import GymnaxWrapper

    class Wrapper(GymnaxWrapper):
        def step(self, key, state, action, params=None):
            observation, state, reward, *rest = self._env.step(key, state, action, params)
            observation, reward = function(observation, reward)
            return observation, state, reward, *rest

    env, params = gymnax.make("Pendulum-v1")
    return Wrapper(env), params.replace(max_steps_in_episode=5)


def test_gymnax_wrapper_is_applied_in_training_and_evaluation(import_library):
    run = train_small(make_gymnax_wrapper(import_library("gymnax"), lambda x, reward: (x, 100.0)))
    assert set(run.episodes()["return"]) == {run.eval_return} == {500}


def test_gymnax_sticky_actions_are_applied(import_library):
    env, params = import_library("gymnax").make("CartPole-v1")
    sticky = import_library("gymnax.wrappers.purerl").StickyActionWrapper(env, 1.0)
    assert steadyrl.check((sticky, params), steps=500).random_return < 11  # it only pushes left


@pytest.mark.parametrize("offset", [0.0, 100.0])
def test_gymnax_final_observation_is_used_only_if_consistent_with_wrappers(import_library, offset):
    env = make_gymnax_wrapper(import_library("gymnax"), lambda x, reward: (x + offset, reward))
    rollout = collect_rollout(env, 5)
    previous, final = rollout.observation.floats[4], rollout.next_observation.floats[4]
    assert rollout.truncated[4] and np.array_equal(previous, final) == bool(offset)
    np.testing.assert_allclose(final, previous, atol=1.1)  # not the next episode's first


@pytest.mark.parametrize("task", ["JobShop-v0", "BinPack-v2", "Play2048-v1"])
def test_envpool_masks_are_applied(import_library, task):
    import_library("envpool")
    result = steadyrl.check(f"envpool:{task}", steps=300)
    assert result.ok and "with masks" in str(result) and "length always 1." not in str(result)
    assert train_small(f"envpool:{task}", 64, eval_max_steps=30).summary["eval_length"] > 3


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_envpool_same_step_resets_lose_no_step(import_library, is_wrapped):
    task = "Craftax-Classic-Symbolic-AutoReset-v1"
    pool = import_library("envpool").make_gymnasium(task, num_envs=1, max_episode_steps=4)
    rollout = collect_rollout(gym.vector.VectorWrapper(pool) if is_wrapped else pool, 12)
    assert rollout.valid is None
    assert np.flatnonzero(rollout.episode_completed).tolist() == [3, 7, 11]


def test_envpool_with_seed_list_gives_distinct_episodes(import_library):
    pool = import_library("envpool").make_gymnasium("Pendulum-v1", num_envs=2, seed=[1, 2])
    policy = train_small("envpool:Pendulum-v1", 32).policy
    assert len(set(steadyrl.evaluate(policy, pool, episodes=6).returns)) == 6


@pytest.mark.parametrize("wrapper", ["FlattenObservation", "ClipAction"])
def test_envpool_accepts_gymnasium_wrappers(import_library, wrapper):
    import_library("envpool")
    assert steadyrl.check("envpool:Pendulum-v1", wrappers=wrapper, steps=500).random_return < -500


@pytest.mark.parametrize(
    ("task", "kwargs", "message"),
    [
        ("TicTacToe-v1", {}, "multi-agent"),
        ("Pong-v5", {"reward_clip": True}, "reward_clip is on"),
        ("CartPole-v1", {"max_episode_step": 5}, "Did you mean 'max_episode_steps'"),
    ],
)
def test_unsupported_envpool_task_reports_cause(import_library, task, kwargs, message):
    import_library("envpool")
    with pytest.raises(EnvError, match=message):
        steadyrl.check(f"envpool:{task}", env_kwargs=kwargs)


def test_dataframe_in_env_kwargs_trains(import_library):
    def make_env(prices):
        return CueEnv(reward_scale=0, bonus=float(prices["close"].sum()))

    prices = import_library("pandas").DataFrame({"close": [1.0, 2.0]})
    assert train_small(make_env, env_kwargs={"prices": prices}).eval_return == 60


def test_unregistered_id_error_suggests_installed_package(import_library):
    import_library("minigrid")
    result = run_cli("check", "MiniGrid-DoorKey-5x5-v0")
    assert "'minigrid:MiniGrid-DoorKey-5x5-v0'" in result.stderr


def test_minigrid_is_solved_without_wrappers(import_library):
    import_library("minigrid")
    run = train("minigrid:MiniGrid-DoorKey-5x5-v0", 30_000, eval_episodes=20)
    assert run.eval_return > 0.9 > 0.2 > run.summary["random_return"]


@pytest.mark.parametrize(
    ("script", "required_library", "expected_output"),
    [
        ("trading.py", "gym_anytrading", "the account was multiplied by"),
        ("curriculum.py", "minigrid", "Success rate in the largest rooms"),
    ],
)
def test_examples_run_with_reduced_steps(
    import_library, script, required_library, expected_output, capsys
):
    import_library(required_library)
    source = (ROOT / "examples" / script).read_text()
    assert "200_000" in source
    exec(source.replace("200_000", "2_000"), {"__name__": "__main__"})
    assert expected_output in capsys.readouterr().out.splitlines()[-1]


def test_pandas_row_with_timestamp_is_rejected(import_library):
    pandas = import_library("pandas")
    row = pandas.Series({"day": pandas.Timestamp("2020-01-01"), "price": 1.0})
    with pytest.raises(EnvError, match=r"holds Timestamp.*not a number"):
        train_small(lambda: CueEnv(get_observation=lambda: row))


def test_multi_agent_env_is_rejected_and_documented_adapter_works(import_library):
    pettingzoo, supersuit = import_library("pettingzoo"), import_library("supersuit")

    class CueParallelEnv(pettingzoo.ParallelEnv):
        """Each agent is rewarded for repeating the cue."""

        possible_agents, metadata, render_mode = ["red", "blue"], {}, None

        def observation_space(self, agent):
            return gym.spaces.Discrete(2)

        action_space = observation_space

        def broadcast(self, value):
            return dict.fromkeys(self.possible_agents, value)

        def reset(self, seed=None, options=None):
            self.agents, self.cue = self.possible_agents, np.random.default_rng(seed).integers(2)
            return self.broadcast(self.cue), self.broadcast({})

        def step(self, actions):
            rewards = {agent: float(action == self.cue) for agent, action in actions.items()}
            return (
                self.broadcast(0),
                rewards,
                self.broadcast(True),
                self.broadcast(False),
                self.broadcast({}),
            )

    for env in (
        CueParallelEnv,
        CueParallelEnv(),
        supersuit.pettingzoo_env_to_vec_env_v1(CueParallelEnv()),
    ):
        with pytest.raises(EnvError, match="multi-agent"):
            train_small(env)
    page = (ROOT / "docs/environments.md").read_text()
    exec(re.search(r"(class OneAgent.*?)```", page, re.S)[1], scope := {"gym": gym})
    run = train_small(lambda: scope["OneAgent"](CueParallelEnv(), "red"), 3200, learning_rate=0.03)
    assert [run.policy.act(cue) for cue in (0, 1)] == [0, 1]
