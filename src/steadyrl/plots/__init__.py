"""Plots of a run. Only `charts` imports matplotlib."""
