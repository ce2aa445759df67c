import jax
import numpy as np

from steadyrl.runtime.cpu_client import get_cpu_devices
from steadyrl.runtime.packed_tree import MAX_PACKED_SIZE, PackedTree


def test_pack_and_unpack_round_trip_on_host_and_under_jit():
    rng = np.random.default_rng(0)
    shapes = [(), (0,), (3, 1, 2), (MAX_PACKED_SIZE,), (MAX_PACKED_SIZE + 1,)]
    tree = {
        "floats": [np.float32(rng.normal(size=shape)) for shape in shapes],
        "count": np.int32(2**24 + 1),
    }
    packed = PackedTree.pack(tree)
    assert len(jax.tree.leaves(packed)) == 3
    for unpacked in (
        packed.unpack(),
        jax.jit(PackedTree.unpack)(packed),
        jax.jit(PackedTree.pack)(tree).unpack(),
    ):
        np.testing.assert_equal(jax.device_get(unpacked), tree)
        assert jax.tree.map(np.shape, unpacked) == jax.tree.map(np.shape, tree)


def test_private_cpu_client_leaves_initialized_default_backend_unchanged():
    default_devices = jax.devices("cpu")
    private_devices = get_cpu_devices(3, False)
    assert len(private_devices) == 3
    assert not {*private_devices} & {*default_devices}
    assert jax.devices("cpu") == default_devices
    assert jax.config.read("jax_cpu_enable_async_dispatch")
