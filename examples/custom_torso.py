"""A custom feature extractor: an Equinox module that replaces the hidden layers.

python examples/custom_torso.py
"""

import equinox as eqx
import jax

import steadyrl


class ResidualTorso(eqx.Module):
    """Maps one standardized, unbatched observation to a feature vector."""

    input_layer: eqx.nn.Linear
    residual_layer: eqx.nn.Linear

    def __init__(self, observation_space, *, key):
        input_key, residual_key = jax.random.split(key)
        self.input_layer = eqx.nn.Linear(observation_space.shape[0], 32, key=input_key)
        self.residual_layer = eqx.nn.Linear(32, 32, key=residual_key)

    def __call__(self, observation):
        features = jax.nn.tanh(self.input_layer(observation))
        return features + jax.nn.gelu(self.residual_layer(features))


run = steadyrl.train("CartPole-v1", torso=ResidualTorso)
policy = steadyrl.load(run.path, torso=ResidualTorso)  # a policy file contains no code
print(f"Mean return: {steadyrl.evaluate(policy, 'CartPole-v1').mean}")
