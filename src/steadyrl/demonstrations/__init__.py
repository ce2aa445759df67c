"""Demonstrations: reading logs, querying a controller, and cloning its actions."""
