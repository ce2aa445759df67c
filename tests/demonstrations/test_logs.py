import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from steadyrl import StorageError
from steadyrl.demonstrations.logs import read_log
from steadyrl.spaces import Spaces
from steadyrl.spaces.action_encoding import convert_action
from steadyrl.spaces.actions import ActionLayout, MaskLayout

SPACES = Spaces(Box(-9, 9, (2,)), Box(0, 4, (1,)))
ROW_COUNT = 12
FRAME = pd.DataFrame(
    {
        "observation_0": np.arange(ROW_COUNT) / 4,
        "observation_1": -np.arange(ROW_COUNT) / 8,
        "action": np.arange(ROW_COUNT) % 5 * 0.75,
        "reward": np.arange(ROW_COUNT) + 0.5,
        "terminated": np.arange(ROW_COUNT) == 3,
        "truncated": np.arange(ROW_COUNT) == 7,
    }
)
CLEAN = FRAME.to_csv(index=False)
SEMICOLONS = FRAME.to_csv(index=False, sep=";", decimal=",")


def read_text(tmp_path, text, spaces=SPACES, encoding="utf-8"):
    (path := tmp_path / "log.csv").write_bytes(text.encode(encoding))
    return read_log(path, spaces)


def assert_is_frame(log):
    steps = log.steps
    np.testing.assert_array_equal(steps.observation.floats, FRAME.iloc[:, :2])
    np.testing.assert_array_equal(log.labels[:, 0], FRAME["action"] / 2 - 1)
    np.testing.assert_array_equal(steps.reward, FRAME["reward"])
    assert np.flatnonzero(steps.terminated).tolist() == [3]
    assert np.flatnonzero(~steps.valid).tolist() == [7, 11]
    assert steps.next_observation.floats[[0, 4], 0].tolist() == [0.25, 1.25]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        ("Température; März\n" + SEMICOLONS, "cp1252"),
        (CLEAN.upper().replace("\n", "\r\n"), "utf-8"),
        (CLEAN.replace("\n", "\r"), "utf-8"),
        (CLEAN.replace(",", " | "), "utf-8"),
        (CLEAN.replace(",", "   "), "utf-8"),
        (CLEAN.replace("\n", ",\n"), "utf-8"),
        ('Action log, "plant 3\n\n' + CLEAN.replace("\n", "\n\n,,,,,\n  \n"), "utf-8"),
        ("sep=;\n" + SEMICOLONS, "utf-8"),
        (FRAME.to_csv(index=False, decimal=","), "utf-8"),
        (FRAME.assign(note='a, "b"', reward_2=1).iloc[:, ::-1].to_csv(), "utf-8"),
        (CLEAN.replace("observation_1", "Obs [2]").replace("observation_0", "obs1"), "utf-8"),
        (CLEAN.replace("True", "1").replace("False", "0.0"), "utf-8"),
    ],
)
def test_text_file_as_people_save_it_gives_the_clean_result(text, encoding, tmp_path):
    assert_is_frame(read_text(tmp_path, text, encoding=encoding))


def test_other_formats_give_the_same_result(tmp_path):
    arrays = {"observations": FRAME.iloc[:, :2].to_numpy()} | dict(FRAME.iloc[:, 2:].items())
    np.savez(tmp_path / "log.npz", **arrays)
    with_lists = FRAME.iloc[:, 2:].assign(observation=[*arrays["observations"]])
    with_lists.to_parquet(tmp_path / "log.parquet")
    for source in (FRAME, arrays, with_lists, tmp_path / "log.npz", tmp_path / "log.parquet"):
        assert_is_frame(read_log(source, SPACES))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("0.5,-0.25", "0.5,"), "row 4, column 'observation_1': an empty or NaN"),
        ("Title\n\n" + CLEAN.replace("2.5,False", "inf,False"), "row 6, column 'reward': inf"),
        (CLEAN.replace("-0.25,1.5", "-0.25,4.1"), "row 4, column 'action': 4.1 is outside"),
        (CLEAN.replace("-0.25", "high"), "row 4, column 'observation_1': 'high' is not a number"),
        (SEMICOLONS.replace("-0,25", "-1.025"), "row 2, column 'observation_1': '0,0' is not a"),
        (CLEAN.replace("True,False", "2,False"), "row 5, column 'terminated': '2' is not a flag"),
        (CLEAN.replace("-0.25", "-0,25"), "row 4: there are more cells than the header's 6"),
        (SEMICOLONS.replace(";", ","), "row 2: there are more cells"),
        (CLEAN.replace("reward", "Action"), "row 1: the columns 'action' and 'Action' could both"),
        (CLEAN.replace("reward", "observation_2"), "there are 3 columns .* the env needs 2"),
        (CLEAN.replace("action", "u"), "there is no column action"),
        ("", "there is no column observation_0 to observation_1"),
        (CLEAN.splitlines()[0], "needs at least 10 rows"),
        (FRAME.assign(episode=[0, 1] * 6).to_csv(), "row 3, column 'episode': .* is interleaved"),
    ],
)
def test_invalid_log_gets_one_message_with_its_location(text, message, tmp_path):
    with pytest.raises(StorageError, match=message):
        read_text(tmp_path, text)


def test_formats_that_can_hold_code_are_refused(tmp_path):
    np.savez(tmp_path / "log.npz", observation=np.array([print] * ROW_COUNT))
    FRAME.to_pickle(tmp_path / "log.pkl")
    for name, message in (("log.npz", "allow_pickle"), ("log.pkl", r"Save it as \.csv")):
        with pytest.raises(StorageError, match=message):
            read_log(tmp_path / name, SPACES)


def test_dict_keys_masks_and_episode_ids():
    space = Dict({"x": Box(0, 9, (2,)), "x1": Discrete(3, start=1)})
    spaces = Spaces(space, Discrete(2), masked=True)
    columns = {"X 0": 1, "x_1": 2, "x1": 3, "action": 1, "action_mask_0": 0, "action_mask_1": 1}
    frame = pd.DataFrame(columns | {"episode": ["a"] * 5 + ["b"] * 7})
    log = read_log(frame, spaces)
    assert log.steps.observation.floats[0].tolist() == [1, 2, 3]
    assert np.flatnonzero(log.steps.truncated).tolist() == [4, 11] and log.transition_count == 0
    for column, value, message in (("action", 0, "forbidden by"), ("x1", 0, "outside Discrete")):
        with pytest.raises(StorageError, match=f"row 0, column '{column}': 0 is {message}"):
            read_log(frame.assign(**{column: value}), spaces)


def test_replay_rollouts_end_where_the_log_has_no_successor():
    rollouts = read_log(FRAME, SPACES).to_rollouts(count=3, length=2, num_envs=2)
    rewards, truncated = (x.reshape(6, 2).T for x in (rollouts.reward, rollouts.truncated))
    assert (rewards - 0.5).tolist() == [[0, 1, 2, 3, 4, 5], [6, 8, 9, 10, 0, 1]]
    assert truncated.astype(int).tolist() == [[0, 0, 0, 0, 0, 1], [1, 0, 0, 1, 0, 1]]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_dataset_is_read_by_id_without_running_its_env(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, observations = minari.DataCollector(gym.make("CartPole-v1")), []
    for seed in range(2):
        observation, is_done = env.reset(seed=seed)[0], False
        while not is_done:
            observations.append(observation)
            observation, _, is_done, *_ = env.step(1)
    dataset = env.create_dataset("cartpole/right-v0")
    spaces = Spaces(env.observation_space, env.action_space)
    for source in (dataset, "cartpole/right-v0", tmp_path / "cartpole/right-v0"):
        log = read_log(source, spaces)
        np.testing.assert_array_equal(log.steps.observation.floats, observations)
        assert log.steps.terminated.sum() == 2 and log.labels.all()
    metadata = tmp_path / "cartpole/right-v0/data/metadata.json"
    metadata.write_text(metadata.read_text().replace('"action_space"', '"removed"'))
    with pytest.raises(StorageError, match="would run the code"):
        read_log("cartpole/right-v0", spaces)


@pytest.mark.parametrize("mask_layout", MaskLayout)
def test_decoding_inverts_encoding(mask_layout):
    low, high = np.float32([[-3, 0, -np.inf, -np.inf, 2], [5, np.inf, 1, np.inf, 2]])
    discrete = Tuple([Discrete(3, start=-1), MultiDiscrete([2, 4]), MultiBinary(2)])
    space = Dict(real=Box(low, high), integer=Box(-2, 6, (2,), np.int8), discrete=discrete)
    space.seed(0)
    layout = ActionLayout(space, mask_layout)
    for _ in range(20):
        action = space.sample()
        converted, sample = convert_action(layout, action)
        flat = [
            gym.spaces.flatten(space, x) for x in (converted, *layout.decode_each(sample[None]))
        ]
        np.testing.assert_allclose(flat, [gym.spaces.flatten(space, action)] * 2, 1e-5, 1e-6)
