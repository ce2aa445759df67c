"""Output heads, which map features to actions and values. An algorithm's settings select one."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from steadyrl.numerics.distributions import Distribution, SquashedGaussian, group_logits
from steadyrl.policy import layers
from steadyrl.policy.entities import Features, PointerOutputs, get_vector
from steadyrl.policy.torso import Layers
from steadyrl.spaces.actions import ActionLayout

type Params = dict[str, Layers]  # keys: "actor" and "critic"
LOG_STD_RANGE = (-10.0, 3.0)


class Head:
    """A policy head and a state value head. Features are [..., width]."""

    name: ClassVar[str] = "policy"
    is_stochastic: ClassVar[bool] = True  # whether the logits define a distribution to sample from
    has_own_critic: ClassVar[bool] = False  # whether the head defines the critic's hidden layers
    value_columns: ClassVar[slice] = slice(None)  # the outputs that a constant value shifts
    logit_scale: ClassVar[float] = 1.0  # converts the actor's outputs to logits, for imitation

    def __init__(
        self, actions: ActionLayout, mlp: layers.MLP, pointers: PointerOutputs | None = None
    ) -> None:
        self.actions, self.mlp, self.pointers = actions, mlp, pointers

    def get_shapes(self, network_name: str, width: int) -> dict[str, tuple[int, ...]]:
        continuous = self.actions.continuous_count
        if network_name == "critic":
            return {"head": (width + 1, 1)}
        log_std_shapes: dict[str, tuple[int, ...]] = (
            {"log_std": (1, continuous)} if continuous else {}
        )
        logit_widths = self.pointers.widths if self.pointers else self.actions.category_counts
        return {
            "head": (width + 1, continuous + sum(logit_widths)),
            **log_std_shapes,
        }

    def init(
        self, rng: np.random.Generator, network_name: str, width: int, settings: Any
    ) -> Layers:
        # A small gain makes the initial policy nearly uniform. Layer norm increases the features'
        # scale, so the critic's gain is then smaller too.
        gain = 0.01 if network_name == "actor" else 0.1 if settings.layer_norm else 1.0
        return {
            name: np.full(shape, getattr(settings, "log_std", 0), np.float32)
            if name == "log_std"
            else layers.init_orthogonal(rng, shape, gain)
            for name, shape in self.get_shapes(network_name, width).items()
        }

    def compute_outputs(self, actor: Layers, features: Features) -> tuple[Array, Array]:
        """Return the [..., C] means, and the unmasked logits in the order of a flat mask."""
        output, count = apply_head(actor, features), self.actions.continuous_count
        mean, logits = output[..., :count], output[..., count:]
        return mean, self.pointers.compute_logits(logits, features) if self.pointers else logits

    def compute_distribution(
        self, actor: Layers, features: Array, mask: Array | None
    ) -> Distribution:
        actions, (mean, logits) = self.actions, self.compute_outputs(actor, features)
        log_std = (
            actor["log_std"][0].clip(*LOG_STD_RANGE) if actions.continuous_count else np.float32(0)
        )
        log_std = jnp.broadcast_to(log_std, mean.shape)
        return Distribution(mean, log_std, group_logits(logits, actions.category_counts, mask))

    def compute_value(self, params: Params, features: Array, cut: Array | None = None) -> Array:
        return apply_head(params["critic"], features)[..., 0]

    def estimate_cut(self, params: Params, features: Array) -> Array | float:
        """Return the `cut` that `compute_value` assumes if it is None."""
        return 0.0

    def evaluate_action(
        self, params: Params, features: Array, policy: Distribution, action: Array
    ) -> tuple[Array, Array]:
        """Return [B] values and [B, G, K] discrete action probabilities, for `Policy.predict`."""
        return self.compute_value(params, features), jax.nn.softmax(policy.logits)

    def replace_log_std(self, actor: Layers, log_std: Array) -> Layers:
        """Return `actor` with the [C] log standard deviations of its continuous actions set."""
        return actor | {"log_std": log_std[None]}

    def shift_value_bias(
        self, params: Params, amount: Array, network_name: str = "critic"
    ) -> Params:
        """Return `params` with `amount` added to the bias of the value output."""
        columns = self.value_columns
        return params | {
            network_name: params[network_name]
            | {"head": params[network_name]["head"].at[-1, columns].add(amount)}
        }


class TimeAwareHead(Head):
    """A policy head, and a value head that is linear in the remaining time (Pardo et al., 2018).

    `cut`, [...], is the fraction of the discounted horizon that a time limit has cut off. The
    critic's outputs are the value at an episode's start, its slope in `cut`, and an estimate of
    `cut`. The estimate serves `Policy.predict`, which does not know the elapsed time.
    """

    name, value_columns = "time-aware", slice(1)

    def get_shapes(self, network_name: str, width: int) -> dict[str, tuple[int, ...]]:
        if network_name == "critic":
            return {"head": (width + 1, 3)}
        return super().get_shapes(network_name, width)

    def init(
        self, rng: np.random.Generator, network_name: str, width: int, settings: Any
    ) -> Layers:
        params = Head(self.actions, self.mlp, self.pointers).init(
            rng, network_name, width, settings
        )
        if network_name == "critic":  # the new outputs stay 0 unless there is a time limit
            params["head"] = np.pad(params["head"], [(0, 0), (0, 2)])
        return params

    def compute_value(self, params: Params, features: Array, cut: Array | None = None) -> Array:
        output = apply_head(params["critic"], features)
        cut = self.estimate_cut(params, features) if cut is None else cut
        return output[..., 0] + cut * output[..., 1]

    def estimate_cut(self, params: Params, features: Array) -> Array:
        return apply_head(params["critic"], features)[..., 2]


class QHead(Head):
    """A head whose actor outputs are Q-values."""

    name, is_stochastic = "q", False
    logit_scale = 50.0  # the Q-values of two actions differ by a small part of their unit scale

    def compute_value(self, params: Params, features: Array, cut: Array | None = None) -> Array:
        """Return the Q-values, [B, actions]."""
        return self.compute_outputs(params["actor"], features)[1]

    def evaluate_action(
        self, params: Params, features: Array, policy: Distribution, action: Array
    ) -> tuple[Array, Array]:
        q = group_logits(self.compute_value(params, features), self.actions.category_counts, None)
        return policy.gather_selected(q, action), jax.nn.one_hot(action.astype(int), q.shape[-1])

    def shift_value_bias(
        self, params: Params, amount: Array, network_name: str = "actor"
    ) -> Params:
        # A pointer's outputs are a query, which has no constant term.
        return params if self.pointers else super().shift_value_bias(params, amount, network_name)


class DuelingHead(QHead):
    """A dueling head: the actor outputs advantages, and the critic the state value."""

    name, shift_value_bias = "dueling", Head.shift_value_bias

    def compute_value(self, params: Params, features: Array, cut: Array | None = None) -> Array:
        advantages = super().compute_value(params, features)
        value = apply_head(params["critic"], features)
        if self.pointers:  # the mean would depend on the padding
            return value + advantages
        return value + advantages - advantages.mean(-1, keepdims=True)


class SACHead(Head):
    """A squashed Gaussian policy with a state-dependent std, and twin Q-networks.

    Each Q-network takes the features and the action, and is twice as wide as the actor.
    """

    name, has_own_critic = "twins", True

    @property
    def q_networks(self) -> list[layers.MLP]:
        widths = tuple(2 * width for width in self.mlp.widths)
        return [self.mlp._replace(widths=widths, prefix=f"q{index}.") for index in (0, 1)]

    def get_shapes(self, network_name: str, width: int) -> dict[str, tuple[int, ...]]:
        if network_name == "actor":
            return {"head": (width + 1, 2 * self.actions.continuous_count)}
        width += self.actions.continuous_count
        first, second = (q_network.get_shapes(width) for q_network in self.q_networks)
        return first | second | {"head": (self.q_networks[0].get_output_width(width) + 1, 2)}

    def init(
        self, rng: np.random.Generator, network_name: str, width: int, settings: Any
    ) -> Layers:
        params = super().init(rng, network_name, width, settings)
        if network_name == "actor":
            params["head"][-1, self.actions.continuous_count :] = settings.log_std
        if network_name == "critic":
            for q_network in self.q_networks:
                params |= q_network.init(rng, width + self.actions.continuous_count)
        return params

    def compute_distribution(
        self, actor: Layers, features: Array, mask: Array | None
    ) -> SquashedGaussian:
        mean, log_std = jnp.split(apply_head(actor, features), 2, -1)
        return SquashedGaussian(
            mean, log_std.clip(*LOG_STD_RANGE), group_logits(mean[..., :0], (), None)
        )

    def replace_log_std(self, actor: Layers, log_std: Array) -> Layers:
        head = jnp.asarray(actor["head"]).at[-1, len(log_std) :].set(log_std)
        return actor | {"head": head}

    def compute_q_values(self, critic: Layers, features: Array, action: Array) -> Array:
        """Return the Q-values of both critics, [B, 2]."""
        inputs = jnp.concatenate([features, action], -1)
        weight, bias = layers.DenseParams.from_matrix(critic["head"])
        values = [
            q_network(critic, inputs) @ weight[:, index]
            for index, q_network in enumerate(self.q_networks)
        ]
        return jnp.stack(values, -1) + bias

    def evaluate_action(
        self, params: Params, features: Array, policy: Distribution, action: Array
    ) -> tuple[Array, Array]:
        return self.compute_q_values(params["critic"], features, action).mean(-1), policy.logits


HEADS: dict[str, type[Head]] = {
    x.name: x for x in (Head, TimeAwareHead, QHead, DuelingHead, SACHead)
}


def apply_head(params: Layers, features: Features) -> Array:
    features = get_vector(features)
    output = layers.apply_dense(params["head"], features.reshape(-1, features.shape[-1]))
    return output.reshape(*features.shape[:-1], output.shape[1])
