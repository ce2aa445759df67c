import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from steadyrl.policy.encoding import Normalizer
from steadyrl.policy.network import ActorParams, Architecture, Network
from steadyrl.rollout import PackedObservation
from steadyrl.runtime.jaxpr import InferenceFunction
from steadyrl.runtime.numpy_program import NumpyProgram
from steadyrl.runtime.packed_tree import PackedTree
from steadyrl.settings import A2C, DQN, SAC
from steadyrl.spaces import Spaces

ROW_COUNT = 5
MIXED_SPACE = Dict(level=Box(-9, 9, (2, 2)), kind=Discrete(3, start=2), lamps=MultiBinary(3))


def create_act_function(settings, observation_space, action_space, masked=False):
    """Return a network's `act`, and functions that sample its params and its other arguments."""
    rng = np.random.default_rng(0)
    network = Network(
        Spaces(observation_space, action_space, masked), Architecture.from_settings(settings)
    )

    def sample_normal(*shape):
        return rng.standard_normal(shape, np.float32)

    def sample_params():
        layers = {
            name: 0.3 * sample_normal(*shape) for name, shape in network.shapes["actor"].items()
        }
        return PackedTree.pack(
            ActorParams.from_layers(layers, Normalizer(*sample_normal(2, network.encoder.size) * 4))
        )

    def sample_arguments(row_count=ROW_COUNT):
        layout = network.spaces.observations
        packed = layout.allocate(row_count)
        observation_space.seed(int(rng.integers(1000)))
        for row in range(row_count):
            layout.create_writer(packed)(row, observation_space.sample())
        if masked:
            packed.mask[...] = sample_normal(*packed.mask.shape) > -0.5
        hidden_state = sample_normal(row_count, 64) if network.recurrent else None
        return *packed, sample_normal(row_count, network.noise_width), hidden_state

    def act(actor, *arrays):
        return network.act(actor.unpack(), PackedObservation(*arrays[:3]), *arrays[3:])

    return act, sample_params, sample_arguments


@pytest.mark.parametrize(
    "case",
    [
        (A2C(), Box(-9, 9, (4,)), Discrete(3), True),
        (A2C(activation="relu", layer_norm=False), MIXED_SPACE, Box(-1, 1, (2,))),
        (A2C(activation="silu"), MIXED_SPACE, Dict(a=Box(0, 1, (1,)), b=MultiDiscrete([3, 2]))),
        (A2C(memory="gru"), Discrete(6), MultiBinary(2)),
        (A2C(), Box(0, 9, (7, 7, 3), np.uint8), Discrete(7)),
        (DQN(), Box(-9, 9, (1,)), Discrete(4)),
        (SAC(), Box(-9, 9, (3,)), Box(-2, 2, (2,))),
    ],
)
def test_numpy_program_matches_jitted_network(case):
    act, sample_params, sample_arguments = create_act_function(*case)
    inference, compiled = InferenceFunction(act, {}), jax.jit(act)
    program = inference.bind(sample_params(), *sample_arguments())
    assert isinstance(program, NumpyProgram)
    program = NumpyProgram(pickle.loads(pickle.dumps(program.graph)))  # as a worker receives it
    for _ in range(5):
        actor, arguments = sample_params(), sample_arguments()
        results = inference.rebind(program, actor)(*arguments)
        for actual, expected in zip(results, compiled(actor, *arguments), strict=True):
            assert (actual is None) == (expected is None)
            if actual is not None:
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
                np.testing.assert_allclose(actual, expected, 1e-4, 1e-4)


def test_row_output_is_bitwise_independent_of_other_rows():
    act, sample_params, sample_arguments = create_act_function(
        A2C(), Box(-9, 9, (11,)), Box(-1, 1, (3,))
    )
    floats, *others = sample_arguments()
    program = InferenceFunction(act, {}).bind(sample_params(), floats, *others)
    expected = program(floats, *others)[0].copy()
    for row in range(ROW_COUNT):
        corrupted = np.resize(np.float32([np.nan, np.inf, 3e38]), floats.shape)
        corrupted[row] = floats[row]
        np.testing.assert_array_equal(program(corrupted, *others)[0][row], expected[row])


@pytest.mark.parametrize(
    ("function", "row_count", "is_supported"),
    [
        (lambda w, x: x.T.reshape(-1)[::2], 4, True),
        (lambda w, x: x.sum(0) - jnp.where(x > 0, x @ w, 1).sum(), 4, True),
        (lambda w, x: x @ w, 500, False),
        (lambda w, x: jnp.sort(x), 4, False),
        (lambda w, x: x**3, 4, False),
        (lambda w, x: jax.lax.div((9 * x).astype(int), 2), 4, False),
        (lambda w, x: x + jax.random.normal(jax.random.key(0)), 4, False),
    ],
)
def test_unsupported_function_falls_back_to_jit(function, row_count, is_supported):
    rng = np.random.default_rng(0)
    weight, x = (rng.standard_normal((n, 32), np.float32) for n in (32, row_count))
    inference = InferenceFunction(lambda params, x: (function(params.unpack(), x),), {})
    bound = inference.bind(PackedTree.pack(0 * weight), 0 * x)
    assert isinstance(bound, NumpyProgram) == is_supported
    result = inference.rebind(bound, PackedTree.pack(weight))(x)[0]
    np.testing.assert_allclose(result, function(jnp.array(weight), jnp.array(x)), 1e-4, 1e-4)


DTYPES = (jnp.int8, jnp.uint8, jnp.int16, jnp.int32, jnp.bfloat16, jnp.float16, jnp.float32, bool)
# Each maps a [4, 4] array of any numeric dtype to another.
OPERATIONS = (
    lambda x: x + x.T,
    lambda x: x * x - x,
    lambda x: x @ x,
    lambda x: -abs(x),
    lambda x: x**2,
    lambda x: jnp.maximum(x, x[:1]),
    lambda x: jnp.where(x > x.T, x, x.sum(0, x.dtype)),
    lambda x: x + x.sum(1, x.dtype, keepdims=True),
    lambda x: x + x.argmax(0).astype(x.dtype),
    lambda x: jnp.concatenate(jnp.split(x, 2, 1)[::-1], 1),
    lambda x: jnp.pad(x[::2, 1:], [(0, 2), (0, 1)]),
    lambda x: jax.lax.broadcast_in_dim(x, (4, 2, 4), (2, 0))[:, 1],
    lambda x: jnp.tanh(x / 100),
    lambda x: jax.nn.sigmoid(x / 100),
    lambda x: jax.lax.rsqrt(1 + abs(x / 1)),
)


@pytest.mark.parametrize("dtype", DTYPES)
def test_primitives_match_xla(dtype):
    rng, supported_count = np.random.default_rng(0), 0
    for operation in OPERATIONS:
        x = 300 * rng.standard_normal((4, 4), np.float32)

        def apply_operation(_, x, operation=operation):
            cast = x.astype(dtype)
            return (operation(cast.astype(int) if dtype is bool else cast).astype(jnp.float32),)

        params = PackedTree.pack(x)
        bound = InferenceFunction(apply_operation, {}).bind(params, x)
        supported_count += isinstance(bound, NumpyProgram)
        np.testing.assert_allclose(bound(x)[0], jax.jit(apply_operation)(params, x)[0], 1e-5, 1e-5)
    assert supported_count > 10 or dtype not in (jnp.float32, bool)
