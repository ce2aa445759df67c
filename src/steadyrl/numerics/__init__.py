"""Pure functions of arrays. Nothing here depends on envs or settings."""
