"""Process-level services: resource limits, child processes, signals and XLA configuration."""
