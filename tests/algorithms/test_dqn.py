from functools import partial

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    collect_rollout,
    create_context,
    get_env_properties,
    read_tensors,
    train,
    train_small,
)
from toy_envs import ArgmaxEnv, Corner, CounterEnv

from steadyrl import DQN, SettingsError, resume
from steadyrl.algorithms import replay_buffer
from steadyrl.algorithms.dqn import DQNAlgorithm
from steadyrl.policy.network import Architecture, Network


def create_algorithm(env, steps, **overrides):
    """Create a DQN with Q(s, a) = 10 + s for both actions, its state, and a rollout."""
    defaults = {"hidden": (), "gamma": 0.9, "dueling": False, "normalize_observations": False}
    settings = DQN(
        **defaults, num_envs=1, rollout=steps, buffer=2 * steps, optimizer="sgd", **overrides
    )
    network = Network(get_env_properties(env).spaces, Architecture.from_settings(settings))
    algorithm, rollout = DQNAlgorithm(network, settings, lambda x: x), collect_rollout(env, steps)
    params = network.init(0, settings)
    params["actor"]["head"] = jnp.array([[1.0, 1], [10, 10]])
    return algorithm, algorithm.init(params, rollout), rollout


def compute_targets_by_observation(algorithm, train_state, buffer, inserted_count):
    newest_index, filled_count = replay_buffer.get_cursor(
        buffer, algorithm.settings.rollout, inserted_count
    )
    uniform = np.random.default_rng(0).random((64, 2), np.float32)
    batch = replay_buffer.sample(
        buffer, uniform, newest_index, filled_count, 3, 0.9, create_context().reward_transform
    )
    pairs = zip(
        batch.observation.floats[:, 0],
        algorithm.compute_targets(train_state, batch, create_context()),
        strict=True,
    )
    return sorted({(int(observation), round(float(target), 3)) for observation, target in pairs})


@pytest.mark.parametrize(
    ("terminates", "expected"),
    [(False, [(0, 12.187), (1, 12.43), (2, 12.7)]), (True, [(0, 2.71), (1, 1.9), (2, 1)])],
)
def test_three_step_targets_match_expected_values_on_counter_env(terminates, expected):
    algorithm, train_state, rollout = create_algorithm(lambda: CounterEnv(terminates=terminates), 6)
    buffer = train_state.per_env
    for inserted_count in range(3):  # one rollout more than the capacity
        buffer = replay_buffer.insert(buffer, rollout, inserted_count)
    assert compute_targets_by_observation(algorithm, train_state, buffer, 3) == expected


def test_n_step_returns_stop_at_newest_step_and_at_resume():
    algorithm, train_state, rollout = create_algorithm(CounterEnv, 2)
    buffer = replay_buffer.insert(train_state.per_env, rollout, 0)
    expected = [(0, 11.62), (1, 11.8)]
    assert compute_targets_by_observation(algorithm, train_state, buffer, 1) == expected
    buffer = algorithm.truncate_episodes(train_state._replace(per_env=buffer), 1).per_env
    assert (
        compute_targets_by_observation(
            algorithm, train_state, replay_buffer.insert(buffer, rollout, 1), 2
        )
        == expected
    )


def test_target_network_sync_interval_approximates_target_every():
    algorithm, train_state, rollout = create_algorithm(
        CounterEnv, 10, target_every=501, learning_starts=0
    )
    update, sync_steps = jax.jit(algorithm.update), []
    for update_count in range(160):
        train_state, _ = update(
            train_state, rollout, create_context(update_count=jnp.int32(update_count))
        )
        if np.array_equal(
            train_state.params["actor"]["head"], train_state.state.target["actor"]["head"]
        ):
            sync_steps.append(10 * (update_count + 1))
    assert sync_steps == [500, 1000, 1500]


@pytest.mark.parametrize("dueling", [False, True])
def test_shift_value_bias_shifts_all_q_values_equally(dueling):
    settings = DQN(dueling=dueling, hidden=())
    network = Network(get_env_properties(CounterEnv).spaces, Architecture.from_settings(settings))
    params, features = jax.tree.map(jnp.asarray, network.init(0, settings)), jnp.ones((3, 1))
    shifted = network.head.compute_value(network.head.shift_value_bias(params, 7), features)
    np.testing.assert_allclose(shifted - network.head.compute_value(params, features), 7, rtol=1e-6)


def test_value_bias_update_clips_td_error_like_huber_loss():
    algorithm, train_state, rollout = create_algorithm(
        CounterEnv, 6, learning_starts=0, learning_rate=1e-12
    )
    rollout = rollout._replace(reward=1000 * rollout.reward)
    updated, _ = jax.jit(algorithm.update)(train_state, rollout, create_context())
    np.testing.assert_allclose(updated.params["actor"]["head"][-1], 10 + DQN.level_rate)


@pytest.mark.learning
def test_dqn_learns_small_action_gap_with_large_values():
    """Values near 50 far exceed the action gap. A random policy returns 5, and the optimum 8."""
    run = train(ArgmaxEnv, 40_000, algo="dqn", eval_episodes=50)
    assert run.eval_return > 7.5


def make_frame_stack_env(length):
    return gym.wrappers.FrameStackObservation(
        gym.wrappers.TimeLimit(NonTerminatingCorner(), length), 4
    )


class NonTerminatingCorner(Corner):
    def step(self, action):
        return *super().step(action)[:2], False, False, {}


def test_replay_buffer_deduplicates_frames_and_resumes():
    run = train_small(partial(make_frame_stack_env, 50), 64, algo="dqn", buffer=4000)
    tensors = read_tensors(run, "checkpoint.safetensors")
    stored_bytes = sum(x.nbytes for name, x in tensors.items() if "per_env/algorithm" in name)
    assert run.config.algorithm.frames == 4 and 1 < stored_bytes / (4000 * 16 * 16 * 3) < 1.25
    assert (
        resume(run, env=partial(make_frame_stack_env, 50), steps=128, progress=False).steps == 128
    )
    with pytest.raises(SettingsError, match="frames must divide the 768 bytes"):
        train_small(Corner, algo="dqn", frames=5)


@pytest.mark.parametrize(
    ("length", "frames", "stored_count"), [(40, 4, 48), (2, 4, 28), (40, 1, 48), (40, 2, 34)]
)
def test_frame_buffer_returns_exact_images_of_stored_steps(length, frames, stored_count):
    """Short episodes or a wrong stack depth reduce the stored step count, but corrupt no image."""
    full_rollout = collect_rollout(partial(make_frame_stack_env, length), 120, 2)
    rollouts = [jax.tree.map(lambda x, t=t: x[t : t + 4], full_rollout) for t in range(0, 120, 4)]
    plain_buffer, deduplicated_buffer = (
        replay_buffer.create(rollouts[0], 12, depth) for depth in (0, frames)
    )
    insert = jax.jit(replay_buffer.insert)
    for inserted_count, rollout in enumerate(rollouts):
        plain_buffer, deduplicated_buffer = (
            insert(plain_buffer, rollout, inserted_count),
            insert(deduplicated_buffer, rollout, inserted_count),
        )
    assert (
        deduplicated_buffer.frame_buffer.contains(deduplicated_buffer.observation.bytes)
        .sum(1)
        .tolist()
        == [stored_count] * 2
    )
    uniform = np.random.default_rng(0).random((500, 2), np.float32)
    newest_index, filled_count = replay_buffer.get_cursor(plain_buffer, 4, 30)
    actual, expected = (
        replay_buffer.sample(
            buffer, uniform, newest_index, count, 3, 0.9, create_context().reward_transform
        )
        for buffer, count in ((deduplicated_buffer, filled_count), (plain_buffer, stored_count))
    )
    np.testing.assert_equal(*jax.device_get((actual, expected)))


def test_dqn_rejects_continuous_actions_and_suggests_alternatives():
    with pytest.raises(SettingsError, match="--algo a2c or --algo sac"):
        train_small("Pendulum-v1", algo="dqn")


@pytest.mark.parametrize(
    ("double", "mask", "next_value"),
    [(True, None, 20), (False, None, 30), (True, [False, True], 30)],
)
def test_double_dqn_evaluates_online_argmax_with_target_network(double, mask, next_value):
    algorithm, train_state, rollout = create_algorithm(CounterEnv, 1, double=double)
    online, target = (
        train_state.params | {"actor": {"head": jnp.array([[0.0, 0], values])}}
        for values in ([5, 1], [20, 30])
    )
    observation = jax.tree.map(lambda x: x[0], rollout.observation)._replace(
        mask=None if mask is None else jnp.array([mask])
    )
    batch = replay_buffer.Transitions(
        observation, None, jnp.ones(1), jnp.full(1, 0.5), observation, None
    )
    train_state = train_state._replace(
        params=online, state=train_state.state._replace(target=target)
    )
    assert algorithm.compute_targets(train_state, batch, create_context()) == pytest.approx(
        [1 + 0.5 * next_value]
    )
