"""Behavior cloning: fits the actor to demonstrated actions by supervised learning.

A chunk is G gradient steps, each on T consecutive steps of B sequences. T is 1 unless the actor is
recurrent, in which case its hidden state carries over between the gradient steps of a chunk.
"""

import math
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from steadyrl.demonstrations.dataset import Demonstrations
from steadyrl.envs.batch import index_observation
from steadyrl.numerics.distributions import ILLEGAL_LOGIT, Distribution
from steadyrl.numerics.optimizers import (
    apply_updates,
    clip_by_norm,
    compute_global_norm,
    make_optimizer,
)
from steadyrl.numerics.statistics import RunningMoments
from steadyrl.policy.encoding import MAX_PRETRAINED_COUNT, Normalizer
from steadyrl.policy.network import Network, reset_hidden_state
from steadyrl.policy.torso import Layers
from steadyrl.rollout import PackedObservation
from steadyrl.runtime.compiler import get_cpu_options, jit
from steadyrl.settings import AlgorithmSettings

BATCH_SIZE, SEQUENCE_LENGTH = 256, 32
LEARNING_RATE, MAX_GRAD_NORM = 3e-3, 1.0
MIN_GRADIENT_STEPS, MAX_GRADIENT_STEPS = 500, 10_000
MAX_CHUNK_STEPS, MAX_CHUNK_BYTES = 50, 2**25
VALIDATION_COUNT = 8  # per fit, which keeps the parameters with the lowest held-out loss
LABEL_SMOOTHING = 0.04  # leaves each legal action some probability, so that training can try it
# The clone's exploration noise, as a fraction of the standard deviation of the labels. The
# maximum-likelihood noise of a deterministic controller would be 0.
NOISE_FRACTION = 0.25
# A nearly constant action gets this fraction of the largest standard deviation. Its own would let
# it dominate the loss, and leave it no exploration.
MIN_STD_FRACTION = 0.1


class Fit(NamedTuple):
    """How well a clone predicts the held-out actions. A value is None if it does not apply."""

    accuracy: float | None  # the fraction of steps with every discrete action right
    r_squared: float | None  # the mean over the continuous actions that vary


class _Chunk(NamedTuple):
    """Arrays are [G, T, B, ...]."""

    observation: PackedObservation
    label: Any
    done: Any


class Cloner:
    def __init__(self, network: Network, settings: AlgorithmSettings, seed: int) -> None:
        self.network, self.settings, self.rng = network, settings, np.random.default_rng(seed)
        self.init_optimizer, self.train_chunk = _get_programs(network, settings.optimizer)
        batch_bytes = BATCH_SIZE * network.spaces.observations.row_bytes
        self.chunk_steps = min(max(MAX_CHUNK_BYTES // batch_bytes, 1), MAX_CHUNK_STEPS)

    def compute_moments(self, data: Demonstrations) -> RunningMoments | None:
        """Estimate the observation statistics from as many steps as a chunk has."""
        if not self.network.normalized:
            return None
        indices = self.rng.choice(len(data.labels), self.chunk_steps * BATCH_SIZE)
        summarize = jit(partial(_summarize_observations, self.network))
        moments: RunningMoments = summarize(index_observation(data.steps.observation, indices))
        return moments

    def fit(
        self, actor: Layers, moments: RunningMoments | None, data: Demonstrations, epochs: int
    ) -> tuple[Layers, Fit]:
        """Train `actor` on `data`, and return it with exploration noise that suits the labels."""
        network, head = self.network, self.network.head
        normalizer = None if moments is None else jit(network.encoder.create_normalizer)(moments)
        train_indices, held_out_indices = data.split_indices()
        held_out = self._sample_chunk(data, held_out_indices)
        continuous_count = network.spaces.actions.continuous_count
        std = data.labels[:, :continuous_count].std(0, dtype=float).astype(np.float32)
        std = np.maximum(std, MIN_STD_FRACTION * (std.max(initial=0) or 1))
        step_count = np.clip(
            epochs * len(train_indices) / BATCH_SIZE, MIN_GRADIENT_STEPS, MAX_GRADIENT_STEPS
        )
        chunk_count = math.ceil(step_count / self.chunk_steps)
        validated_chunks = np.linspace(chunk_count, 0, VALIDATION_COUNT, endpoint=False).astype(int)
        actor = actor | {"head": actor["head"] * head.logit_scale}
        state, candidates = (actor, self.init_optimizer(actor)), []
        for index in range(chunk_count):
            rate = np.float32(LEARNING_RATE * (1 - index / chunk_count))
            chunk = self._sample_chunk(data, train_indices)
            state, _ = self.train_chunk(state, chunk, normalizer, std, rate)
            if index + 1 in validated_chunks:  # a learning rate of 0 needs no second program
                _, metrics = self.train_chunk(state, held_out, normalizer, std, np.float32(0))
                candidates.append((*jax.device_get(metrics), state[0]))
        _, accuracy, squared_error, actor = min(candidates, key=lambda candidate: candidate[0])
        actor = actor | {"head": actor["head"] / head.logit_scale}
        if continuous_count:
            max_log_std = getattr(self.settings, "log_std", 0.0)
            actor = head.replace_log_std(actor, jnp.log(NOISE_FRACTION * std).clip(max=max_log_std))
        variance = held_out.label[..., :continuous_count].var((0, 1, 2), dtype=float)
        explained = 1 - squared_error[variance > 0] / variance[variance > 0]
        return jax.device_get(actor), Fit(
            float(accuracy) if network.spaces.actions.category_counts else None,
            float(explained.mean()) if len(explained) else None,
        )

    def _sample_chunk(self, data: Demonstrations, indices: NDArray[np.intp]) -> _Chunk:
        if self.network.recurrent:
            offsets = np.arange(self.chunk_steps * SEQUENCE_LENGTH).reshape(self.chunk_steps, -1, 1)
            positions = offsets + self.rng.integers(
                len(indices), size=BATCH_SIZE // SEQUENCE_LENGTH
            )
        else:
            positions = self.rng.integers(len(indices), size=(self.chunk_steps, 1, BATCH_SIZE))
        rows, steps = indices[positions % len(indices)], data.steps
        done = steps.terminated[rows] | steps.truncated[rows]
        return _Chunk(index_observation(steps.observation, rows), data.labels[rows], done)


def _summarize_observations(network: Network, observation: PackedObservation) -> RunningMoments:
    moments = network.encoder.summarize(RunningMoments.create(network.encoder.size), observation)
    return moments._replace(count=moments.count * MAX_PRETRAINED_COUNT)


def compute_cloning_loss(
    network: Network, policy: Distribution, label: Array, label_std: Array
) -> tuple[Array, Array, Array]:
    """Return the loss, the discrete actions' accuracy, and [C] mean squared errors.

    Args:
        policy: [T, B, ...].
        label: Flat actions, [T, B, A].
        label_std: Of the continuous actions, [C], so that each counts equally in any units.
    """
    count, greedy = network.spaces.actions.continuous_count, policy.sample(None)
    mean, target = greedy[..., :count], label[..., :count]
    # A mean beyond a bound is clipped to it, so it is no error where the label is at that bound.
    has_low, has_high = network.spaces.actions.bounded
    is_clipped = (has_low & (target <= -1) & (mean < -1)) | (has_high & (target >= 1) & (mean > 1))
    squared_error = (jnp.where(is_clipped, 0.0, mean - target) ** 2).mean((0, 1))
    log_probs, is_legal = jax.nn.log_softmax(policy.logits), policy.logits > ILLEGAL_LOGIT
    log_likelihood = (1 - LABEL_SMOOTHING) * policy.gather_selected(log_probs, label)
    log_likelihood += LABEL_SMOOTHING * log_probs.mean(-1, where=is_legal).sum(-1)
    loss = (squared_error / label_std**2).sum() - log_likelihood.mean()
    return loss, (greedy[..., count:] == label[..., count:]).all(-1).mean(), squared_error


@lru_cache(maxsize=4)
def _get_programs(network: Network, optimizer_name: str) -> tuple[Any, Any]:
    optimizer = make_optimizer(optimizer_name)

    def train_chunk(
        state: tuple[Layers, Any],
        chunk: _Chunk,
        normalizer: Normalizer | None,
        std: Array,
        rate: Array,
    ) -> tuple[Any, Any]:
        """Return the new actor and optimizer state, and the means of `compute_cloning_loss`."""

        def compute_loss(actor: Layers, hidden_state: Any, batch: _Chunk) -> tuple[Array, Any]:
            inputs = network.encode_sequences(normalizer, batch.observation, batch.done)
            features, hidden_states = network.unroll(actor, inputs, hidden_state)
            policy = network.head.compute_distribution(actor, features, inputs.mask)
            metrics = compute_cloning_loss(network, policy, batch.label, std)
            hidden_state = jax.tree.map(
                lambda x: reset_hidden_state(x[-1], batch.done[-1]), hidden_states
            )
            return metrics[0], (hidden_state, metrics)

        def train_batch(carry: tuple[Any, ...], batch: _Chunk) -> tuple[tuple[Any, ...], Any]:
            actor, optimizer_state, hidden_state = carry
            gradients, (hidden_state, metrics) = jax.grad(compute_loss, has_aux=True)(
                actor, hidden_state, batch
            )
            gradients = clip_by_norm(gradients, compute_global_norm(gradients), MAX_GRAD_NORM)
            updates, optimizer_state = optimizer.update(gradients, optimizer_state)
            return (apply_updates(actor, updates, rate), optimizer_state, hidden_state), metrics

        hidden_state = network.init_hidden_state(chunk.done.shape[2])
        carry, metrics = lax.scan(train_batch, (*state, hidden_state), chunk)
        return carry[:2], [x.mean(0) for x in metrics]

    options = get_cpu_options(BATCH_SIZE * network.size)
    return jit(optimizer.init), jit(train_chunk, compiler_options=options)
