"""Policy inference: observation encoding, layers, networks, and the policy file."""
