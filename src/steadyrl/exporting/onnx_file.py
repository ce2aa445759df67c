"""Write and describe ONNX files. The optional onnx package is imported only on use."""

import os
from pathlib import Path

import jax

from steadyrl.errors import SettingsError, StorageError, import_optional
from steadyrl.policy.policy import Policy
from steadyrl.policy.torso import TorsoFactory
from steadyrl.runs.policy_source import PolicySource
from steadyrl.runtime.compiler import use_default_promotion
from steadyrl.storage import handle_write_errors, write_atomically


def export(
    policy: str | os.PathLike[str] | Policy,
    out: str | os.PathLike[str],
    *,
    torso: TorsoFactory | None = None,
    float32: bool = False,
) -> Path:
    """Export the greedy policy as an ONNX model, after verifying the model against the policy.

    The model takes raw observations and returns actions in the env's action space. Requires the
    `onnx` extra. See docs/deploying.md.

    Args:
        policy: A run directory, a policy file, a `Run` or a `Policy`.
        out: The path of the .onnx file to create. It must not exist.
        torso: The torso factory that the policy was trained with, if it has a custom torso.
        float32: Whether to convert float64 observations and actions to float32, which WebGPU
            requires.

    Returns:
        The path of the new file.

    Raises:
        SettingsError: `out` does not end in .onnx.
        StorageError: `out` already exists, or cannot be written.
        SteadyError: The policy uses an unsupported operation, or the model fails verification.
    """
    path = Path(out)
    if path.suffix.lower() != ".onnx":
        raise SettingsError(f"out must be the name of an .onnx file, not {path.name!r}.")
    if path.exists():
        raise StorageError(f"{path} already exists, and is never overwritten. Choose another path.")
    import_optional("onnx", "onnx")
    from steadyrl.exporting.model import build_verified_model  # imports onnx

    policy = PolicySource.from_argument(policy, torso).policy
    with jax.default_device("cpu"), jax.enable_x64(False), use_default_promotion():
        content = build_verified_model(policy, float32).SerializeToString()
    with handle_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return path


def describe_onnx_file(path: Path) -> list[str]:
    """Return one line for each input and output of an ONNX file."""
    import onnx

    graph, lines = onnx.load(path).graph, []
    for direction, values in (("Input", graph.input), ("Output", graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            shape = ", ".join(size.dim_param or str(size.dim_value) for size in tensor.shape.dim)
            lines.append(f"{direction:<8} {value.name}: {dtype} [{shape}]")
    return lines
