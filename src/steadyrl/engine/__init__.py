"""The JAX and host runners, which build the same `Rollout` and call the same `Learner.learn`."""
