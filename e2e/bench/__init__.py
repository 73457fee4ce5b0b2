"""Benchmarks beside peers. Run them with `make bench`."""
