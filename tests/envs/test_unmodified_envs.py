"""Training without editing the env: wrappers, ignored observation keys and text observations."""

import pickle
import re
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Dict, Sequence, Text
from gymnasium.vector import SyncVectorEnv
from helpers import FAST_COMPILE_SETTINGS, ROOT, assert_same_weights, to_flags, train_small
from simulators import CueEnv

import steadyrl
from steadyrl import EnvError
from steadyrl.cli import main


class DoubleReward(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class InstructionEnv(CueEnv):
    """The two instructions differ only in word order."""

    observation_space = Text(30)
    instructions = ("Put the café before the BALL!", "Put the ball before the café!")

    def get_observation(self):
        return self.instructions[int(self.x[0] > 0)]


class ExtraKeysEnv(CueEnv):
    observation_space = Dict(
        x=CueEnv.observation_space, more=Dict(log=Sequence(Text(3)), x=CueEnv.observation_space)
    )

    def get_observation(self):
        return {"x": self.x, "more": {"log": (), "x": self.x}}


def test_wrappers_apply_in_order_in_workers_and_in_every_later_command():
    arguments = [
        "--wrapper",
        "TimeLimit(max_episode_steps=4)",
        "--wrapper",
        f"{__file__}:DoubleReward",
    ]
    arguments += [
        "--steps",
        "256",
        "--out",
        "run",
        "--workers",
        "2",
        *to_flags(**FAST_COMPILE_SETTINGS),
    ]
    assert main(["train", "CartPole-v1", *arguments]) == 0
    run = steadyrl.resume("run", steps=512, progress=False)
    assert run.summary["backend"] == "gymnasium" and set(run.episodes()["return"]) == {8}
    assert steadyrl.evaluate(run).mean == 8 == steadyrl.record(run, "a.gif").evaluation.mean
    assert train_small(None, config="run/config.toml").eval_return == 8


def test_unnamed_wrapper_must_be_passed_again():
    time_limit_wrapper = partial(gym.wrappers.TimeLimit, max_episode_steps=3)
    run = train_small("CartPole-v1", wrappers=time_limit_wrapper)
    with pytest.raises(EnvError, match="wrappers="):
        steadyrl.evaluate(run)
    assert (
        steadyrl.resume(run, wrappers=[time_limit_wrapper], steps=512, progress=False).eval_return
        == 3
    )


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("TimeLimt", "Did you mean 'TimeLimit'"),
        ("TimeLimit", "max_episode_steps"),
        ("TimeLimit(5)", r"Name\(key=value\)"),
        ("gymnasium.wrappers:Nothing", "no wrapper"),
        ("NormalizeObservation", "steadyrl normalizes"),
    ],
)
def test_invalid_wrapper_error_names_cause(wrapper, message):
    with pytest.raises(EnvError, match=message):
        train_small("CartPole-v1", wrappers=wrapper)


def test_ignored_key_accepts_any_space_and_is_stored_in_policy():
    with pytest.raises(EnvError, match=r"--ignore more\.log"):
        train_small(ExtraKeysEnv)
    with pytest.raises(EnvError, match="Did you mean 'more'"):
        train_small(ExtraKeysEnv, ignore="moer")
    policy = train_small(ExtraKeysEnv, ignore=["more.log", "x"]).policy
    assert policy.observation_space == Dict(more=Dict(x=CueEnv.observation_space))
    assert policy.act(ExtraKeysEnv().reset()[0]) in (0, 1)
    assert steadyrl.evaluate(policy, ExtraKeysEnv).lengths[0] == 20
    assert steadyrl.check(ExtraKeysEnv, ignore="more", steps=50).ok


def test_text_observation_works_in_workers_and_pickled_policy():
    serial, parallel = (
        train_small(f"{__file__}:InstructionEnv", workers=worker_count) for worker_count in (1, 2)
    )
    assert_same_weights(serial, parallel)
    unpickled = pickle.loads(pickle.dumps(parallel.policy))
    np.testing.assert_array_equal(
        *(
            policy.predict(InstructionEnv.instructions).probabilities
            for policy in (unpickled, serial.policy)
        )
    )


@pytest.mark.parametrize("env", [InstructionEnv, lambda: SyncVectorEnv([InstructionEnv] * 4)])
def test_text_policy_learns_and_matches_documented_onnx_encoding(env):
    run = train_small(env, 3000, learning_rate=0.02)
    policy = steadyrl.load(run)
    assert run.eval_return == 20 and [
        policy.act(instruction) for instruction in InstructionEnv.instructions
    ] == [0, 1]
    assert policy.act([*InstructionEnv.instructions, ""])[:2].tolist() == [0, 1]
    with pytest.raises(EnvError, match="its space says text"):
        policy.act(3)
    page, namespace = (ROOT / "docs/deploying.md").read_text(), {}
    exec(re.search(r"```python\n([^`]*def word_counts[^`]*)```", page)[1], namespace)
    counts = np.stack(
        [namespace["word_counts"](instruction) for instruction in InstructionEnv.instructions]
    )
    np.testing.assert_array_equal(
        counts[0], steadyrl.spaces.text.count_words(InstructionEnv.instructions[0])
    )
    session = onnxruntime.InferenceSession(steadyrl.export(run, "policy.onnx"))
    assert session.run(None, {"observation": counts})[0].tolist() == [0, 1]
