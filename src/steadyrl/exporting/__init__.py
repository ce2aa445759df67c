"""ONNX export: one file that maps raw observations to actions in the env's action space."""

from steadyrl.exporting.onnx_file import describe_onnx_file, export

__all__ = ["describe_onnx_file", "export"]
