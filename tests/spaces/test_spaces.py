import json
import math
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import assert_same_weights, collect_rollout, train, train_small
from toy_envs import AnySpaceEnv, Corner, SignEnv, ToyEnv

import steadyrl
from steadyrl.spaces import Spaces


def sample_space(rng, depth=2):
    shape = tuple(rng.integers(1, 4, rng.integers(1, 3)).tolist())
    kind = rng.integers(7 if depth else 5) if depth < 2 else rng.integers(5, 7)
    if kind == 0:
        return Discrete(int(rng.integers(1, 6)), start=int(rng.integers(-5, 6)))
    if kind == 1:
        return MultiDiscrete(rng.integers(1, 5, shape), start=rng.integers(-3, 4, shape))
    if kind == 2:
        return MultiBinary(shape)
    if kind == 3:
        return Box(3, int(rng.integers(4, 200)), shape, rng.choice([np.uint8, np.int32, np.int64]))
    if kind == 4:
        dtype = rng.choice([np.float32, np.float64])
        low = np.where(rng.random(shape) < 0.3, -np.inf, rng.normal(size=shape) - 5)
        high = np.where(rng.random(shape) < 0.3, np.inf, rng.normal(size=shape) + 5)
        return Box(low.astype(dtype), high.astype(dtype), dtype=dtype)
    children = [sample_space(rng, depth - 1) for _ in range(rng.integers(1, 4))]
    return Tuple(children) if kind == 5 else Dict(list(zip("zyx", children, strict=False)))


@pytest.mark.parametrize("seed", range(100))
def test_samples_decode_to_valid_actions_and_spaces_round_trip_through_json(seed):
    rng = np.random.default_rng(seed)
    original = Spaces(sample_space(rng), sample_space(rng))
    sample = original.actions.sample_uniform(rng, None, 8)
    sample[:, : original.actions.continuous_count] *= 3  # well outside the bounds
    assert all(map(original.actions.space.contains, original.actions.decode_each(sample)))
    restored = Spaces.from_json(json.loads(json.dumps(original.to_json())))
    assert restored.actions.space == original.actions.space
    assert restored.observations.space == original.observations.space


@pytest.mark.parametrize("seed", range(4))
def test_random_nested_spaces_train_and_act(seed):
    rng = np.random.default_rng(seed)
    observation_space, action_space = sample_space(rng), sample_space(rng)
    env = partial(AnySpaceEnv, observation_space=observation_space, action_space=action_space)
    run = train_small(env, 96, algo=["a2c", "ppo"][seed % 2], memory=["none", "gru"][seed // 2])
    policy = steadyrl.load(run.path)
    observation_space.seed(seed)
    for _ in range(20):
        assert action_space.contains(policy.act(observation_space.sample(), deterministic=False))


@pytest.mark.parametrize("algo", ["a2c", "dqn"])
def test_discrete_spaces_keep_their_start(algo):
    space = Discrete(3, start=5)
    env = partial(AnySpaceEnv, observation_space=space, action_space=space)
    policy = train_small(env, algo=algo).policy
    actions = {policy.act(observation, deterministic=False) for observation in [5, 6, 7] * 20}
    assert actions <= {5, 6, 7}
    with pytest.raises(steadyrl.EnvError, match=r"is 0, outside Discrete\(3, start=5\)"):
        policy.act(0)


def test_multi_binary_has_its_shape_and_starts_uniform():
    run = train_small(partial(AnySpaceEnv, action_space=MultiBinary((3, 2))), 32)
    action = run.policy.act([0.0])
    assert (action.shape, action.dtype) == ((3, 2), np.int8)
    assert run.metrics()["entropy"][0] == pytest.approx(6 * math.log(2), abs=0.01)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Graph(Discrete(2), None),
        Dict(a=spaces.Sequence(spaces.Sequence(Discrete(2)))),
        spaces.OneOf([Discrete(2)]),
    ],
)
def test_unsupported_space_error_names_the_space_type(space):
    with pytest.raises(steadyrl.EnvError, match=r"has a (Graph|Sequence|OneOf) space"):
        train(partial(ToyEnv, observation_space=space))


@pytest.mark.parametrize("convert", [list, np.float64, np.int64, np.uint8, lambda x: float(x[0])])
def test_observations_and_rewards_of_other_types_are_converted(convert):
    class LooselyTypedEnv(ToyEnv):
        def get_observation(self):
            return convert(super().get_observation())

        def get_reward(self, action):
            return np.array([2.0])

    rollout = collect_rollout(partial(LooselyTypedEnv, length=3), 3)
    assert rollout.next_observation.floats.ravel().tolist() == [1, 2, 3]
    assert rollout.reward.ravel().tolist() == [2, 2, 2]


def test_fractional_observation_in_uint8_space_is_rejected():
    env = partial(
        ToyEnv,
        observation_space=Box(0, 255, (1,), np.uint8),
        get_observation=lambda: np.array([0.5]),
    )
    with pytest.raises(steadyrl.EnvError, match="values that are not uint8"):
        collect_rollout(env, 1)


def test_training_is_independent_of_dict_key_order():
    class DictObservationEnv(SignEnv):
        def __init__(self, order):
            super().__init__(order=order)
            self.observation_space = Dict([(key, SignEnv.observation_space) for key in order])

        def get_observation(self):
            values = {"a": super().get_observation(), "b": np.array([self.t], np.float32)}
            return {key: values[key] for key in (self.order if self.t % 2 else self.order[::-1])}

    assert_same_weights(
        train_small(partial(DictObservationEnv, "ab")),
        train_small(partial(DictObservationEnv, "ba")),
    )


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((84, 84, 3), np.uint8, (84, 84, 3)),
        ((4, 84, 84), np.uint8, (84, 84, 4)),
        ((3, 60, 80), np.float32, (60, 80, 3)),
        ((210, 160, 3), np.uint8, (210, 160, 3)),
        ((10, 10, 12), np.uint8, (10, 10, 12)),
        ((4, 64, 48, 3), np.uint8, (64, 48, 12)),
        ((4, 3, 64, 48), np.uint8, (64, 48, 12)),
        ((64, 64), np.uint8, (64, 64, 1)),
        ((64, 64), np.float32, None),
        ((2, 3, 4), np.float32, None),
    ],
)
def test_image_shape_is_inferred_from_shape_and_dtype(shape, dtype, expected):
    assert Spaces(Box(0, 1, shape, dtype), Discrete(2)).observations.fields[0].image == expected


@pytest.mark.learning
@pytest.mark.parametrize("shape", [(16, 16, 3), (3, 16, 16)])
def test_policy_learns_from_image_observations(shape):
    assert train(partial(Corner, shape), 6000, eval_episodes=40).eval_return == 1
