"""The check for a machine with real GPUs."""
