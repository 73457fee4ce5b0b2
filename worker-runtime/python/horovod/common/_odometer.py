"""Steps are counted by `_basics.runtime`. A test that needs a count from 0 can patch in a new `Runtime`."""

from horovod.common._basics import runtime as odometer

__all__ = ["odometer"]
