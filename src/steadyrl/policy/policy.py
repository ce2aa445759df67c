"""A trained policy, which maps raw observations to valid actions."""

import copy
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import Space
from jax import Array
from numpy.typing import NDArray

from steadyrl.errors import EnvError
from steadyrl.policy.inference import get_jitted_functions
from steadyrl.policy.network import ActorParams, Network
from steadyrl.policy.resizing import get_padding, infer_capacities, resize_network
from steadyrl.policy.serialization import Parameters, read_policy, write_policy
from steadyrl.policy.torso import TorsoFactory
from steadyrl.rollout import PackedObservation
from steadyrl.runtime.compiler import MIN_THREADED_WORK
from steadyrl.runtime.cpu_client import get_low_latency_cpu
from steadyrl.runtime.packed_tree import PackedTree
from steadyrl.runtime.resources import disable_gpu_preallocation
from steadyrl.spaces import MASK_KEY, Spaces
from steadyrl.spaces.tree import get_leaf

MAX_CACHED_SHAPES = 16


@dataclass(frozen=True)
class Prediction:
    """The result of `Policy.predict`. For a batch, every field has a leading batch axis.

    Attributes:
        action: The action, as `Policy.act` returns it.
        value: The estimated discounted return, in the env's reward units. It is the state value for
            A2C and PPO, and the Q-value of `action` for DQN and SAC.
        probabilities: The probability of each discrete action, laid out like a flat action mask.
            Empty without discrete actions, and one-hot for DQN.
        mean: The deterministic value of each continuous action, scaled so that -1 and 1 are its
            bounds. Empty without continuous actions.
        std: The standard deviation of each continuous action's Gaussian. For SAC it applies before
            tanh squashing.
    """

    action: Any
    value: Any
    probabilities: NDArray[np.float32]
    mean: NDArray[np.float32]
    std: NDArray[np.float32]


class _InputBuffer(NamedTuple):
    """One thread's reusable packed batch. Allocating it costs as much as inference."""

    spaces: Spaces
    batch_shape: tuple[int, ...]
    packed: PackedObservation
    write: Any


class _ThreadCache(threading.local):
    def __init__(self) -> None:
        self.input_buffer: _InputBuffer | None = None
        # Bound inference functions, keyed by (batch size, no mask, deterministic).
        self.act_functions: dict[tuple[int, bool, bool], Any] = {}


class Policy:
    """A trained policy, which maps raw observations to valid actions.

    Get one from `steadyrl.load`, `Run.policy` or `Trainer.policy`. It includes the observation
    normalization from training, and can be copied and pickled. Threads can share a policy unless it
    is recurrent: a recurrent policy keeps one hidden state per batch row, which `reset` clears.

    Attributes:
        env: The name of the env that it was trained on, or "" if unknown.
    """

    def __init__(
        self, network: Network, parameters: Parameters, env: str = "", device: Any = None
    ) -> None:
        self.network, self.parameters = network, parameters
        self.env = env
        # For a small network, a round trip to an accelerator takes longer than inference.
        is_small = network.size < MIN_THREADED_WORK
        device = get_low_latency_cpu() if is_small else device or jax.local_devices()[0]
        moments = jax.device_put(parameters.observation_moments, device)
        self._act, self._predict, create_normalizer = get_jitted_functions(network)
        normalizer = None if moments is None else jax.device_get(create_normalizer(moments))
        self.actor = ActorParams.from_layers(parameters.params["actor"], normalizer)
        self.packed_params = jax.device_put(PackedTree.pack(self.actor), device)
        self._thread_cache = _ThreadCache()
        self._rng = np.random.default_rng()
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        state = {
            "_rng": copy.deepcopy(self._rng),
            "_hidden_state": jax.device_get(self._hidden_state),
        }
        return Policy, (self.network, self.parameters, self.env), state

    @property
    def observation_space(self) -> Space[Any]:
        """The Gymnasium space of the observations that the policy reads."""
        return self.network.spaces.observations.space

    @property
    def action_space(self) -> Space[Any]:
        """The Gymnasium space of the actions that the policy returns."""
        return self.network.spaces.actions.space

    def reset(self, which: Any = None, *, seed: int | None = None) -> None:
        """Clear a recurrent policy's hidden state. Call it at the start of each episode.

        Args:
            which: One boolean per batch row, true for the rows to clear. None clears all rows, and
                allows a different batch size afterwards.
            seed: Seeds action sampling, which makes later calls with `deterministic=False`
                reproducible.
        """
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        if which is None:
            self._hidden_state: dict[str, Any] = {}
        else:
            keep = ~np.asarray(which, np.bool_).reshape(-1, 1)
            self._hidden_state = {
                name: np.asarray(x) * keep for name, x in self._hidden_state.items()
            }

    def act(self, observation: Any, mask: Any = None, deterministic: bool = True) -> Any:
        """Return the action for one observation, or the actions for a batch.

        Args:
            observation: A raw observation as the env returns it, or a batch of them along the first
                axis.
            mask: The action mask, true for each legal discrete action. Required if the policy was
                trained with masks, unless the observation contains the mask.
            deterministic: If true, take the most probable action. If false, sample as in training.
                A DQN policy is always greedy.

        Returns:
            An action in `action_space`, or a batch of them.

        Raises:
            EnvError: If the observation or mask is invalid, a required mask is missing, or a
                recurrent policy's batch size changes without a `reset`.
        """
        if self.network.spaces.entities.sets:
            return self.predict(observation, mask, deterministic).action
        spaces, batch_shape = self.network.spaces, self._get_batch_shape(observation)
        packed = self._pack_inputs(spaces, batch_shape, observation, mask)
        sample = self.act_packed(packed, batch_shape[0] if batch_shape else 1, deterministic)
        return _decode_actions(spaces, sample, batch_shape)

    def resize_sets(self, capacities: tuple[int, ...]) -> Policy:
        """Return a policy whose `act_packed` takes entity sets of `capacities`."""
        network = resize_network(self.network, capacities)
        return self if network is self.network else Policy(network, self.parameters, self.env)

    def act_packed(
        self, packed: PackedObservation, size: int, deterministic: bool
    ) -> NDArray[np.float32]:
        """Return flat [size, A] actions for packed inputs. The next call may overwrite them."""
        uniform = None if deterministic else self._sample_uniform(self.network, size)
        if self.network.recurrent:
            # Advance the critic's hidden state too, so that a later `predict` is correct.
            return np.asarray(self._step_actor_and_critic(self.network, packed, size, uniform)[0])
        key = (size, packed.mask is None, uniform is None)
        if (act := self._thread_cache.act_functions.get(key)) is None:
            if len(self._thread_cache.act_functions) == MAX_CACHED_SHAPES:
                self._thread_cache.act_functions.clear()
            act = self._thread_cache.act_functions[key] = self._act.bind(
                self.packed_params, *packed, uniform
            )
        return np.asarray(act(*packed, uniform)[0])

    def predict(self, observation: Any, mask: Any = None, deterministic: bool = True) -> Prediction:
        """Return the action together with its distribution and the estimated value.

        Call it instead of `act`, not in addition: each call advances a recurrent policy's hidden
        state.

        Args:
            observation: A raw observation, or a batch of them along the first axis.
            mask: The action mask, as for `act`.
            deterministic: If true, take the most probable action. If false, sample one.

        Returns:
            A `Prediction`, whose fields have a leading batch axis if `observation` has one.

        Raises:
            EnvError: In the same cases as `act`.
        """
        network, batch_shape = self.network, self._get_batch_shape(observation)
        spaces, size, padding = network.spaces, batch_shape[0] if batch_shape else 1, None
        if spaces.entities.sets:
            set_indices = range(len(spaces.entities.sets))
            counts = [
                spaces.observations.measure_set(observation, i, len(batch_shape))
                for i in set_indices
            ]
            sized_mask = observation[MASK_KEY] if spaces.mask_in_observation else mask
            padding = get_padding(network, infer_capacities(spaces, counts, sized_mask))
            network, spaces = padding.network, padding.spaces
        packed = self._pack_inputs(spaces, batch_shape, observation, mask)
        uniform = None if deterministic else self._sample_uniform(network, size)
        inputs = padding.pad(packed, size) if padding else packed
        sample, value, probabilities, *gaussian = map(
            np.asarray, self._step_actor_and_critic(network, inputs, size, uniform)
        )
        if padding:
            sample = padding.unpad_actions(sample)
            probabilities = probabilities[:, padding.mask_columns]
        return Prediction(
            _decode_actions(spaces, sample, batch_shape),
            *(x if batch_shape else x[0] for x in (value, probabilities, *gaussian)),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to one self-contained safetensors file that `steadyrl.load` reads.

        Args:
            path: The file to write. An existing file is replaced.
        """
        write_policy(Path(path), self.network, self.parameters, self.env)

    def _sample_uniform(self, network: Network, size: int) -> NDArray[np.float32] | None:
        if not network.head.is_stochastic:
            return None
        return self._rng.random((size, network.noise_width), np.float32)

    def _step_actor_and_critic(
        self, network: Network, packed: PackedObservation, size: int, uniform: Any
    ) -> list[Array]:
        """`network` is this policy's own, or a resized one."""
        if network.recurrent and self._hidden_state and len(self._hidden_state["actor"]) != size:
            raise EnvError(
                f"This recurrent policy has hidden states for {len(self._hidden_state['actor'])} "
                f"episodes, but received {size} observations. Call policy.reset() before changing "
                "the batch size."
            )
        hidden_state = self._hidden_state or {
            name: network.init_hidden_state(size) for name in network.network_names
        }
        parameters = self.parameters
        critic = parameters.params["critic"]
        value_transform = (parameters.reward_scale, parameters.value_offset)
        predict = self._predict if network is self.network else get_jitted_functions(network)[1]
        *results, hidden_state = predict(
            self.packed_params, critic, value_transform, packed, uniform, hidden_state
        )
        self._hidden_state = hidden_state if network.recurrent else {}
        return list(results)

    def _pack_inputs(
        self, spaces: Spaces, batch_shape: tuple[int, ...], observation: Any, mask: Any
    ) -> PackedObservation:
        layout, input_buffer = spaces.observations, self._thread_cache.input_buffer
        if (
            not input_buffer
            or input_buffer.spaces is not spaces
            or input_buffer.batch_shape != batch_shape
        ):
            packed = layout.allocate(*batch_shape or (1,))
            input_buffer = self._thread_cache.input_buffer = _InputBuffer(
                spaces, batch_shape, packed, layout.create_writer(packed, batch_shape)
            )
        *_, packed, write = input_buffer
        write(... if batch_shape else 0, observation)
        if error := layout.find_validation_error(packed):
            raise EnvError(f"Cannot act: {error[1]}. Check the observation's source.")
        if mask is None and spaces.mask_in_observation:
            mask = observation[MASK_KEY]
        if mask is None and spaces.has_env_mask:
            raise EnvError(
                "This policy was trained with action masks, and may choose illegal actions "
                "without one. Call policy.act(observation, mask=...)."
            )
        if mask is None and not spaces.masked:
            return packed
        if not spaces.actions.category_counts:
            raise EnvError("Continuous actions cannot be masked. Omit the mask argument.")
        flat_mask = None if mask is None else spaces.actions.flatten_mask(mask, batch_shape)
        if layout.sequence_paths and spaces.entities.pointers:
            counts = layout.count_entities(packed)[0].astype(int)
            flat_mask = spaces.mask_absent_entities(flat_mask, counts)
        flat_mask = np.reshape(flat_mask, (-1, sum(spaces.actions.category_counts)))  # type: ignore[arg-type]
        if not spaces.actions.has_legal_action(flat_mask).all():
            raise EnvError("The action mask leaves no legal action. End the episode instead.")
        return PackedObservation(packed.floats, packed.bytes, flat_mask)

    def _get_batch_shape(self, observation: Any) -> tuple[int, ...]:
        layout = self.network.spaces.observations
        if layout.sequence_paths:  # these have no batched form
            return ()
        field = layout.fields[0]
        try:
            leaf = get_leaf(observation, field.path)
            shape = leaf.shape if type(leaf) is np.ndarray else np.shape(leaf)
        except LookupError, TypeError, ValueError:
            return ()  # the observation writer raises a more specific error
        return shape[:1] if len(shape) == (1 if field.is_text else len(field.shape) + 1) else ()


def _decode_actions(
    spaces: Spaces, sample: NDArray[np.float32], batch_shape: tuple[int, ...]
) -> Any:
    return spaces.actions.decode(sample) if batch_shape else spaces.actions.decode_each(sample)[0]


def load(path: str | os.PathLike[str], *, torso: TorsoFactory | None = None) -> Policy:
    """Load a trained policy. Loading executes no code from the file.

    Args:
        path: A policy file such as `runs/a/best.safetensors`, or a run directory, whose final
            policy is loaded.
        torso: The torso factory that the policy was trained with, if it has a custom torso.

    Returns:
        The policy.

    Raises:
        StorageError: If the file is missing, corrupt or in a newer format, if `path` is a
            multi-seed run, or if a required `torso` is not given.
    """
    disable_gpu_preallocation()
    return Policy(*read_policy(Path(path), torso))
