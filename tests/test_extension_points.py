"""Extensions that are defined outside the package."""

from dataclasses import dataclass
from typing import ClassVar

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import SyncVectorEnv
from helpers import read_tensors, train_small

import steadyrl
from steadyrl import algorithms
from steadyrl.algorithms.a2c import A2CAlgorithm
from steadyrl.algorithms.reward_stage import RewardStage, StageState
from steadyrl.envs.adapters import ADAPTERS, EnvAdapter, EnvKind, register_adapter
from steadyrl.settings import ALGORITHMS, PRESETS
from steadyrl.settings.schema import setting


class WearEnv(gym.Env):
    """Action 1 earns 1 and reports a wear of 2. `bonus` is added to either action's reward."""

    observation_space = Dict({"noise": Box(-1, 1, (2,)), "bonus": Box(-1, 1, (1,))})
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.values = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return {"noise": self.values[:2], "bonus": self.values[2:]}, {}

    def step(self, action):
        observation = {"noise": self.values[:2], "bonus": self.values[2:]}
        return observation, float(action + self.values[2]), True, False, {"wear": 2.0 * action}


class WearJaxEnv:
    observation_space, action_space = WearEnv.observation_space, WearEnv.action_space

    def reset(self, key):
        return jnp.zeros(()), {"noise": jnp.zeros(2), "bonus": jnp.zeros(1)}

    def step(self, key, state, action):
        return *self.reset(key), 1.0 * action, True, False, {"wear": 2.0 * action}


class WearPenalty(RewardStage):
    """Subtracts the wear from the reward, and counts its own updates."""

    name, metric_names = "wear", ("stage_updates",)

    def init(self, num_envs):
        return StageState(replicated=jnp.zeros(()))

    def update(self, state, batch):
        batch = batch.map_rollouts(lambda x: x._replace(reward=x.reward - x.extras["wear"]))
        count = state.replicated + 1
        return StageState(count), batch, {"stage_updates": count}


@dataclass(frozen=True, kw_only=True)
class ExtendedA2C(steadyrl.A2C):
    name: ClassVar = "extended"

    critic_only: list[str] = setting([], "keys that only the critic reads", is_list=True)
    wear_as_loss: bool = setting(False, "penalize wear by an auxiliary loss, not a reward stage")


class ExtendedAlgorithm(A2CAlgorithm):
    settings_class = ExtendedA2C

    @classmethod
    def get_info_keys(cls, settings):
        return ("wear",)

    def create_reward_stages(self, collectives):
        stages = super().create_reward_stages(collectives)
        return stages if self.settings.wear_as_loss else [WearPenalty(), *stages]

    @property
    def auxiliary_losses(self):
        def compute_wear_loss(inputs):
            log_prob = inputs.policy.log_prob(inputs.extras["wear"][..., None] / 2)
            return 100 * (log_prob * inputs.extras["wear"]).mean()

        return super().auxiliary_losses + (
            [compute_wear_loss] if self.settings.wear_as_loss else []
        )


@pytest.fixture(autouse=True)
def register_algorithm():
    algorithms.register(ExtendedAlgorithm)
    yield
    for registry in (algorithms.ALGORITHM_CLASSES, ALGORITHMS, PRESETS["default"]):
        del registry["extended"]


def create_observation(bonus):
    return {"noise": np.zeros(2, np.float32), "bonus": np.array([bonus], np.float32)}


def test_env_adapter_makes_another_librarys_env_trainable():
    class Simulation:
        """Has neither Gymnasium's methods nor spaces."""

    adapter = EnvAdapter(
        EnvKind.SINGLE,
        matches=lambda env: isinstance(env, Simulation),
        adapt=lambda simulation: WearEnv(),
        prefix="simulation",
        create_factory=lambda task, kwargs: Simulation,
    )
    with pytest.raises(steadyrl.EnvError, match="Cannot train on"):
        train_small(Simulation)
    register_adapter(adapter)
    try:
        run = train_small("simulation:Wear", 3200)
    finally:
        ADAPTERS.remove(adapter)
    assert run.policy.act(create_observation(0)) == 1


@pytest.mark.parametrize(
    "env",
    [WearEnv, WearJaxEnv, lambda: SyncVectorEnv([WearEnv] * 4)],
    ids=["host", "jax", "vector"],
)
def test_reward_stage_reads_extras_and_its_state_is_checkpointed(env):
    run = train_small(env, 3200, algo="extended", log_every=32)
    assert run.policy.act(create_observation(0)) == 0  # the env's own reward prefers 1
    run = steadyrl.resume(run, env=env, steps=3232, progress=False)
    assert run.metrics()["stage_updates"][-1] == 101


def test_auxiliary_loss_reads_extras():
    run = train_small(WearEnv, 3200, algo="extended", wear_as_loss=True)
    assert run.policy.act(create_observation(0)) == 0


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_critic_reads_a_key_that_the_actor_does_not(memory):
    algo = ExtendedA2C(critic_only=("bonus",))
    run = train_small(WearEnv, 6400, algo=algo, memory=memory, learning_rate=0.01)
    tensors = read_tensors(run)
    input_counts = [len(tensors[f"params/{name}/dense0"]) - 1 for name in ("actor", "critic")]
    assert input_counts == [2, 3]
    low, high = (steadyrl.load(run).predict(create_observation(bonus)) for bonus in (-0.5, 0.5))
    np.testing.assert_array_equal(low.probabilities, high.probabilities)
    assert high.value - low.value == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"critic_only": ("typo",)}, r"Its keys are \['bonus', 'noise'\]"),
        ({"critic_only": ("bonus", "noise")}, "but not all"),
        ({"critic_only": ("bonus",), "shared": True}, "needs a separate critic network"),
    ],
)
def test_invalid_critic_only_keys_are_rejected(settings, message):
    with pytest.raises(steadyrl.SettingsError, match=message):
        train_small(WearEnv, algo=ExtendedA2C(**settings))
