import math
from functools import partial

import jax
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box
from helpers import train, train_small
from toy_envs import ToyEnv

import steadyrl
from steadyrl.algorithms.action_scale import LOG_STD_STEP_SCALE, adapt_actor_updates
from steadyrl.spaces.actions import ActionLayout

# Bounded on both sides, below, above, and on neither side.
MIXED_BOX = Box(np.float32([-4, 5, -np.inf, -np.inf]), np.float32([4, np.inf, -5, np.inf]))


class TargetEnv(ToyEnv):
    """The reward is 1 minus the distance to `center + spread * signal`, in units of `spread`."""

    length, center, spread = 20, 0.0, 1.0

    def get_observation(self):
        self.signal = self.np_random.uniform(-1, 1)
        return np.array([self.signal], np.float32)

    def get_reward(self, action):
        return 1 - abs((float(action[0]) - self.center) / self.spread - self.signal)


@pytest.mark.parametrize("xp", [np, jax.numpy])
def test_unbounded_actions_are_decoded_by_sinh(xp):
    samples = xp.asarray(np.float32([[0.5] * 4, [-3] * 4, [1e4] * 4]))
    expected = [
        [2, 5 + math.sinh(1.5), -5 - math.sinh(0.5), math.sinh(0.5)],
        [-4, 5, -5 - math.sinh(4), -math.sinh(3)],
        [4, 2e9, -5, 2e9],
    ]
    np.testing.assert_allclose(ActionLayout(MIXED_BOX).decode(samples), expected, rtol=1e-5)


def test_unbounded_integer_action_does_not_overflow():
    layout = ActionLayout(Box(0, np.iinfo(np.int32).max, (1,), np.int32))
    actions = layout.decode(np.float32([[-9], [0], [4], [1e9]]))[:, 0]
    np.testing.assert_allclose(actions, [0, 1, 74, 2e9], rtol=1e-5)


def test_onnx_decodes_unbounded_actions_like_the_policy():
    run = train_small(partial(TargetEnv, action_space=MIXED_BOX))
    observations = np.float32([[-1], [1]])
    session = onnxruntime.InferenceSession(steadyrl.export(run, "policy.onnx"))
    actions = session.run(None, {"observation": observations})[0]
    np.testing.assert_allclose(actions, run.policy.act(observations), atol=1e-5)
    mean = run.policy.predict(observations).mean
    np.testing.assert_allclose(actions[:, 1], 5 + np.sinh(mean[:, 1] + 1), rtol=1e-5)


def test_mean_steps_shrink_only_for_small_standard_deviations():
    actor = {"log_std": np.log(np.float32([[1, 0.01]]))}
    updates = {"head": jax.numpy.ones((2, 3)), "log_std": np.ones((1, 2)), "dense0": 7}
    gradients = {"log_std": np.float32([[0.25, -9]])}
    adapted, warming_up = (adapt_actor_updates(updates, gradients, actor, x) for x in (False, True))
    np.testing.assert_array_equal(warming_up["log_std"], updates["log_std"])
    np.testing.assert_allclose(adapted["head"], [[1, 0.1, 1]] * 2, rtol=1e-6)  # then one logit
    np.testing.assert_allclose(adapted["log_std"] / LOG_STD_STEP_SCALE, [[0.25, -1]])
    assert adapted["dense0"] == 7


@pytest.mark.learning
@pytest.mark.parametrize(
    ("low", "high", "center", "spread"), [(-100, 100, 0, 1), (0, np.inf, 5000, 2000)]
)
def test_policy_finds_the_useful_range_of_actions(low, high, center, spread):
    """The optimum is 20, and the best constant action scores 10."""
    env = partial(TargetEnv, action_space=Box(low, high, (1,)), center=center, spread=spread)
    assert train(env, 100_000, eval_episodes=20).eval_return > 18
