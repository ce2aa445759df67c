"""Torsos, which map encoded observations to one feature vector: built-in or user-defined."""

import math
from collections.abc import Callable, Collection
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from steadyrl.errors import SettingsError
from steadyrl.policy import layers
from steadyrl.policy.encoding import Encoder, as_image
from steadyrl.rollout import AnyArray
from steadyrl.runtime.compiler import jit
from steadyrl.settings.algorithms import should_use_cnn
from steadyrl.spaces.observations import Field
from steadyrl.spaces.tree import unflatten

type Layers = dict[str, AnyArray]
# Called as `factory(observation_space, key=key)`. It returns an Equinox module.
type TorsoFactory = Callable[..., Any]
EMBEDDING_SIZE = 16


class Torso(Protocol):
    width: int
    shapes: dict[str, tuple[int, ...]]
    activations: int  # approximate floats per observation stored for backpropagation
    embedded_fields: list[Field]  # fields encoded as embedding indices instead of one-hot

    def init(self, rng: np.random.Generator) -> Layers: ...

    def __call__(self, params: Layers, fields: list[Array]) -> Array:
        """Return the [B, width] features of the fields from `Network.encode`."""


class StandardTorso:
    """A CNN for each image that needs one, concatenated with the other fields, then an MLP.

    It reads every field of the observation except those under the Dict keys in `excluded_keys`.
    """

    def __init__(
        self,
        encoder: Encoder,
        mlp: layers.MLP,
        max_one_hot: int,
        images: str,
        excluded_keys: Collection[str] = (),
    ) -> None:
        self.encoder, self.mlp, layout = encoder, mlp, encoder.layout
        self.input_fields = {
            index: field
            for index, field in enumerate(encoder.shapes)
            if not (field.path and field.path[0] in excluded_keys)
        }
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.width = self.activations = 0
        self.embedded_fields = [
            f for f, (n, _) in layout.category_ranges.items() if n.max() > max_one_hot
        ]
        self.convolutions: dict[Field, tuple[layers.Convolution, ...]] = {}
        for index, field in self.input_fields.items():
            shape = encoder.shapes[field]
            if field in self.embedded_fields:
                self.shapes[f"table{index}"] = (field.feature_count, EMBEDDING_SIZE)
                self.width += math.prod(shape) * EMBEDDING_SIZE
            elif field.image and images == "nature":
                self.width += self._add_cnn(
                    index, field, field.image, layers.get_nature_convolutions
                )
            elif field.image and should_use_cnn(images, field.feature_count):
                self.width += self._add_cnn(index, field, shape, layers.get_light_convolutions)
            else:
                self.width += field.feature_count if field.categorical else math.prod(shape)
        self.activations += self.width + 3 * sum(mlp.widths)
        self.mlp_input_size, self.width = self.width, mlp.get_output_width(self.width)
        self.shapes |= mlp.get_shapes(self.mlp_input_size)

    def _add_cnn(
        self, index: int, field: Field, shape: tuple[int, ...], get_convolutions: Any
    ) -> int:
        """Add the CNN of an image field, and return its number of output features."""
        height, width, channels = shape
        self.convolutions[field] = get_convolutions(height, width)
        for depth, conv in enumerate(self.convolutions[field]):
            patch_size = conv.kernel**2 * channels
            self.shapes[f"image{index}.conv{depth}"] = (patch_size + 1, conv.filters)
            height, width = conv.get_output_size(height), conv.get_output_size(width)
            channels = conv.filters
            self.activations += height * width * (patch_size + 2 * channels)
        return height * width * channels

    def init(self, rng: np.random.Generator) -> Layers:
        params = {
            # Embeddings start at zero, so that an unseen category has no effect.
            name: np.zeros(shape, np.float32)
            if name.startswith("table")
            else layers.init_orthogonal(rng, shape, math.sqrt(2))
            for name, shape in self.shapes.items()
            if not name.startswith("dense")
        }
        return params | self.mlp.init(rng, self.mlp_input_size)

    def __call__(self, params: Layers, fields: list[Array]) -> Array:
        parts = []
        for index, field in self.input_fields.items():
            x = fields[index]
            if field in self.embedded_fields:
                x = jnp.take(params[f"table{index}"], x, 0, mode="clip")
            elif field in self.convolutions:
                x = x if field in self.encoder.pools else as_image(field, x)
                for depth, conv in enumerate(self.convolutions[field]):
                    x = jax.nn.relu(conv(params[f"image{index}.conv{depth}"], x))
            parts.append(x.reshape(-1, math.prod(x.shape[1:])))
        return self.mlp(params, jnp.concatenate(parts, -1))


class EquinoxTorso:
    """A user's Equinox module: one encoded observation, nested like its space, to a vector."""

    def __init__(self, encoder: Encoder, factory: TorsoFactory) -> None:
        layout = encoder.layout
        self.layout, self.factory = layout, factory
        self.embedded_fields: list[Field] = []
        arrays, self.treedef, self.static = self._create_module(0)
        self.shapes = {name: array.shape for name, array in arrays.items()}
        output = jit(lambda: self(arrays, encoder(None, layout.allocate(1)))).eval_shape()
        if len(getattr(output, "shape", ())) != 2:
            raise SettingsError(
                f"torso must return one vector per observation, but it returned {output} for a "
                "batch of one. Flatten its output."
            )
        self.width = output.shape[1]
        self.activations = layout.row_bytes + 4 * self.width

    def _create_module(self, seed: int) -> tuple[Layers, Any, Any]:
        import equinox  # only users of this class pay for the import

        with jax.default_device("cpu"):
            module = self.factory(self.layout.space, key=jax.random.key(seed))
        trainable, static = equinox.partition(module, equinox.is_inexact_array)
        leaves, treedef = jax.tree.flatten(trainable)
        arrays = {f"torso{i}": np.asarray(leaf, np.float32) for i, leaf in enumerate(leaves)}
        return arrays, treedef, static

    def init(self, rng: np.random.Generator) -> Layers:
        return self._create_module(int(rng.integers(2**31)))[0]

    def __call__(self, params: Layers, fields: list[Array]) -> Array:
        import equinox

        trainable = jax.tree.unflatten(self.treedef, [params[name] for name in self.shapes])
        module = equinox.combine(trainable, self.static)
        features: Array = jax.vmap(module)(unflatten(self.layout.space, iter(fields)))
        return features
