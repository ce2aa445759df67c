"""JAX envs, which are compiled together with the learner."""
