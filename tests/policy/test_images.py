import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from steadyrl import A2C
from steadyrl.numerics.statistics import RunningMoments
from steadyrl.policy import layers
from steadyrl.policy.encoding import Encoder
from steadyrl.policy.network import Architecture, Network
from steadyrl.runtime.cpu_client import get_low_latency_cpu
from steadyrl.spaces import Spaces


def create_image_spaces(*shape):
    return Spaces(Box(0, 255, shape, np.uint8), Discrete(2))


@pytest.mark.parametrize(
    ("shape", "pooled_shape"),
    [((4, 84, 84), (42, 42, 4)), ((210, 160, 3), (42, 32, 3)), ((7, 200, 1), (7, 200, 1))],
)
def test_large_images_are_average_pooled(shape, pooled_shape):
    image = np.random.default_rng(0).integers(256, size=(1, *shape), dtype=np.uint8)
    spaces = create_image_spaces(*shape)
    (encoded,) = Encoder(spaces.observations, True)(None, spaces.pack([image]))
    channels_last = image.transpose(0, 2, 3, 1) if shape[0] == 4 else image
    pool_size = channels_last.shape[1] // pooled_shape[0]
    expected = (
        channels_last.reshape(1, pooled_shape[0], pool_size, pooled_shape[1], pool_size, -1).mean(
            (2, 4)
        )
        / 255
    )
    np.testing.assert_allclose(encoded, expected, rtol=1e-5)


def test_pixel_variance_includes_mean_variance_of_image():
    encoder, variance = Encoder(create_image_spaces(8, 8, 1).observations, True), np.zeros(64, "f")
    variance[0] = 64
    moments = RunningMoments(np.float32(1), np.zeros(64, "f"), jnp.array(variance))
    normalizer = encoder.create_normalizer(moments)
    np.testing.assert_allclose(normalizer.inverse_std[:2], [65**-0.5, 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "images", "convolution_count"),
    [
        ((7, 7, 3), "pooled", 0),
        ((10, 10, 4), "pooled", 1),
        ((4, 84, 84), "pooled", 3),
        ((4, 84, 84), "plain", 0),
        ((7, 7, 3), "nature", 1),
    ],
)
def test_cnn_depth_depends_on_image_shape_and_images_setting(shape, images, convolution_count):
    network = Network(create_image_spaces(*shape), Architecture.from_settings(A2C(images=images)))
    assert sum("conv" in name for name in network.shapes["actor"]) == convolution_count


@pytest.mark.parametrize(
    ("function", "reference", "shapes"),
    [
        (layers.convolve, layers._convolve_nhwc, [(2, 6, 5, 3), (3, 3, 3, 4)]),
        (layers.layer_norm, lambda x: layers._standardize(x)[0], [(3, 7)]),
    ],
)
def test_custom_gradients_match_autodiff(function, reference, shapes):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    cotangent = rng.standard_normal(reference(*inputs).shape, np.float32)
    custom_gradients, autodiff_gradients = (
        jax.vjp(f, *inputs)[1](cotangent) for f in (function, reference)
    )
    for actual, expected in zip(custom_gradients, autodiff_gradients, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_convolution_gradient_in_loop_keeps_nhwc_layout():
    def step(inputs, _):
        return jax.grad(lambda x: (layers.convolve(*x) ** 2).sum())(inputs), None

    inputs = (np.ones((2, 6, 5, 3), np.float32), np.ones((3, 3, 3, 4), np.float32))
    looped = jax.jit(lambda x: jax.lax.scan(step, x, length=3)[0])
    program = looped.lower(jax.device_put(inputs, get_low_latency_cpu())).compile().as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", program)) == {"b01f_01io->b01f"}
