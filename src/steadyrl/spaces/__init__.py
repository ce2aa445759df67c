"""Conversion between Gymnasium spaces and the flat arrays that networks and runners use."""

from steadyrl.spaces.env_spaces import Goals, Spaces, check_spaces
from steadyrl.spaces.masks import MASK_KEY

__all__ = ["MASK_KEY", "Goals", "Spaces", "check_spaces"]
