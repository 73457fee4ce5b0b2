"""Horovod's interface, on Roundel's engine. Import `horovod.torch` to train."""

# The Horovod release whose interface this is. Scripts compare against it.
__version__ = "0.28.1"
