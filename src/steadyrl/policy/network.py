"""The actor and critic networks: a torso, an optional GRU and a head.

Parameters are always passed as arguments.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from steadyrl.errors import SettingsError
from steadyrl.numerics.distributions import get_noise_width
from steadyrl.policy import entities, layers
from steadyrl.policy.encoding import Encoder, Normalizer
from steadyrl.policy.entities import append_to_vector, get_vector
from steadyrl.policy.heads import HEADS, Params
from steadyrl.policy.torso import EquinoxTorso, Layers, StandardTorso, Torso, TorsoFactory
from steadyrl.rollout import AnyArray, PackedObservation
from steadyrl.settings import AlgorithmSettings
from steadyrl.spaces import Spaces
from steadyrl.spaces.entities import NO_ENTITIES, EntitySpec
from steadyrl.spaces.observations import Origin

HIDDEN_STATE_SIZE = 64


@dataclass(frozen=True)
class Architecture:
    """The settings that a saved policy needs in order to act."""

    hidden: tuple[int, ...]
    activation: str
    layer_norm: bool
    normalize_observations: bool
    shared: bool
    memory: str
    images: str
    head: str  # one of `HEADS`
    max_one_hot: int = 1024  # a field with more categories uses an embedding table
    origin: Origin = ()
    ignored: tuple[str, ...] = ()  # observation keys that are excluded from the spaces
    channel_first_stacks: bool = True  # whether a stack of [C, H, W] frames is read as an image
    sinh_actions: bool = True  # see `ActionLayout`
    strict_env: bool = True  # if False, env checks that would reject a new run only warn
    critic_only: tuple[str, ...] = ()  # observation keys that the actor does not read
    entities: EntitySpec = NO_ENTITIES

    # Convert the lists that JSON deserialization produces to tuples.
    def __post_init__(self) -> None:
        lists: dict[str, Iterable[Any]] = {"origin": map(tuple, self.origin)}
        lists |= {"hidden": self.hidden, "ignored": self.ignored, "critic_only": self.critic_only}
        vars(self).update({name: tuple(items) for name, items in lists.items()})
        vars(self)["entities"] = EntitySpec.from_json(self.entities)

    @classmethod
    def from_settings(cls, settings: AlgorithmSettings, **overrides: Any) -> Architecture:
        values: dict[str, Any] = {"shared": True, "memory": "none"} | settings.as_dict()
        values |= {"head": settings.head} | overrides
        return cls(
            **{field.name: values[field.name] for field in fields(cls) if field.name in values}
        )

    def replace_encoding(self, stored: dict[str, Any]) -> Architecture:
        """Return a copy with the encodings of `stored`, which no setting controls."""
        names = ("max_one_hot", "origin", "ignored", "channel_first_stacks", "strict_env")
        return replace(self, **{x: stored[x] for x in (*names, "sinh_actions", "entities")})

    def apply_encoding(self, spaces: Spaces) -> Spaces:
        """Return an env's `spaces`, packed as this architecture reads them."""
        names = ("origin", "channel_first_stacks", "sinh_actions", "entities")
        return spaces.replace(**{name: getattr(self, name) for name in names})


class ActorParams(NamedTuple):
    """The parameters that inference needs."""

    layers: Layers
    normalizer: Normalizer | None

    @classmethod
    def from_layers(cls, network_params: Layers, normalizer: Normalizer | None) -> ActorParams:
        def split_layer(name: str, array: Array) -> Array | layers.DenseParams:
            if name.startswith(("log_std", "torso", "table")):
                return array
            return layers.DenseParams.from_matrix(array)

        return cls(
            {name: split_layer(name, array) for name, array in network_params.items()}, normalizer
        )


class Sequences(NamedTuple):
    """The encoded network inputs for T steps of N envs."""

    fields: list[Array]  # from `Network.encode`, each [T, N, ...]
    mask: Array | None  # [T, N, M]
    done: Array | None  # [T, N], the hidden state is reset after these steps
    time_limit_cut: Array | None = None  # [T, N], for `TimeAwareHead`


class Network:
    def __init__(
        self, spaces: Spaces, architecture: Architecture, torso: TorsoFactory | None = None
    ) -> None:
        spaces = architecture.apply_encoding(spaces)
        self.spaces, self.architecture, self.custom_torso = spaces, architecture, torso
        observations, actions = spaces.observations, spaces.actions
        self.encoder = Encoder(observations, pooled=not torso and architecture.images != "nature")
        mlp = layers.MLP(architecture.hidden, architecture.activation, architecture.layer_norm)
        pointers = None
        if spaces.entities.pointers:
            pointers = entities.PointerOutputs(spaces, entities.get_embedding_size(mlp.widths))
        self.head = HEADS[architecture.head](actions, mlp, pointers)
        has_critic_network = self.head.has_own_critic or not architecture.shared
        self.network_names = ("actor", "critic") if has_critic_network else ("actor",)
        if architecture.critic_only:
            self._validate_critic_only()
        self.torsos = self._create_torsos(mlp)
        self.torso = self.torsos["actor"]
        self.recurrent = architecture.memory != "none"
        self.normalized = architecture.normalize_observations and self.encoder.size > 0
        self.noise_width = get_noise_width(actions.continuous_count, actions.category_counts)

    def _validate_critic_only(self) -> None:
        keys = self.architecture.critic_only
        available = {field.path[0] for field in self.encoder.shapes if field.path}
        if not set(keys) < available:
            raise SettingsError(
                f"critic_only={list(keys)} must name some, but not all, of the keys of a Dict "
                f"observation. Its keys are {sorted(available, key=str)}."
            )
        if self.custom_torso or "critic" not in self.network_names:
            raise SettingsError(
                f"critic_only={list(keys)} needs a separate critic network and the built-in torso."
            )

    def _create_torsos(self, mlp: layers.MLP) -> dict[str, Torso]:
        if self.custom_torso and self.spaces.entities.sets:
            raise SettingsError("A custom torso cannot read entity sets. Omit torso or entities.")
        if self.custom_torso:
            return dict.fromkeys(("actor", "critic"), EquinoxTorso(self.encoder, self.custom_torso))
        architecture = self.architecture
        options = (architecture.max_one_hot, architecture.images)
        critic_mlp = mlp._replace(widths=()) if self.head.has_own_critic else mlp
        excluded_keys = {"actor": architecture.critic_only, "critic": ()}
        if not self.spaces.entities.sets:
            return {
                name: StandardTorso(self.encoder, torso_mlp, *options, excluded_keys[name])
                for name, torso_mlp in (("actor", mlp), ("critic", critic_mlp))
            }
        return {
            name: entities.EntityTorso(
                self.spaces,
                StandardTorso(self.encoder, mlp._replace(widths=()), *options, keys),
                mlp,
                returns_embeddings=name == "actor" and bool(self.head.pointers),
            )
            for name, keys in excluded_keys.items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Network, (self.spaces, self.architecture, self.custom_torso)

    # Parameters

    def get_feature_width(self, network_name: str) -> int:
        """Return the number of features that the network's head receives."""
        return self.torsos[network_name].width + (HIDDEN_STATE_SIZE if self.recurrent else 0)

    def _get_gru_shapes(self, network_name: str) -> dict[str, tuple[int, ...]]:
        input_sizes = {
            "memory.input": self.torsos[network_name].width,
            "memory.state": HIDDEN_STATE_SIZE,
        }
        return {
            name: (size + 1, 3 * HIDDEN_STATE_SIZE)
            for name, size in input_sizes.items()
            if self.recurrent
        }

    @property
    def shapes(self) -> dict[str, dict[str, tuple[int, ...]]]:
        return {
            network_name: (
                torso.shapes | self._get_gru_shapes(network_name)
                if network_name in self.network_names
                else {}
            )
            | self.head.get_shapes(network_name, self.get_feature_width(network_name))
            for network_name, torso in self.torsos.items()
        }

    @property
    def size(self) -> int:
        """The approximate number of multiplications per observation."""
        parameter_count = sum(
            math.prod(shape) for shapes in self.shapes.values() for shape in shapes.values()
        )
        # Convolutions and entity blocks apply their parameters many times.
        has_shared_weights = self.spaces.shape.image_side or self.spaces.entities.sets
        return parameter_count + (32 * self.torso.activations if has_shared_weights else 0)

    def init(self, seed: int, settings: AlgorithmSettings) -> Params:
        rng = np.random.default_rng(seed)
        params: Params = {"actor": {}, "critic": {}}
        for network_name, network_params in params.items():
            if network_name in self.network_names:
                network_params |= self.init_trunk(rng, network_name)
            network_params |= self.head.init(
                rng, network_name, self.get_feature_width(network_name), settings
            )
        return params

    def init_trunk(self, rng: np.random.Generator, network_name: str) -> Layers:
        """Initialize the layers below a network's head."""
        return self.torsos[network_name].init(rng) | {
            name: layers.init_orthogonal(rng, shape, 1)
            for name, shape in self._get_gru_shapes(network_name).items()
        }

    def init_hidden_state(self, num_envs: int) -> AnyArray:
        return np.zeros((num_envs, HIDDEN_STATE_SIZE), np.float32) if self.recurrent else None

    # One step for a batch of B observations

    def encode(self, normalizer: Normalizer | None, observation: PackedObservation) -> list[Array]:
        """Return one array per field outside an entity set, and then one per set."""
        spaces, encoder, masks = self.spaces, self.encoder, None
        fields = encoder(normalizer, observation, self.torso.embedded_fields)
        if spaces.has_env_mask and spaces.entities.pointers:
            masks = entities.split_mask(spaces, observation.mask)
        for index in range(len(spaces.entities.sets)):
            features = encoder.encode_set(normalizer, index, observation)
            presence = encoder.read_presence(index, observation)
            fields.append(entities.append_flags(spaces, index, features, presence, masks))
        return fields

    def step(
        self,
        network_params: Layers,
        fields: list[Array],
        hidden_state: Array | None,
        network_name: str = "actor",
    ) -> tuple[Array, Array | None]:
        """Return one network's [B, width] features and its next hidden state."""
        features = self.torsos[network_name](network_params, fields)
        if hidden_state is None:
            return features, None
        input_projection = layers.apply_dense(network_params["memory.input"], get_vector(features))
        hidden_state = layers.apply_gru(
            network_params["memory.state"], input_projection, hidden_state
        )
        return append_to_vector(features, hidden_state), hidden_state

    def act(
        self,
        actor: ActorParams,
        observation: PackedObservation,
        noise: Array | None,
        hidden_state: Array | None = None,
    ) -> tuple[Array, Array | None]:
        """Return [B, A] flat actions and the actor's next hidden state."""
        features, hidden_state = self.step(
            actor.layers, self.encode(actor.normalizer, observation), hidden_state
        )
        policy = self.head.compute_distribution(actor.layers, features, observation.mask)
        return policy.sample(noise), hidden_state

    # Sequences: T steps of N envs

    def encode_sequences(
        self, normalizer: Normalizer | None, observation: PackedObservation, done: Array
    ) -> Sequences:
        flat = self.encode(
            normalizer, jax.tree.map(lambda x: x.reshape(done.size, -1), observation)
        )
        fields = [x.reshape(*done.shape, *x.shape[1:]) for x in flat]
        return Sequences(fields, observation.mask, done if self.recurrent else None)

    def unroll(
        self,
        network_params: Layers,
        inputs: Sequences,
        hidden_state: Array | None,
        network_name: str = "actor",
    ) -> tuple[Array, Array | None]:
        """Return a network's [T, N, width] features and [T, N, H] hidden state after each step."""
        step_count, num_envs = inputs.fields[0].shape[:2]
        flat = self.torsos[network_name](
            network_params, [x.reshape(step_count * num_envs, *x.shape[2:]) for x in inputs.fields]
        )
        features = jax.tree.map(lambda x: x.reshape(step_count, num_envs, *x.shape[1:]), flat)
        if hidden_state is None:
            return features, None

        def step_gru(hidden_state: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            hidden_state = layers.apply_gru(network_params["memory.state"], step[0], hidden_state)
            return reset_hidden_state(hidden_state, step[1]), hidden_state

        assert inputs.done is not None
        input_projection = layers.apply_dense(
            network_params["memory.input"], get_vector(flat)
        ).reshape(step_count, num_envs, -1)
        hidden_states = lax.scan(step_gru, hidden_state, (input_projection, inputs.done))[1]
        return append_to_vector(features, hidden_states), hidden_states


def reset_hidden_state(hidden_state: Array, done: Array) -> Array:
    return jnp.where(done[:, None], 0.0, hidden_state)
