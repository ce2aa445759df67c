"""Env construction, validation and batching, for host (Python) envs and JAX envs."""
