"""A factory for gymnax's DeepSea, with parameters that its registered id does not expose."""

from gymnax.environments.bsuite.deep_sea import DeepSea


def make(size, cost=0.0, shuffled=True):
    """If `shuffled`, the action that moves right differs between cells, as in bsuite."""
    env = DeepSea(size=size)
    return env, env.default_params.replace(unscaled_move_cost=cost, randomize_actions=shuffled)
