"""Horovod's exceptions."""


class HorovodInternalError(RuntimeError):
    """A collective failed: the ranks disagreed about it, or one of them is gone."""
