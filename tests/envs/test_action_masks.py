"""An action mask is either applied or rejected, and never treated as an input feature."""

import itertools
from functools import partial

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from fixture_envs import MaskedIntegerEnv, SignalEnv
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import SyncVectorEnv
from helpers import get_env_properties, train_small
from toy_envs import MaskedEnv, ToyEnv, WalkJaxEnv

import steadyrl
from steadyrl import EnvError


class JointMaskEnv(SignalEnv):
    """Two of 12 pairs are legal. The reward is the second element, minus its lower bound."""

    observation_space = Dict(action_mask=MultiBinary((3, 4)))
    action_space = Box(np.array([1, -2]), np.array([3, 1]), dtype=np.int32)

    def get_observation(self):
        self.mask = self.np_random.permutation(np.arange(12) < 2).reshape(3, 4)
        return {"action_mask": self.mask.astype(np.int8)}

    def get_reward(self, action):
        assert self.action_space.contains(action) and self.mask[*action - self.action_space.low]
        return float(action[1] + 2)


class StrictIntegerEnv(MaskedIntegerEnv):
    def get_reward(self, action):
        assert self.action_space.contains(action) and action[0] != 2
        return super().get_reward(action)


def test_masked_integer_box_is_categorical():
    policy = train_small(StrictIntegerEnv, 3200, learning_rate=0.03).policy
    for signal, expected in ((-0.8, 0), (0.8, 1)):
        prediction = policy.predict({"signal": [signal], "action_mask": [1, 1, 0]})
        assert prediction.action.tolist() == [expected] and prediction.probabilities[2] == 0


@pytest.mark.parametrize("algo", ["a2c", "dqn"])
def test_joint_mask_is_applied_in_training_act_and_onnx(algo):
    run = train_small(JointMaskEnv, algo=algo)
    masks = np.eye(12, dtype=np.int8).reshape(12, 3, 4)
    expected = [[*pair] for pair in itertools.product(range(1, 4), range(-2, 2))]
    assert steadyrl.load(run).act({"action_mask": masks}).tolist() == expected
    session = onnxruntime.InferenceSession(steadyrl.export(run, "policy.onnx"))
    assert session.run(None, {"observation.action_mask": masks})[0].tolist() == expected


@pytest.mark.parametrize("seed", range(5))
def test_joint_index_decodes_in_c_order(seed):
    rng = np.random.default_rng(seed)
    sizes, starts = rng.integers(3, 38, 4), rng.integers(-5, 5, 4)
    env = partial(
        ToyEnv, action_space=MultiDiscrete(sizes, start=starts), action_masks=lambda: np.ones(sizes)
    )
    indices = np.append(rng.integers(sizes.prod(), size=1000), sizes.prod() - 1)
    decoded = get_env_properties(env).spaces.actions.decode(np.float32(indices)[:, None])
    np.testing.assert_array_equal(decoded, np.stack(np.unravel_index(indices, sizes), 1) + starts)


class LateMaskEnv(ToyEnv):
    def step(self, action):
        return *super().step(action)[:4], {"action_mask": np.ones(2, np.int8)}


class LateMaskJaxEnv(WalkJaxEnv):
    def step(self, key, state, action):
        return *super().step(key, state, action), {"action_mask": jnp.ones(3, bool)}


class NestedMaskEnv(ToyEnv):
    observation_space = Dict(agent=Dict(action_mask=MultiBinary(2)))

    def get_observation(self):
        return {"agent": {"action_mask": np.ones(2, np.int8)}}


def make_env_with_mask(action_space, mask):
    return partial(ToyEnv, action_space=action_space, action_masks=lambda: mask)


def make_flattened_env():
    return gym.wrappers.FlattenObservation(MaskedEnv(mask_source="observation"))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (make_env_with_mask(Box(0, 1, (2,)), [1, 1]), "no discrete or bounded integer element"),
        (make_env_with_mask(MultiDiscrete([3, 4]), np.ones((4, 3))), r"shape \(3, 4\) with one"),
        (make_env_with_mask(MultiDiscrete([4, 4, 4]), np.ones((4, 3))), r"has shape \(4, 3\)"),
        (
            make_env_with_mask(Dict(a=Discrete(2), b=Box(0, 1, (1,))), {"a": [1, 1], "b": [1]}),
            r"needs shape \(2,\)",
        ),
        (LateMaskEnv, "no mask for the first action"),
        (lambda: SyncVectorEnv([LateMaskEnv] * 4, autoreset_mode="Disabled"), "no mask for the"),
        (LateMaskJaxEnv, "no mask for the first action"),
        (NestedMaskEnv, "is nested"),
        (make_flattened_env, "FlattenObservation removes"),
    ],
)
def test_inapplicable_mask_is_rejected(env, message):
    with pytest.raises(EnvError, match=message):
        train_small(env)


@pytest.mark.parametrize("env", [LateMaskEnv, make_env_with_mask(Discrete(2), [1, 1, 1])])
def test_ignore_setting_disables_mask(env):
    run = train_small(env, ignore="action_mask")
    assert run.policy.act([0.0]) in (0, 1) and steadyrl.evaluate(run, env).mean == 1


def test_action_masks_method_of_vector_env_is_applied():
    envs = SyncVectorEnv([partial(MaskedEnv, mask_source="hidden")] * 4, autoreset_mode="Disabled")
    envs.action_masks = lambda: np.array([env.mask for env in envs.envs])
    assert train_small(envs).finished  # the env raises on an illegal action
