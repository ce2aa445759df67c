import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from helpers import assert_same_weights, read_tensors, train_small
from toy_envs import RecallEnv, SignEnv, ToyEnv

import steadyrl
from steadyrl import EnvError, SettingsError
from steadyrl.demonstrations import cloning
from steadyrl.settings import TaskShape, merge_settings

SMALL = {"demonstration_steps": 500}


def predict_sign(observation):
    return int(observation[0] > 0)


def balance(observation):
    return int(observation[2] + 0.5 * observation[3] > 0)


class TrackingEnv(SignEnv):
    action_space = Box(-5, 5, (1,))

    def get_reward(self, action):
        return -abs(action[0] - self.signal)


class MixedEnv(SignEnv):
    """The signal's sign selects the second or third action. The first is never legal."""

    action_space = Dict({"size": Box(0, np.inf, (1,)), "side": Discrete(3)})

    def action_masks(self):
        return np.array([False, True, True])

    def get_reward(self, action):
        return (action["side"] == 1 + (self.signal > 0)) - abs(action["size"][0] - 30) / 30


def create_log(act, count=500):
    observation = np.random.default_rng(0).normal(size=count)
    log = {"observation": observation, "action": act(observation), "reward": 1.0}
    return pd.DataFrame(log | {"terminated": np.arange(count) % 4 == 3})


def test_zero_steps_only_clone_and_the_run_can_be_extended_without_the_log(tmp_path):
    create_log(lambda x: x > 0).to_csv(path := tmp_path / "log.csv")
    path.write_text(path.read_text().replace("True", "1").replace("False", "0"))
    run = train_small(SignEnv, 0, demonstrations=path, eval_episodes=50)
    assert run.steps == 0 and run.eval_return > 3.8
    clone = run.summary["clone"]
    assert clone["steps"] == 500 and clone["accuracy"] > 0.95 and clone["r_squared"] is None
    path.unlink()
    run = steadyrl.resume(run, steps=320, progress=False)
    assert run.eval_return > 3.8 and run.summary["clone"] == clone
    coefficients = run.metrics()["imitation_coef"]
    assert coefficients[0] == 1 and coefficients[-1] < 0.01


def test_held_out_accuracy_exposes_labels_that_cannot_be_predicted():
    log = create_log(lambda x: np.random.default_rng(1).integers(2, size=len(x)))
    assert train_small(SignEnv, 0, demonstrations=log).summary["clone"]["accuracy"] < 0.7


def test_controller_is_cloned_for_mixed_masked_actions():
    def act(observation, mask):
        return {"size": 30, "side": mask.argmax() + predict_sign(observation)}

    run = train_small(MixedEnv, 64, demonstrations=act, algo="ppo", eval_episodes=20, **SMALL)
    assert run.eval_return > 3.7


def test_controller_is_queried_in_states_that_only_the_clone_reaches():
    seen = set()

    class LastActionEnv(ToyEnv):
        length, last_action = 4, 0

        def get_observation(self):
            return np.float32([self.last_action])

        def get_reward(self, action):
            self.last_action = action
            return 0.0

    def take_action_0(observation):
        seen.add(observation[0])
        return 0

    train_small(LastActionEnv, 0, demonstrations=take_action_0, demonstration_steps=1000)
    assert seen == {0, 1}


def test_recurrent_clone_remembers(monkeypatch):
    monkeypatch.setattr(cloning, "MIN_GRADIENT_STEPS", 100)
    cue = np.random.default_rng(0).integers(2, size=(100, 1))
    log = {"observation": (2 * cue - 1) * [1, 0, 0], "action": cue * [1, 1, 1]}
    log = {name: x.ravel() for name, x in log.items()} | {"episode": np.arange(300) // 3}
    run = train_small(RecallEnv, 64, demonstrations=log, memory="gru", eval_episodes=30)
    assert run.eval_return == 1


@pytest.mark.parametrize(
    ("algo", "env", "demonstrations", "min_return"),
    [("dqn", SignEnv, predict_sign, 3.7), ("sac", TrackingEnv, create_log(lambda x: x), -0.5)],
)
def test_off_policy_run_starts_with_a_clone_and_a_filled_buffer(
    algo, env, demonstrations, min_return
):
    settings = {"algo": algo, "learning_starts": 0, "eval_episodes": 20} | SMALL
    run = train_small(env, 96, demonstrations=demonstrations, **settings)
    assert run.eval_return > min_return and run.config.algorithm.prefill == 500
    terminated = read_tensors(run, "checkpoint.safetensors")["learner/per_env/algorithm/terminated"]
    assert terminated.sum() == (500 // 32 * 32 + 96) / 4


def test_resume_is_exact_in_each_phase():
    class InterruptingController:
        call_count = 0

        def act(self, observation):
            self.call_count += 1
            if self.call_count == 300:
                raise KeyboardInterrupt
            return balance(observation)

    settings = {"log_every": 32, "imitation_steps": 640} | SMALL
    expected = train_small("CartPole-v1", 1280, demonstrations=balance, **settings)
    with pytest.raises(KeyboardInterrupt):
        train_small(
            "CartPole-v1", 1280, demonstrations=InterruptingController(), out="run", **settings
        )
    # The critic's warm-up ends at 64 steps, and the imitation loss at 640.
    for steps, arguments in ((32, {"demonstrations": balance}), (320, {}), (640, {})):
        with steadyrl.Trainer.resume("run", progress=False, **arguments) as trainer:
            trainer.advance(steps)
    assert_same_weights(expected, steadyrl.resume("run", progress=False))


def test_poor_demonstrator_does_not_limit_the_final_score():
    log = create_log(lambda x: (x < 0).astype(int))
    run = train_small(SignEnv, 16_000, demonstrations=log, learning_rate=0.02, eval_episodes=50)
    assert run.metrics()["episode_return"][0] < 0.5 and run.eval_return > 3.7


def test_saved_config_gets_the_imitation_defaults_only_with_demonstrations(tmp_path):
    def resolve_from(config, **settings):
        (path := tmp_path / "config.toml").write_text(config.as_toml())
        return merge_settings(path, **settings).resolve(TaskShape(4, 0, 0))

    plain = merge_settings().resolve(TaskShape(4, 0, 0))
    cloning_config = resolve_from(plain, demonstrations="log.csv")
    assert (cloning_config.algorithm.imitation_coef, cloning_config.algorithm.horizon_warm_up) == (
        1,
        0,
    )
    assert resolve_from(cloning_config, demonstrations="").as_dict() == plain.as_dict()


def test_failed_cloning_leaves_the_directory_usable():
    with pytest.raises(EnvError, match="The controller <lambda> returned 7"):
        train_small(SignEnv, 32, demonstrations=lambda _: 7, out="run")
    with pytest.raises(SettingsError, match="steps must be at least 1 without demonstrations"):
        train_small(SignEnv, 0, out="run")
    assert train_small(SignEnv, 32, out="run").finished
