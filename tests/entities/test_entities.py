import gymnasium as gym
import jax
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence
from helpers import get_env_properties, train_small
from toy_envs import QueueEnv, ToyEnv

import steadyrl
from steadyrl import A2C, EnvError
from steadyrl.numerics.statistics import RunningMoments
from steadyrl.policy.network import Architecture, Network
from steadyrl.policy.policy import Policy
from steadyrl.policy.serialization import Parameters
from steadyrl.spaces import Spaces
from steadyrl.spaces.actions import MaskLayout
from steadyrl.spaces.entities import Pointer
from steadyrl.spaces.entity_inference import infer_entities

OBSERVATION_SPACE = Dict(
    jobs=Box(-1, 1, (6, 2)),
    kinds=MultiDiscrete([3] * 6),
    machines=Box(-1, 1, (20,)),
    time=Box(0, 1, (1,)),
)


class LargestRowEnv(ToyEnv):
    """Selecting a row earns its first value."""

    length = 2

    def __init__(self, size=6):
        super().__init__(observation_space=Box(0, 1, (size, 2)), action_space=Discrete(size))

    def get_observation(self):
        self.rows = self.np_random.random(self.observation_space.shape, np.float32)
        return self.rows

    def get_reward(self, action):
        return self.rows[action, 0]


def create_policy(spaces, keys=(), **settings):
    """Return a policy whose random parameters are large enough to tell entities apart."""
    settings = A2C(hidden=(8, 8), **settings)
    architecture = Architecture.from_settings(settings, entities=infer_entities(spaces, keys))
    network, rng = Network(spaces, architecture), np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), network.init(0, settings))
    moments = RunningMoments(
        np.float32(1), *rng.uniform(0.5, 1, (2, network.encoder.size)).astype("f")
    )
    return Policy(network, Parameters(params, moments, None, np.float32(1)))


def sample_observation(rng, job_count=6, machine_count=20):
    return {
        "jobs": rng.uniform(-1, 1, (job_count, 2)).astype("f"),
        "kinds": rng.integers(3, size=job_count),
        "machines": rng.uniform(-1, 1, machine_count).astype("f"),
        "time": rng.random(1, "f"),
    }


@pytest.fixture(scope="module")
def policy():
    """Selects a job or one fixed option, a machine, and one of two modes."""
    spaces = Spaces(OBSERVATION_SPACE, MultiDiscrete([7, 20, 2]), masked=True)
    return create_policy(spaces, ["jobs", "kinds", "machines"])


def test_keys_of_equal_length_form_one_set_that_actions_point_at(policy):
    sets, pointers = policy.network.spaces.entities
    assert sets == ((("jobs",), ("kinds",)), (("machines",),))
    assert pointers == (Pointer(0, 0, 1), Pointer(1, 1, 0))


def test_permuting_entities_permutes_the_probabilities(policy):
    rng = np.random.default_rng(0)
    for job_count in (1, 6, 11):
        observation, mask = sample_observation(rng, job_count), rng.random(job_count + 23) < 0.8
        mask[[job_count, -1]] = True
        jobs, machines = rng.permutation(job_count), rng.permutation(20)
        orders = {"jobs": jobs, "kinds": jobs, "machines": machines, "time": [0]}
        options = np.r_[jobs, job_count, job_count + 1 + machines, -2, -1]
        expected = policy.predict(observation, mask)
        actual = policy.predict({k: x[orders[k]] for k, x in observation.items()}, mask[options])
        np.testing.assert_allclose(actual.probabilities, expected.probabilities[options], atol=1e-4)
        assert actual.value == pytest.approx(expected.value, abs=1e-4)
        assert expected.probabilities[job_count + 1 : -2].std() > 1e-3


def test_padding_changes_nothing_and_a_new_size_compiles_nothing(policy, caplog):
    rng, layout = np.random.default_rng(1), policy.network.spaces.observations
    packed = layout.allocate(1)
    for _ in range(10):
        observation, packed.mask[0] = sample_observation(rng), np.arange(29) % 3 != rng.integers(3)
        layout.create_writer(packed)(0, observation)
        unpadded = policy.act_packed(packed, 1, True)[0]
        assert policy.act(observation, packed.mask[0]).tolist() == unpadded.tolist()
    with jax.log_compiles():
        for job_count in range(1, 17):
            policy.act(sample_observation(rng, job_count, 31), np.ones(job_count + 34))
    assert "ompil" not in caplog.text


def test_onnx_model_takes_any_number_of_entities(policy):
    session = onnxruntime.InferenceSession(steadyrl.export(policy, "a.onnx"))
    rng = np.random.default_rng(2)
    for job_count, machine_count in ((6, 20), (0, 17), (13, 32)):
        observation = sample_observation(rng, job_count, machine_count)
        mask = np.arange(job_count + machine_count + 3) % 4 != 3
        mask[job_count] = True
        feeds = {f"observation.{key}": x[None] for key, x in observation.items()}
        (action,) = session.run(None, feeds | {"mask": mask[None]})
        assert action[0].tolist() == policy.act(observation, mask).tolist()


def test_joint_mask_selects_a_pair_of_entities_at_any_size():
    spaces = Spaces(OBSERVATION_SPACE, MultiDiscrete([7, 20]), True, mask_layout=MaskLayout.JOINT)
    policy, rng = create_policy(spaces, ["jobs,kinds", "machines"]), np.random.default_rng(3)
    for pair in ((2, 4), (3, 0)):  # the second takes the fixed option
        mask = np.zeros((4, 5), bool)
        mask[pair] = True
        assert tuple(policy.act(sample_observation(rng, 3, 5), mask)) == pair
    assert steadyrl.export(policy, "joint.onnx").exists()


def test_statistics_are_shared_between_entities_and_ignore_padding():
    spaces = Spaces(Sequence(Box(-9, 9, (1,))), Discrete(2))
    encoder, layout = create_policy(spaces).network.encoder, spaces.observations
    packed = layout.allocate(3)
    for index, entities in enumerate(([[1], [3]], [], [[5], [7]])):
        layout.create_writer(packed)(index, entities)
    moments = encoder.summarize(RunningMoments.create(1), packed)
    assert moments.mean.tolist() == [4] and moments.variance[0] == pytest.approx(1 + 8 / 3)


@pytest.mark.parametrize(
    ("options", "pointers"),
    [
        ({}, (Pointer(0, 0, 1),)),
        ({"has_mask": True}, (Pointer(0, 0, 1),)),
        ({"action_space": Discrete(3)}, ()),
    ],
)
def test_pointer_into_a_sequence_is_inferred(options, pointers):
    class TolerantEnv(QueueEnv):
        def get_reward(self, action):
            return 0.0

    assert get_env_properties(TolerantEnv, options).spaces.entities.pointers == pointers


def test_sequence_needs_no_flag_and_absent_entities_are_never_selected():
    run = train_small(QueueEnv, 3200, learning_rate=0.02, workers=2, memory="gru")
    policy, jobs = run.policy, [{"value": np.float32([0.1]), "is_urgent": 0}] * 9
    jobs[7] = {"value": np.float32([0.9]), "is_urgent": 0}
    assert policy.act({"jobs": jobs}) == 7
    assert policy.act({"jobs": []}) == 5  # the fixed option, at its index in training
    assert steadyrl.resume(run, steps=3232, progress=False).finished
    session = onnxruntime.InferenceSession(steadyrl.export(policy, "queue.onnx"))
    assert session.get_inputs()[0].shape == ["batch", "entities_0"]


def test_set_past_the_limit_is_refused(policy):
    with pytest.raises(
        EnvError, match=r"has \d entities, but there is room for 2. Set max_entities"
    ):
        steadyrl.evaluate(
            lambda _: 0, QueueEnv(action_space=Discrete(1), get_reward=float), max_entities=2
        )
    with pytest.raises(EnvError, match="5,000 entities, above the limit of 4,096"):
        policy.act(sample_observation(np.random.default_rng(0), 5000), np.ones(5023))


@pytest.mark.parametrize("algo", ["a2c", "dqn"])
def test_policy_is_evaluated_and_fine_tuned_on_another_size(algo):
    run = train_small(LargestRowEnv, 3200, entities="observation", algo=algo, learning_rate=0.01)
    assert steadyrl.evaluate(run, LargestRowEnv, env_kwargs={"size": 30}).mean > 2 * 0.85
    if algo == "a2c":
        tuned = train_small(LargestRowEnv, 32, env_kwargs={"size": 9}, start_from=run)
        assert tuned.policy.action_space == Discrete(9) and tuned.eval_return > 2 * 0.7


def test_check_and_doctor_suggest_entities():
    assert "add --entities observation" in " ".join(
        str(steadyrl.check(LargestRowEnv, steps=50)).split()
    )
    assert "entities" not in str(steadyrl.check(lambda: gym.make("CartPole-v1"), steps=50))
    findings = steadyrl.diagnose(train_small(LargestRowEnv, 640, learning_rate=1e-12))
    assert any(finding.command.endswith("--entities observation") for finding in findings)


@pytest.mark.parametrize(
    ("keys", "message"),
    [(["job"], "Did you mean 'jobs'"), (["jobs,machines"], r"number: \[6, 20\]")],
)
def test_invalid_keys_are_rejected(keys, message):
    with pytest.raises(EnvError, match=message):
        create_policy(Spaces(OBSERVATION_SPACE, Discrete(2)), keys)


@pytest.mark.parametrize(
    ("name", "capacities", "pointer_count"),
    [
        ("TSP-v1", (20,), 1),
        ("CVRP-v1", (21,), 1),
        ("JobShop-v0", (20,), 10),
        ("BinPack-v2", (20, 40), 2),
    ],
)
def test_jumanji_tasks_have_their_entities(name, capacities, pointer_count):
    spaces = get_env_properties(f"jumanji:{name}").spaces
    assert (spaces.observations.capacities, len(spaces.entities.pointers)) == (
        capacities,
        pointer_count,
    )


def test_jumanji_task_is_trained_compiled():
    run = train_small("jumanji:Knapsack-v1", 64)
    assert run.summary["backend"] == "compiled" and 10 < run.summary["random_return"] < 15
