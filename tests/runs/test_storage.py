import tracemalloc

import numpy as np
from safetensors.numpy import load_file

from steadyrl.storage import load_tensors, save_tensors


def test_safetensors_reads_back_every_dtype_shape_and_memory_order(tmp_path):
    rng, tensors = np.random.default_rng(0), {}
    for dtype in ("?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"):
        for shape in ((), (0, 2), (3,), (3, 5)):
            tensors[f"é/{dtype}/{shape}"] = rng.uniform(0, 100, shape).astype(dtype).T
    save_tensors(tmp_path / "file", "policy", tensors, {"env": "größe"})
    loaded = load_file(tmp_path / "file")
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(loaded[name], tensor, strict=True)
    assert load_tensors(tmp_path / "file", "policy")[1]["env"] == "größe"


def test_save_tensors_does_not_copy_the_arrays(tmp_path):
    replay_buffer = np.ones(10**7, np.uint8)
    tracemalloc.start()
    save_tensors(tmp_path / "file", "checkpoint", {"replay": replay_buffer}, {})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < replay_buffer.nbytes / 10
