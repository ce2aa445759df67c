"""Build a policy's ONNX model by tracing its inference code, and verify it against the policy."""

import json
from functools import partial
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box
from jax import Array
from onnx import ModelProto
from onnx.reference import ReferenceEvaluator

from steadyrl.errors import SteadyError
from steadyrl.exporting import entities
from steadyrl.exporting.graph import Graph
from steadyrl.exporting.translate import translate_function
from steadyrl.policy.policy import Policy
from steadyrl.spaces import MASK_KEY
from steadyrl.spaces.observations import Field

VERIFICATION_BATCH_SIZE = 3
TOLERANCE = 2e-3  # relative to the largest absolute value of each output


def build_verified_model(policy: Policy, float32: bool) -> ModelProto:
    """Return the ONNX model, or raise `SteadyError` if its outputs differ from the policy's.

    Args:
        float32: Whether to convert float64 inputs and outputs to float32.
    """
    network, spaces, graph = policy.network, policy.network.spaces, Graph()

    def get_export_dtype(dtype: Any) -> Any:
        return np.float32 if float32 and dtype == np.float64 else dtype

    names = [_format_name("observation", field.path) for field in spaces.observations.fields]
    fields = list(zip(names, spaces.observations.fields, strict=True))
    set_sizes = entities.create_set_sizes(spaces)

    def get_shape(field: Field) -> tuple[Any, ...]:
        is_set = field.entity_set is not None
        return (set_sizes[field.entity_set or 0], *field.shape[1:]) if is_set else field.shape

    inputs: dict[str, tuple[tuple[Any, ...], Any]] = {
        name: (get_shape(field), get_export_dtype(field.space.dtype)) for name, field in fields
    }
    if spaces.has_env_mask and not any(field.path[:1] == (MASK_KEY,) for _, field in fields):
        inputs["mask"] = ((sum(entities.list_mask_sizes(spaces, set_sizes)),), np.bool_)
    if network.recurrent:
        inputs["memory"] = (network.init_hidden_state(1).shape[1:], np.float32)

    def run_policy(*arrays: Array) -> tuple[Array, Array, Array | None]:
        """Return the greedy action before decoding, the head's input and the next hidden state."""
        values, actor = dict(zip(inputs, arrays, strict=True)), policy.actor
        if set_sizes:
            by_field = {field: values[name] for name, field in fields}
            return entities.run_entity_policy(
                policy, by_field, values.get("mask"), values.get("memory")
            )
        observation = spaces.pack([values[name] for name in names], values.get("mask"))
        encoded = network.encode(actor.normalizer, observation)
        features, hidden_state = network.step(actor.layers, encoded, values.get("memory"))
        distribution = network.head.compute_distribution(actor.layers, features, observation.mask)
        return distribution.sample(None), features, hidden_state

    origins = {name: field.origin for name, field in fields if field.origin is not None}

    def add_operand(
        name: str, shape: tuple[int, ...], dtype: Any
    ) -> tuple[str, tuple[int, ...], Any]:
        value = graph.add_input(name, shape, dtype)
        if name in origins:  # subtracted before the cast to float32 loses precision
            value = graph.add_node("Sub", value, graph.add_constant(origins[name], dtype))
        return value, shape, dtype

    operands = [add_operand(name, shape, dtype) for name, (shape, dtype) in inputs.items()]
    raw_action, features, *hidden_state = translate_function(graph, run_policy, operands)
    parts = spaces.actions.parts
    # Rounding a float64 bound to float32 could put an action just outside its space.
    needs_x64 = any(isinstance(x.space, Box) and x.space.dtype != np.float32 for x in parts)
    for part in parts:
        # Runtimes lack arithmetic on narrow integer types, so only the output is cast to one.
        scalar_type = float if np.dtype(part.space.dtype).kind == "f" else int
        with jax.enable_x64(needs_x64 and not float32):
            (action,) = translate_function(
                graph,
                partial(part.decode, dtype=jax.dtypes.canonicalize_dtype(scalar_type)),
                [(raw_action, (spaces.actions.width,), np.float32)],
            )
        shape, dtype = part.space.shape or (), get_export_dtype(part.space.dtype)
        graph.add_output(_format_name("action", part.path), shape, dtype, action)
    if network.recurrent:
        graph.add_output("next_memory", *inputs["memory"], *hidden_state)
    model = graph.build_model({"spaces": json.dumps(spaces.to_json())})

    rng = np.random.default_rng(0)
    samples = dict(zip(names, _sample_observations(policy, rng), strict=True))
    samples |= {"mask": np.ones(1), "memory": rng.uniform(-1, 1, (VERIFICATION_BATCH_SIZE, 1))}
    feeds = {}
    sample_shapes = {name: field.shape for name, field in fields}
    sample_shapes["mask"] = (sum(spaces.actions.category_counts),)
    for name, (shape, dtype) in inputs.items():
        shape = sample_shapes.get(name, shape)
        sample = samples[name] + origins.get(name, 0)
        feeds[name] = np.broadcast_to(sample, (VERIFICATION_BATCH_SIZE, *shape)).astype(dtype)
    action_names = [output.name for output in graph.outputs[: len(parts)]]
    output_names = [raw_action, features, *hidden_state, *action_names]
    evaluator = ReferenceEvaluator(graph.build_model({}, retained_values=output_names))
    actual: Any = evaluator.run(output_names, feeds)
    centered_feeds = (
        feed - origins[name].astype(feed.dtype) if name in origins else feed
        for name, feed in feeds.items()
    )
    expected = jax.tree.leaves(jax.jit(run_policy)(*centered_feeds))
    # Rounding can flip an argmax between near-equal logits. So the raw actions are not compared,
    # and the expected actions are decoded from the model's.
    expected += [part.decode(actual[0], part.space.dtype) for part in parts]
    _verify_outputs(expected[1:], actual[1:])
    return model


def _verify_outputs(expected_outputs: list[Any], actual_outputs: list[Any]) -> None:
    for expected, actual in zip(expected_outputs, actual_outputs, strict=True):
        expected, actual = np.asarray(expected, float), np.asarray(actual, float)
        if not abs(expected - actual).max() <= TOLERANCE * max(abs(expected).max(), 1e-3):
            raise SteadyError(
                "The ONNX model's outputs differ from the policy's, so no file was written. "
                "Write the torso with simpler operations, or deploy with steadyrl.load."
            )


def _format_name(prefix: str, path: tuple[str | int, ...]) -> str:
    return ".".join([prefix, *map(str, path)])


def _sample_observations(policy: Policy, rng: np.random.Generator) -> list[Any]:
    """Return a small batch for each observation field, distributed roughly as in training."""
    encoder, moments = policy.network.encoder, policy.parameters.observation_moments
    batches = []
    for field in encoder.layout.fields:
        if field.categorical:
            counts, starts = encoder.layout.category_ranges[field]
            values: Any = starts + rng.integers(counts, size=(VERIFICATION_BATCH_SIZE, len(counts)))
        elif moments is not None and (columns := encoder.entity_columns.get(field)):
            mean, std = np.asarray(moments.mean)[columns], np.sqrt(moments.variance)[columns]
            values = rng.normal(mean, std, (VERIFICATION_BATCH_SIZE, field.shape[0], len(mean)))
        elif moments is not None and (columns := encoder.columns.get(field)):
            mean, std = np.asarray(moments.mean)[columns], np.sqrt(moments.variance)[columns]
            if field in encoder.pools:
                mean, std = mean.mean(), std.mean()
            values = rng.normal(mean, std, (VERIFICATION_BATCH_SIZE, field.feature_count))
        else:
            scale = 100 if field.in_bytes else 1
            values = rng.normal(size=(VERIFICATION_BATCH_SIZE, field.feature_count)) * scale
        if field.in_bytes:
            values = values.clip(0, 255)
        batches.append(values.reshape(-1, *field.shape))
    return batches
