"""Experiments that consist of many runs: `compare` and `tune`."""
