"""Job planning, the training loop and its observers, and multi-run execution."""
