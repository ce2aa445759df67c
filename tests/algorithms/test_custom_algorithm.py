import numpy as np
import onnxruntime
import pytest
from custom_algorithm import Bandit, BanditAlgorithm
from helpers import assert_same_weights, train_small
from toy_envs import SignEnv, WalkJaxEnv

import steadyrl
from steadyrl.algorithms import ALGORITHM_CLASSES, register
from steadyrl.policy.heads import HEADS
from steadyrl.settings import ALGORITHMS, PRESETS


@pytest.fixture(autouse=True)
def register_bandit_algorithm():
    register(BanditAlgorithm)
    yield
    del ALGORITHM_CLASSES["bandit"], ALGORITHMS["bandit"], PRESETS["default"]["bandit"]
    HEADS.pop("costs", None)


def test_custom_algorithm_trains_resumes_and_exports():
    run = train_small(SignEnv, 3200, algo=Bandit(temperature=2), learning_rate=0.02, progress=True)
    steadyrl.resume(run.path, steps=6400)
    losses = run.metrics()["reward_loss"]
    assert losses[-1] < losses[0] / 2 and run.policy.act([[-1.0], [1.0]]).tolist() == [0, 1]
    session = onnxruntime.InferenceSession(steadyrl.export(run, "a.onnx"))
    assert session.run(None, {"observation": np.float32([[-1], [1]])})[0].tolist() == [0, 1]
    del HEADS["costs"]
    with pytest.raises(steadyrl.StorageError, match="Register its algorithm"):
        steadyrl.load(run)


@pytest.mark.slow
def test_custom_algorithm_runs_on_jax_env_with_multiple_seeds():
    group = train_small(WalkJaxEnv, algo="bandit", seeds=2)
    assert_same_weights(group.seeds[1], train_small(WalkJaxEnv, algo="bandit", seed=1))
