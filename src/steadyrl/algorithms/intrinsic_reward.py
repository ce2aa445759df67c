"""A count-based intrinsic reward, active only while all episodes have the same return.

States are hashed by random projection (Tang et al., 2017). The first visit to a hash in an episode
earns 1 / sqrt(total visit count).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from steadyrl.algorithms.reward_stage import Collectives, RewardBatch, RewardStage, StageState
from steadyrl.numerics.statistics import RunningMoments, zeros
from steadyrl.policy.encoding import CLIP, RESOLUTION, Encoder, Normalizer
from steadyrl.rollout import MetricDict, PackedObservation, Rollout

PROJECTION_COUNT = 16
BIN_WIDTH = 0.5  # in standard deviations
HASH_TABLE_SIZE = 2**16
HISTORY_LENGTH = 512  # steps of an episode that are searched for earlier visits
BONUS_GAMMA = 0.99  # used only to normalize the bonus
RECENT_EPISODES = 32
ANNEAL_FRACTION = 0.8  # of the total steps; the rest trains on the extrinsic reward alone
GATE_THRESHOLD = 0.25  # no bonus while `uninformative_fraction` is below this


class VisitCounts(NamedTuple):
    """The intrinsic reward's state that is replicated on all devices."""

    min_return: Array  # [], the lowest return so far
    uninformative_fraction: Array  # [], fraction of recent returns equal to `min_return` or 0
    episode_count: Array  # [], completed episodes, capped at RECENT_EPISODES
    state_moments: RunningMoments  # [F], of states
    hash_moments: RunningMoments  # [F], `state_moments` when the hash function was last rebuilt
    is_varying: Array  # [F], 1 for a feature that has changed within a step
    counts: Array  # [HASH_TABLE_SIZE]
    returns: RunningMoments  # [1], of the discounted bonus


class EpisodeVisits(NamedTuple):
    """The intrinsic reward's per-env state."""

    hashes: Array  # [N, HISTORY_LENGTH] uint32, oldest first
    discounted: Array  # [N], discounted sum of the episode's bonuses


class CountBonus(RewardStage):
    """Adds the bonus, in standard deviations of its own return, times `coefficient`."""

    name, metric_names = "intrinsic_reward", ("curiosity",)

    def __init__(self, encoder: Encoder, collectives: Collectives, coefficient: float) -> None:
        self.encoder, self.collectives, self.coefficient = encoder, collectives, coefficient
        sizes = {field: int(np.prod(shape)) for field, shape in encoder.shapes.items()}
        self.is_categorical = np.repeat([field.categorical for field in sizes], [*sizes.values()])

    def init(self, num_envs: int) -> StageState:
        moments = RunningMoments.create(len(self.is_categorical))
        is_varying = zeros(len(self.is_categorical))
        visit_counts = VisitCounts(
            min_return=zeros() + jnp.inf,
            uninformative_fraction=zeros(),
            episode_count=zeros(),
            state_moments=moments,
            hash_moments=moments,
            is_varying=is_varying,
            counts=zeros(HASH_TABLE_SIZE),
            returns=RunningMoments.create(1),
        )
        hashes = jnp.zeros((num_envs, HISTORY_LENGTH), jnp.uint32)
        return StageState(visit_counts, EpisodeVisits(hashes, zeros(num_envs)))

    def update(
        self, state: StageState, batch: RewardBatch
    ) -> tuple[StageState, RewardBatch, MetricDict]:
        assert batch.episodes
        (visit_counts, episode_visits), rollout = state, batch.rollout
        has_fixed_offset = batch.statistics.has_terminated > 0 if batch.statistics else True
        null_return = jnp.where(has_fixed_offset, 0.0, jnp.nan)
        visit_counts = self.update_bonus_gate(
            visit_counts, batch.global_rollout, batch.episodes.total, null_return
        )
        episode_length = self.collectives.get_local_shard(batch.episodes.length, 1)
        anneal_scale = jnp.maximum(1 - (1 - batch.progress_remaining) / ANNEAL_FRACTION, 0.0)
        gate = (visit_counts.uninformative_fraction - GATE_THRESHOLD) / (1 - GATE_THRESHOLD)
        weight = jnp.maximum(gate, 0.0) * anneal_scale

        def run_iteration(
            iteration: Array, carry: tuple[VisitCounts, EpisodeVisits, Array]
        ) -> tuple[VisitCounts, EpisodeVisits, Array]:
            # The barrier stops XLA from hoisting work out of the loop, where it would always run.
            return self.compute_bonus(
                *carry[:2], *lax.optimization_barrier((iteration, rollout, episode_length))[1:]
            )

        # A loop of 0 or 1 iterations. Unlike `lax.cond`, it does not copy unchanged operands.
        initial_carry = (visit_counts, episode_visits, jnp.zeros_like(rollout.reward))
        visit_counts, episode_visits, bonus = lax.fori_loop(
            0, (weight > 0).astype(jnp.int32), run_iteration, initial_carry
        )
        bonus = self.coefficient * weight * bonus
        batch = batch._replace(bonus=bonus if batch.bonus is None else batch.bonus + bonus)
        return StageState(visit_counts, episode_visits), batch, {"curiosity": weight}

    def update_bonus_gate(
        self,
        visit_counts: VisitCounts,
        rollout: Rollout,
        episode_returns: Array,
        null_return: Array,
    ) -> VisitCounts:
        """Update the running fraction of episodes whose return is uninformative.

        Until an episode has ended, the reward is uninformative if it is equal at every step.

        Args:
            rollout: Rewards and done flags of all devices, [T, N].
            episode_returns: Undiscounted return of each episode up to each step, [T, N].
            null_return: Return of an episode without any reward: 0, or NaN if the rewards' offset
                is arbitrary.
        """
        done, reward = rollout.episode_completed, rollout.reward
        is_uninformative = done & (
            (episode_returns == visit_counts.min_return) | (episode_returns == null_return)
        )
        done_count, uninformative_count = done.sum(dtype=float), is_uninformative.sum(dtype=float)
        extremes = [(-episode_returns, done), (reward, rollout.valid), (-reward, rollout.valid)]
        negated_min_return, max_reward, negated_min_reward = (
            x.max(where=where, initial=-jnp.inf) for x, where in extremes
        )
        episode_count = jnp.minimum(visit_counts.episode_count + done_count, RECENT_EPISODES)
        fraction = visit_counts.uninformative_fraction
        fraction += (uninformative_count - done_count * fraction) / jnp.maximum(
            episode_count, done_count
        )
        return visit_counts._replace(
            min_return=jnp.minimum(visit_counts.min_return, -negated_min_return),
            uninformative_fraction=jnp.where(
                visit_counts.episode_count > 0, fraction, max_reward == -negated_min_reward
            ),
            episode_count=episode_count,
        )

    def compute_bonus(
        self,
        visit_counts: VisitCounts,
        episode_visits: EpisodeVisits,
        rollout: Rollout,
        episode_length: Array,
    ) -> tuple[VisitCounts, EpisodeVisits, Array]:
        # A terminal observation may be invalid, and reaching it should earn no bonus.
        is_counted = ~rollout.terminated
        states = jnp.where(
            is_counted.reshape(-1, 1), self._flatten_states(rollout.next_observation), 0.0
        )
        # Ignore features that no step changes, such as a task description: they would make visited
        # states look novel.
        changed = (states != self._flatten_states(rollout.observation)) & is_counted.reshape(-1, 1)
        batch_moments, has_changed = self.collectives.all_gather(
            (visit_counts.state_moments.summarize(states, is_counted.ravel()), changed.any(0))
        )
        state_moments = visit_counts.state_moments.combine(batch_moments.reduce_stacked())
        is_varying = jnp.maximum(visit_counts.is_varying, has_changed.any(0))
        # Rebuilding the hash function makes every state look novel, so it happens only when the
        # sample count doubles.
        should_rebuild = state_moments.count >= 2 * visit_counts.hash_moments.count
        hash_moments = jax.tree.map(
            lambda new, old: jnp.where(should_rebuild, new, old),
            state_moments,
            visit_counts.hash_moments,
        )
        hashes = self.hash_states(states, hash_moments, is_varying).reshape(is_counted.shape)
        counts = jnp.where(should_rebuild, 0.0, visit_counts.counts)
        all_buckets, increments = self.collectives.all_gather(
            (hashes % HASH_TABLE_SIZE, is_counted.astype(float))
        )
        counts = counts.at[all_buckets].add(increments)

        hash_history = jnp.concatenate([episode_visits.hashes, hashes.T], 1)
        is_first_visit = is_counted & find_first_visits(hash_history, episode_length)
        bonus = jnp.where(is_first_visit, lax.rsqrt(counts[hashes % HASH_TABLE_SIZE]), 0.0)

        def accumulate_bonus(previous: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            total = BONUS_GAMMA * previous + step[0]
            return jnp.where(step[1], 0.0, total), total

        discounted, history = lax.scan(
            accumulate_bonus, episode_visits.discounted, (bonus, rollout.done)
        )
        returns = visit_counts.returns.combine(
            self.collectives.all_gather(
                visit_counts.returns.summarize(history.reshape(-1, 1))
            ).reduce_stacked()
        )
        visit_counts = visit_counts._replace(
            state_moments=state_moments,
            hash_moments=hash_moments,
            is_varying=is_varying,
            counts=counts,
            returns=returns,
        )
        episode_visits = EpisodeVisits(hash_history[:, -HISTORY_LENGTH:], discounted)
        return visit_counts, episode_visits, bonus * returns.compute_inverse_std(0.1)[0]

    def hash_states(self, states: Array, hash_moments: RunningMoments, is_varying: Array) -> Array:
        """Map [B, F] states to [B] locality-sensitive hashes.

        A feature that varies for the first time saturates at `CLIP`, so its state gets a new hash.
        """
        normalizer = Normalizer(
            hash_moments.mean[None], hash_moments.compute_inverse_std(RESOLUTION)[None]
        )
        standardized = ((states - normalizer.mean) * normalizer.inverse_std).clip(-CLIP, CLIP)
        standardized *= lax.rsqrt(
            jnp.maximum(((hash_moments.variance > 0) * is_varying).sum(), 1.0)
        )
        rng = np.random.default_rng(0)
        directions = rng.standard_normal((len(self.is_categorical), PROJECTION_COUNT), np.float32)
        projections = (
            jnp.where(self.is_categorical[None], states, standardized) * is_varying[None]
        ) @ directions
        bins = jnp.floor(projections / BIN_WIDTH + rng.random((1, PROJECTION_COUNT), np.float32))
        multipliers = rng.integers(2**32, size=(1, PROJECTION_COUNT), dtype=np.uint32) | 1
        return (bins.astype(jnp.int32).astype(jnp.uint32) * multipliers).sum(-1)

    def _flatten_states(self, observation: PackedObservation) -> Array:
        rows = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), observation)
        return jnp.concatenate([self.encoder.read_values(x, rows) for x in self.encoder.shapes], -1)


def find_first_visits(hash_history: Array, episode_length: Array) -> Array:
    """Return [T, N]: whether each of the last T of [N, L] hashes is new within its episode."""
    step_count, length = len(episode_length), hash_history.shape[1]
    lag = np.arange(length - step_count, length)[:, None, None] - np.arange(length)[None, None]
    is_same_episode = (lag > 0) & (lag < episode_length[..., None])
    return ~jnp.any(
        is_same_episode & (hash_history[:, -step_count:].T[..., None] == hash_history[None]), -1
    )
