"""Layers as pure functions. Each layer's parameters are one matrix whose last row is the bias.

SOAP can then precondition the bias as one more input, and the layer is stored as one tensor.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

MAX_PATCHES = 100  # up to this many, im2col and a matmul are faster than a convolution
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def init_orthogonal(
    rng: np.random.Generator, shape: tuple[int, ...], gain: float, random_bias: bool = False
) -> NDArray[np.float32]:
    """Initialize a layer orthogonally, with zero bias unless `random_bias`.

    It uses NumPy, which avoids a compilation.
    """
    input_size, output_size = shape[0] - (not random_bias), shape[1]
    q, r = np.linalg.qr(
        rng.standard_normal((max(input_size, output_size), min(input_size, output_size)))
    )
    q = gain * q * np.sign(np.diag(r))
    layer = np.zeros(shape, np.float32)
    layer[:input_size] = q if input_size >= output_size else q.T
    return layer


class DenseParams(NamedTuple):
    """A layer's matrix split in advance, so that inference does not slice it at every step."""

    weight: Array  # [inputs, outputs]
    bias: Array  # [1, outputs]

    @classmethod
    def from_matrix(cls, layer: Array | DenseParams) -> DenseParams:
        return layer if isinstance(layer, DenseParams) else cls(layer[:-1], layer[-1:])


def apply_dense(layer: Array | DenseParams, x: Array) -> Array:
    """Map [B, inputs] to [B, outputs]."""
    weight, bias = DenseParams.from_matrix(layer)
    return x @ weight + bias


def _standardize(x: Array) -> tuple[Array, Array]:
    centered = x - x.mean(-1)[..., None]
    scale = jax.lax.rsqrt((centered**2).mean(-1) + 1e-5)[..., None]
    return centered * scale, scale


@jax.custom_jvp
def layer_norm(x: Array) -> Array:
    return _standardize(x)[0]


@layer_norm.defjvp
def _compute_layer_norm_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Custom JVP. Autodiff would alter the forward pass, so XLA could not deduplicate it."""
    (y, scale), tangent = _standardize(*primals), tangents[0]
    return y, scale * (
        tangent - tangent.mean(-1)[..., None] - y * (tangent * y).mean(-1)[..., None]
    )


class MLP(NamedTuple):
    """A stack of hidden layers."""

    widths: tuple[int, ...]
    activation: str
    layer_norm: bool
    prefix: str = ""

    def get_output_width(self, input_size: int) -> int:
        return (input_size, *self.widths)[-1]

    def get_shapes(self, input_size: int) -> dict[str, tuple[int, ...]]:
        pairs = enumerate(itertools.pairwise((input_size, *self.widths)))
        return {
            f"{self.prefix}dense{depth}": (rows + 1, columns) for depth, (rows, columns) in pairs
        }

    def init(self, rng: np.random.Generator, input_size: int) -> dict[str, Any]:
        # With zero bias, layer norm would discard the input's magnitude and be singular at 0.
        return {
            name: init_orthogonal(rng, shape, math.sqrt(2), self.layer_norm and depth == 0)
            for depth, (name, shape) in enumerate(self.get_shapes(input_size).items())
        }

    def __call__(self, params: dict[str, Any], x: Array) -> Array:
        for name in self.get_shapes(0):
            x = apply_dense(params[name], x)
            x = ACTIVATIONS[self.activation](layer_norm(x) if self.layer_norm else x)
        return x


def apply_gru(layer: Array, input_projection: Array, hidden_state: Array) -> Array:
    """Return the next GRU state, [B, H], from the [B, 3H] input projection (Cho et al., 2014)."""
    reset_x, update_x, candidate_x = jnp.split(input_projection, 3, -1)
    reset_h, update_h, candidate_h = jnp.split(apply_dense(layer, hidden_state), 3, -1)
    update_gate = jax.nn.sigmoid(update_x + update_h)
    return update_gate * hidden_state + (1 - update_gate) * jnp.tanh(
        candidate_x + jax.nn.sigmoid(reset_x + reset_h) * candidate_h
    )


def _convolve_nhwc(image: Array, kernel: Array, padding: int = 0) -> Array:
    layouts, paddings = ("NHWC", "HWIO", "NHWC"), [(padding, padding)] * 2
    return jax.lax.conv_general_dilated(image, kernel, (1, 1), paddings, dimension_numbers=layouts)


@jax.custom_vjp
def convolve(image: Array, kernel: Array) -> Array:
    """Convolve a [B, H, W, C] image with a [K, K, C, F] kernel, without padding."""
    return _convolve_nhwc(image, kernel)


def _convolve_backward(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    """Custom VJP. Inside a loop, XLA's CPU convolution is many times slower in other layouts."""
    image, kernel = residuals
    kernel_gradient = _convolve_nhwc(image.transpose(3, 1, 2, 0), cotangent.transpose(1, 2, 0, 3))
    image_gradient = _convolve_nhwc(cotangent, kernel[::-1, ::-1].mT, len(kernel) - 1)
    return image_gradient, kernel_gradient.transpose(1, 2, 0, 3)


convolve.defvjp(lambda *inputs: (_convolve_nhwc(*inputs), inputs), _convolve_backward)


class Convolution(NamedTuple):
    kernel: int  # a multiple of the stride
    stride: int
    filters: int

    def get_output_size(self, size: int) -> int:
        return -(-size // self.stride) - self.kernel // self.stride + 1

    def __call__(self, layer: Array, image: Array) -> Array:
        """Map [B, H, W, C] to [B, get_output_size(H), get_output_size(W), filters].

        A space-to-depth transform first folds the stride into the channels, which is faster.
        """
        _, height, width, channels = image.shape
        stride, block_kernel = self.stride, self.kernel // self.stride
        image = jnp.pad(image, [(0, 0), (0, -height % stride), (0, -width % stride), (0, 0)])
        rows, columns = image.shape[1] // stride, image.shape[2] // stride
        blocks = image.reshape(-1, rows, stride, columns, stride * channels).swapaxes(2, 3)
        block_channels = stride * stride * channels
        blocks = blocks.reshape(-1, rows, columns, block_channels)
        if block_kernel > 1 and rows * columns > MAX_PATCHES:
            weight, bias = DenseParams.from_matrix(layer)
            return (
                convolve(blocks, weight.reshape(block_kernel, block_kernel, block_channels, -1))
                + bias[None, None]
            )
        # Without the barrier, XLA would recompute the blocks for each shifted slice.
        blocks = jax.lax.optimization_barrier(blocks)
        rows, columns = self.get_output_size(height), self.get_output_size(width)
        shifts = [
            blocks[:, y : y + rows, x : x + columns]
            for y, x in np.ndindex(block_kernel, block_kernel)
        ]
        patches = jnp.concatenate(shifts, -1).reshape(-1, block_kernel**2 * block_channels)
        return apply_dense(layer, patches).reshape(-1, rows, columns, self.filters)


def get_light_convolutions(height: int, width: int) -> tuple[Convolution, ...]:
    """Return the CNN for a pooled image. Non-overlapping first-layer patches keep it cheap."""
    if min(height, width) >= 28:
        return Convolution(3, 3, 16), Convolution(4, 2, 32), Convolution(4, 2, 64)
    return get_nature_convolutions(height, width)


def get_nature_convolutions(height: int, width: int) -> tuple[Convolution, ...]:
    """Return the CNN of Mnih et al. (2015) if the image is large enough, else a smaller one."""
    if min(height, width) >= 36:
        return Convolution(8, 4, 32), Convolution(4, 2, 64), Convolution(3, 1, 64)
    if min(height, width) >= 14:
        return Convolution(4, 2, 16), Convolution(4, 2, 32)
    return (Convolution(3, 1, 16),)
