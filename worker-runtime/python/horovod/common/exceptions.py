"""Horovod's exceptions."""


class HorovodInternalError(RuntimeError):
    """A collective failed: the ranks disagreed about it, or one of them is gone."""


class _NonRetryableError(HorovodInternalError):
    """No new membership would help, so it passes through `elastic.run`."""


class _MismatchError(_NonRetryableError):
    """The ranks disagreed. That is a bug in the script."""


class _JoinedError(_MismatchError):
    """The collective needs every rank, and some have called `join`."""


class _IncompatibleStateError(_MismatchError):
    """Some ranks cannot take over the state of rank 0. `obstacles` says why, by rank."""

    def __init__(self, obstacles: dict[int, str]) -> None:
        super().__init__(obstacles)
        self.obstacles = obstacles

    def narrow_to(self, rank: int) -> None:
        """Have a rank that ends with this error give its own reason, and not the first rank's."""
        if rank in self.obstacles:
            self.obstacles = {rank: self.obstacles[rank]}

    def __str__(self) -> str:
        rank, obstacle = next(iter(self.obstacles.items()))
        return f"Rank {rank} cannot take over the state of rank 0: {obstacle}"


class _DeviceError(_NonRetryableError):
    """The process can no longer use its GPU."""


class _OutOfMemoryError(_NonRetryableError):
    """A collective found no memory on the GPU."""


def _is_out_of_memory(error: BaseException | None) -> bool:
    """The frameworks' classes go by their names, so that none must be imported."""
    names = {"MemoryError", "OutOfMemoryError", "ResourceExhaustedError", _OutOfMemoryError.__name__}
    return any(kind.__name__ in names for kind in type(error).__mro__)


class HostsUpdatedInterrupt(RuntimeError):
    """The job's membership has changed. `elastic.run` catches this, and goes on with the new one.

    Args:
        skip_sync: Whether this rank can go on without taking over the state of rank 0.
    """

    def __init__(self, skip_sync: bool) -> None:
        super().__init__("The job's membership has changed.")
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """Horovod raises this if it was built for another version of a framework. Roundel never does.

    Args:
        name: The framework.
        version: The version that it was built for.
        installed_version: The version that is installed.
    """

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"Built for {name} {version}, but {installed_version} is installed.")
        self.name, self.version, self.installed_version = name, version, installed_version
