"""Checks of how the source is laid out: no cycle of files, and no I/O under the pure crates."""
