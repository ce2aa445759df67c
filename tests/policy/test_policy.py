import copy
import json
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import read_tensors, train, train_small
from safetensors.numpy import save_file
from toy_envs import Catalogue, ContinuousBanditEnv, SignEnv

import steadyrl
from steadyrl import EnvError, StorageError
from steadyrl.policy.layers import Convolution
from steadyrl.storage import load_tensors


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(partial(SignEnv, shift=1000.0), 4000, out=tmp_path_factory.mktemp("policy"))


def test_policy_file_acts_identically_in_new_process(run):
    Path("alone.safetensors").write_bytes((run.path / "policy.safetensors").read_bytes())
    code = "import steadyrl; print(steadyrl.load('alone.safetensors').act([[999.0], [1001.0]]))"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=90
    )
    assert result.stdout.strip() == "[0 1]"


def test_evaluation_does_not_update_normalization_statistics(run):
    policy = steadyrl.load(run.path)
    before = policy.predict([1000.1]).probabilities
    steadyrl.evaluate(policy, partial(SignEnv, shift=-5.0))
    np.testing.assert_array_equal(policy.predict([1000.1]).probabilities, before)


def test_batched_prediction_matches_single_predictions(run):
    observations = np.linspace(998, 1002, 7)[:, None]
    batched = run.policy.predict(observations)
    assert batched.action.tolist() == [run.policy.act(row) for row in observations]
    np.testing.assert_allclose(
        batched.value, [run.policy.predict(x).value for x in observations], rtol=1e-4
    )
    np.testing.assert_allclose(batched.probabilities.sum(1), 1, rtol=1e-6)


def test_sampled_actions_follow_the_probabilities(run):
    run.policy.reset(seed=0)
    sampled = run.policy.act(np.full((20_000, 1), 1000.0), deterministic=False)
    assert sampled.mean() == pytest.approx(run.policy.predict([1000.0]).probabilities[1], abs=0.015)


def test_reset_clears_hidden_state_of_selected_rows_only():
    policy = train_small(ContinuousBanditEnv, memory="gru").policy
    first = policy.act(np.ones((2, 1)))
    policy.reset([True, False])
    second = policy.act(np.ones((2, 1)))
    assert second[0] == first[0] != second[1]
    with pytest.raises(EnvError, match=r"policy\.reset"):
        policy.act(np.ones((3, 1)))


@pytest.mark.parametrize(
    ("observation", "message"),
    [([np.nan], "is nan"), ([1.0, 2.0], "has shape"), ("a", "not an array")],
)
def test_invalid_observation_raises_descriptive_error(run, observation, message):
    with pytest.raises(EnvError, match=message):
        run.policy.act(observation)


class SideEffectPickle:
    def __reduce__(self):
        return Path.touch, (Path("executed"),)


def test_load_rejects_foreign_truncated_and_newer_files_without_executing_them(run):
    file_bytes = (run.path / "policy.safetensors").read_bytes()
    _, header = load_tensors(run.path / "policy.safetensors", "policy")
    Path("pickle").write_bytes(pickle.dumps(SideEffectPickle()))
    Path("truncated").write_bytes(file_bytes[:-10])
    Path("empty").touch()
    save_file({"x": np.zeros(1)}, "foreign")
    save_file({"x": np.zeros(1)}, "header_only", {"steadyrl": json.dumps(header)})
    save_file(read_tensors(run), "newer", {"steadyrl": json.dumps(header | {"format": 99})})
    expected = dict.fromkeys(
        ["pickle", "truncated", "empty", "foreign", "header_only"], "not a valid steadyrl"
    )
    expected |= {"newer": "Upgrade steadyrl", "missing": "Cannot read", ".": "Cannot read"}
    for name, message in (
        expected | {run.path / "checkpoint.safetensors": "is a checkpoint"}
    ).items():
        with pytest.raises(StorageError, match=message):
            steadyrl.load(name)
    assert not Path("executed").exists()


@pytest.mark.parametrize("conv", [Convolution(8, 4, 5), Convolution(4, 2, 5), Convolution(3, 1, 5)])
def test_im2col_convolution_matches_lax_convolution(conv):
    rng, block_kernel = np.random.default_rng(0), conv.kernel // conv.stride
    image, layer = rng.normal(size=(2, 20, 24, 3)), rng.normal(size=(conv.kernel**2 * 3 + 1, 5))
    blocks = layer[:-1].reshape(block_kernel, block_kernel, conv.stride, conv.stride, 3, 5)
    kernel = blocks.swapaxes(1, 2).reshape(conv.kernel, conv.kernel, 3, 5)
    expected = jax.lax.conv_general_dilated(
        image, kernel, (conv.stride,) * 2, "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    np.testing.assert_allclose(conv(layer, image), expected + layer[-1], atol=1e-4)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copied_and_pickled_policies_match_original(run, clone):
    run.policy.act([999.0])
    cloned = clone(run.policy)
    assert [cloned.act([observation]) for observation in (999.0, 1001.0, 999.0)] == [0, 1, 0]
    recurrent = train_small(ContinuousBanditEnv, memory="gru").policy
    recurrent.act([1.0])
    cloned = clone(recurrent)
    assert cloned.act([0.5], deterministic=False) == recurrent.act([0.5], deterministic=False)


def test_threads_can_share_a_policy(run):
    def collect_actions(observation):
        return {policy.act([observation]) for _ in range(3000)}

    policy = run.policy
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(collect_actions, [999.0, 1001.0] * 2)) == [{0}, {1}] * 2


@pytest.mark.parametrize(
    "space_fields", [{"shape": [200_000_000]}, {"type": "MultiBinary", "shape": [20_000, 10_000]}]
)
def test_load_rejects_huge_space_in_header_before_allocating(run, space_fields):
    _, header = load_tensors(run.path / "policy.safetensors", "policy")
    header["spaces"]["observation"] |= space_fields
    save_file(read_tensors(run), "huge", {"steadyrl": json.dumps(header)})
    tracemalloc.start()
    with pytest.raises(StorageError, match="declares a space"):
        steadyrl.load("huge")
    assert tracemalloc.get_traced_memory()[1] < 10**7
    tracemalloc.stop()


def test_large_discrete_observation_is_embedded_and_oversized_one_is_rejected():
    run = train_small(partial(Catalogue, 100_000), 3200, learning_rate=0.03, eval_episodes=20)
    assert run.eval_return == 1 and read_tensors(run)["params/actor/dense0"].shape == (17, 16)
    with pytest.raises(EnvError, match=r"observation is too large: Discrete\(1000000000\)"):
        train_small(partial(Catalogue, 10**9))
