"""Batches of host envs: in this process, in worker processes, or in a vector env."""
