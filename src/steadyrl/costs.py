"""What the learner, the evaluation and the diagnostics must agree on about constrained costs."""

from collections.abc import Sequence

COST_KEY = "cost"  # in `info`, as Safety-Gymnasium names it
MAX_MULTIPLIER = 20.0  # at which the reward has almost no effect on the policy
# A policy that exceeds a limit although its cost outweighs the reward this much cannot meet it.
OUT_OF_REACH_MULTIPLIER = 3.0


def name_cost_columns(name: str, keys: Sequence[str]) -> dict[str, int]:
    """Map the columns of one metric to indices into `keys`. `name` itself is the first cost's."""
    named_columns = {f"{name}.{key}": index for index, key in enumerate(keys)}
    return {name: 0} | (named_columns if len(keys) > 1 else {})
