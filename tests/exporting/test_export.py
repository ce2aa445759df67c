import re
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from steadyrl import A2C, DQN, SettingsError, SteadyError, StorageError
from steadyrl.cli import main
from steadyrl.exporting import export
from steadyrl.exporting.graph import Graph
from steadyrl.exporting.translate import RULES, translate_function
from steadyrl.numerics.statistics import RunningMoments
from steadyrl.policy.network import Architecture, Network
from steadyrl.policy.policy import Policy
from steadyrl.policy.serialization import Parameters
from steadyrl.spaces import Spaces
from steadyrl.spaces.tree import get_categories, get_leaf, list_leaves, unflatten

BATCH_SIZE = 1000
VECTOR_SPACE = Box(990, 1010, (5,))  # far from 0, so missing normalization fails
IMAGE_SPACE = Box(0, 255, (3, 18, 17), np.uint8)
MIXED_SPACE = Dict(
    stock=Box(990, 1010, (2, 2), np.float64),
    quarter=Discrete(3, start=5),
    more=Tuple([MultiDiscrete([2, 4], start=[1, -2]), MultiBinary(3), Box(0, 9, (), np.uint8)]),
)


class ConvTorso(eqx.Module):
    convolution: eqx.nn.Conv2d
    norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP

    def __init__(self, space, key):
        self.convolution = eqx.nn.Conv2d(3, 4, 3, stride=2, padding=((1, 0), (0, 2)), key=key)
        self.norm = eqx.nn.LayerNorm(64)
        self.mlp = eqx.nn.MLP(64, 8, 16, 1, jax.nn.gelu, key=key)

    def __call__(self, image):
        return self.mlp(self.norm(eqx.nn.MaxPool2d(2, 2)(self.convolution(image)).ravel()))


def sample_batch(space, rng, batch_size):
    """Return a batch of raw observations."""

    def sample_leaf(leaf):
        shape = (batch_size, *leaf.shape)
        if isinstance(leaf, Box):
            return rng.uniform(leaf.low, leaf.high, shape).astype(leaf.dtype)
        category_counts, starts = get_categories(leaf)
        values = starts + rng.integers(category_counts, size=(batch_size, len(category_counts)))
        return values.reshape(shape).astype(leaf.dtype)

    return unflatten(space, (sample_leaf(leaf) for _, leaf in list_leaves(space, "observation")))


def flatten_by_onnx_name(prefix, space, values):
    paths = [path for path, _ in list_leaves(space, prefix)]
    return {".".join([prefix, *map(str, path)]): get_leaf(values, path) for path in paths}


def make_policy(observation, action, settings=None, masked=False, torso=None):
    """Return an untrained policy with normalization, and enough parameter noise to vary actions."""
    rng, settings = np.random.default_rng(0), settings or A2C()
    network = Network(
        Spaces(observation, action, masked), Architecture.from_settings(settings), torso
    )
    params = jax.tree.map(
        lambda w: (w + rng.normal(0, len(w) ** -0.5, w.shape)).astype(np.float32),
        network.init(0, settings),
    )
    observations, moments = sample_batch(observation, rng, 50), None
    if network.normalized:
        layout = network.spaces.observations
        layout.create_writer(packed := layout.allocate(50), (50,))(..., observations)
        encoder = network.encoder
        rows = np.hstack([encoder.read_values(field, packed) for field in encoder.columns])
        moments = RunningMoments(np.float32(1), rows.mean(0), rows.var(0))
    return Policy(network, Parameters(params, moments, None, np.float32(1)))


def open_model(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def assert_same_actions(policy, outputs, actions):
    space = policy.action_space
    expected = flatten_by_onnx_name("action", space, actions)
    for (name, expected_action), (_, leaf) in zip(
        expected.items(), list_leaves(space, "action"), strict=True
    ):
        assert len(np.unique(expected_action)) > 1, (
            "constant actions would make this comparison trivial"
        )
        tolerance = 2e-4 if expected_action.dtype.kind == "f" else 0
        np.testing.assert_allclose(
            outputs[name], expected_action, rtol=0, atol=tolerance, strict=True
        )
        assert all(leaf.contains(outputs[name][row, ...]) for row in range(len(expected_action)))


CASES = {
    "discrete": (VECTOR_SPACE, Discrete(4, start=5)),
    "bounded": (VECTOR_SPACE, Box(np.float32([10, -1]), np.float32([20, 3]))),
    "unbounded": (VECTOR_SPACE, Box(np.float32([-np.inf, 0]), np.inf), A2C(activation="silu")),
    "float64": (VECTOR_SPACE, Box(-0.1, 0.1, (2,), np.float64)),
    "dict": (
        MIXED_SPACE,
        Dict(
            move=Box(-2, 2, (2,)),
            rest=Tuple([MultiDiscrete([[3], [5]], start=[[1], [-2]]), MultiBinary((3, 2))]),
            units=Box(0, 5, (2,), np.int32),
        ),
    ),
    "image": (IMAGE_SPACE, Discrete(6), A2C(hidden=(32,), activation="relu", shared=True)),
    "large image": (
        Dict(eye=Box(0, 255, (38, 41, 1), np.uint8), arm=VECTOR_SPACE),
        Box(-1, 1, (2,)),
    ),
    "dqn": (VECTOR_SPACE, Discrete(3), DQN()),
    "custom torso": (IMAGE_SPACE, Box(-1, 1, (2,)), A2C(), False, ConvTorso),
}


@pytest.mark.parametrize("case", CASES)
def test_onnxruntime_actions_match_the_policy(case, tmp_path):
    policy, space = make_policy(*CASES[case]), CASES[case][0]
    run_model = open_model(export(policy, tmp_path / "policy.onnx"))
    observations = sample_batch(space, np.random.default_rng(1), BATCH_SIZE)
    inputs = flatten_by_onnx_name("observation", space, observations)
    outputs = run_model(inputs)
    assert_same_actions(policy, outputs, policy.act(observations))
    for name, single_output in run_model(
        {name: batch[:1] for name, batch in inputs.items()}
    ).items():
        np.testing.assert_allclose(single_output, outputs[name][:1], atol=2e-4, strict=True)


@pytest.mark.parametrize("in_observation", [False, True])
def test_masked_actions_match_and_are_legal(in_observation, tmp_path):
    rng, rows = np.random.default_rng(1), np.arange(BATCH_SIZE)
    mask = rng.random((BATCH_SIZE, 8)) < 0.3
    mask[rows, rng.integers(0, 3, BATCH_SIZE)] = mask[rows, rng.integers(3, 8, BATCH_SIZE)] = True
    space = Dict(state=VECTOR_SPACE, **{"action_mask": MultiBinary(8)} if in_observation else {})
    policy = make_policy(space, MultiDiscrete([3, 5]), masked=True)
    observations = sample_batch(space, rng, BATCH_SIZE) | {"action_mask": mask.astype(np.int8)}
    inputs = flatten_by_onnx_name("observation", space, observations) | (
        {} if in_observation else {"mask": mask}
    )
    outputs = open_model(export(policy, tmp_path / "policy.onnx"))(inputs)
    assert_same_actions(policy, outputs, policy.act(observations, mask))
    assert mask[rows[:, None], outputs["action"] + [0, 3]].all()


def test_hidden_state_matches_the_policy_across_steps_and_resets(tmp_path):
    policy = make_policy(VECTOR_SPACE, Tuple([Discrete(4), Box(-3, 3, (2,))]), A2C(memory="gru"))
    run_model, rng = open_model(export(policy, tmp_path / "policy.onnx")), np.random.default_rng(1)
    hidden_state = np.zeros((50, 64), np.float32)
    for _ in range(BATCH_SIZE // 50):
        observations, done = sample_batch(VECTOR_SPACE, rng, 50), rng.random(50) < 0.1
        outputs = run_model({"observation": observations, "memory": hidden_state})
        assert_same_actions(policy, outputs, policy.act(observations))
        policy.reset(done)
        hidden_state = outputs["next_memory"] * ~done[:, None]


def test_supported_operations_match_jax():
    attention = eqx.nn.MultiheadAttention(2, 6, key=jax.random.key(0))

    def apply_operations(x):  # [4, 6]
        return [
            attention(x, x, x),
            eqx.nn.AvgPool1d(3, 2, padding=1)(x),
            eqx.nn.MaxPool1d(3, 2, padding=1)(x),
            jnp.einsum("ij,ik->kj", x, x[:, 1::2]),
            jax.nn.softplus(x) + jax.nn.elu(x) + jax.nn.gelu(x, approximate=False),
            jnp.stack(jnp.unstack(x, axis=1)[::-1], -1)[::-1, -2],
            jnp.tile(x, (2, 1)) * jnp.arange(6.0)[None],
            jnp.pad(x, [(1, 0), (0, 2)], constant_values=7).T,
            jnp.where((x > 0) & ~(x >= 1) | (x <= -1), x**3, jnp.sign(x) * jnp.floor(x)),
            jax.checkpoint(jnp.sin)(x).min(0) + x.argmin(0) + jax.lax.clamp(-0.5, x[0], 0.7),
        ]

    graph, x = Graph(), np.random.default_rng(0).normal(size=(3, 4, 6)).astype(np.float32)
    expected = jax.jit(jax.vmap(apply_operations))(x)
    operand = (graph.add_input("x", (4, 6), np.float32), (4, 6), np.float32)
    for index, value in enumerate(translate_function(graph, jax.vmap(apply_operations), [operand])):
        graph.add_output(f"y{index}", expected[index].shape[1:], np.float32, value)
    outputs = open_model(graph.build_model({}).SerializeToString())({"x": x})
    for actual, expected_output in zip(outputs.values(), expected, strict=True):
        np.testing.assert_allclose(actual, expected_output, atol=1e-5, strict=True)


def test_unsupported_operation_is_named_and_nothing_is_written(tmp_path):
    policy = make_policy(
        VECTOR_SPACE, Discrete(2), torso=lambda space, key: eqx.nn.Lambda(jnp.sort)
    )
    with pytest.raises(SteadyError, match=r"`sort`.*steadyrl\.load"):
        export(policy, tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


def test_export_rejects_an_existing_file_and_a_wrong_suffix(tmp_path):
    policy, existing = make_policy(VECTOR_SPACE, Discrete(2)), tmp_path / "existing.onnx"
    existing.write_text("mine")
    with pytest.raises(StorageError, match="never overwritten"):
        export(policy, existing)
    assert existing.read_text() == "mine"
    with pytest.raises(SettingsError, match=r"\.onnx"):
        export(policy, tmp_path / "policy.pt")


@pytest.fixture
def documented_export(tmp_path, monkeypatch, capsys):
    """Create the files that docs/deploying.md uses.

    Returns:
        The page's text, observations, the expected actions, and the export command's stdout.
    """
    page = (Path(__file__).parents[2] / "docs/deploying.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    Path("runs/a").mkdir(parents=True)
    policy = make_policy(Box(-1, 1, (4,)), Discrete(5))
    policy.save("runs/a/policy.safetensors")
    assert main(["export", "runs/a", "--out", "policy.onnx"]) == 0
    observations = sample_batch(policy.observation_space, np.random.default_rng(1), 20)
    return page, observations, policy.act(observations), capsys.readouterr().out


def run_examples(page, heading, observations):
    """Execute each Python block under `heading`, and yield its `actions` variable."""
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    for code in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
        exec(code, scope := {"observations": observations})
        yield scope["actions"]


def test_documented_command_and_onnxruntime_example(documented_export):
    page, observations, expected, stdout = documented_export
    assert f"--out policy.onnx\n{stdout}```" in page
    (actions,) = run_examples(page, "ONNX", observations)
    np.testing.assert_array_equal(actions, expected)


def test_documented_pytorch_examples(documented_export):
    torch = pytest.importorskip("torch")
    page, observations, expected, _ = documented_export
    direct, exported = run_examples(page, "From PyTorch", torch.from_numpy(observations))
    assert torch.equal(direct, torch.from_numpy(expected))
    assert torch.equal(exported, direct)


class ColumnMajorTorso(eqx.Module):
    def __init__(self, space, key):
        pass

    def __call__(self, table):
        return table.ravel(order="F")


@pytest.mark.parametrize(
    ("space", "torso"),
    [(Box(-1, 1, (2, 3)), ColumnMajorTorso), (MultiDiscrete([3000, 5], start=[9, 0]), None)],
)
def test_column_major_reshape_and_embedding_lookup_export(space, torso):
    policy = make_policy(space, Box(-9, 9, (2,)), torso=torso)
    observations = sample_batch(space, np.random.default_rng(1), 50)
    outputs = open_model(export(policy, "a.onnx"))({"observation": observations})
    assert_same_actions(policy, outputs, policy.act(observations))


def test_model_that_fails_verification_is_not_written(monkeypatch):
    monkeypatch.setitem(RULES, "tanh", RULES["logistic"])
    with pytest.raises(SteadyError, match="outputs differ from the policy's"):
        export(make_policy(VECTOR_SPACE, Discrete(2)), "a.onnx")
    assert not Path("a.onnx").exists()


def test_float32_leaves_no_float64_in_the_model():
    policy = make_policy(Box(-1, 1, (3,), np.float64), Box(-1, 1, (2,), np.float64))
    model = onnx.shape_inference.infer_shapes(onnx.load(export(policy, "a.onnx", float32=True)))
    values = [*model.graph.input, *model.graph.value_info, *model.graph.output]
    assert onnx.TensorProto.DOUBLE not in {value.type.tensor_type.elem_type for value in values}
    observations = np.float32([[0.1, -0.5, 0.9]])
    outputs = open_model("a.onnx")({"observation": observations})
    np.testing.assert_allclose(outputs["action"], policy.act(observations), atol=1e-4)
