"""Launchers."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, TypeVar

__all__ = ["run"]

_T = TypeVar("_T")
_Path = str | PathLike[str]


def run(
    func: Callable[..., _T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: _Path | None = None,
    host_discovery_script: _Path | None = None,
    start_timeout: int | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: _Path | None = None,
    disable_cache: bool | None = None,
    output_filename: _Path | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: str | Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[_T]:
    """Call `func` in several processes, as `horovodrun` would start them, and return its results by rank.

    The options are `horovodrun`'s flags. If a process fails, this raises `RuntimeError`.

    Args:
        func: The function. It travels by cloudpickle, as do its arguments and results.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        num_proc: How many processes to start.
        min_num_proc: Makes the job elastic. It waits while it has fewer processes.
        max_num_proc: The most processes that an elastic job takes.
        slots: The slots of a discovered host that is listed without any.
        reset_limit: How many changes of membership an elastic job may have before it fails.
        cooldown_range: The least and the most seconds for which a host that has failed is left out.
        hosts: The hosts and their slots, such as "gpu1:4,gpu2:4".
        hostfile: A file that lists them, in place of `hosts`.
        host_discovery_script: A program that prints the hosts of an elastic job.
        start_timeout: How many seconds the processes may take to start.
        ssh_port: The port of ssh on other hosts.
        ssh_identity_file: The private key for ssh.
        disable_cache: Ignored.
        output_filename: A folder that gets a copy of each rank's output.
        verbose: Whether the launcher says more.
        use_gloo: Ignored, since there is one way to start processes.
        use_mpi: Ignored too.
        mpi_args: Ignored too.
        network_interface: The deprecated name of `network_interfaces`.
        network_interfaces: The interfaces over which the ranks may connect.
        executable: The Python to start, by default this one.
        np: The deprecated name of `num_proc`.
        min_np: The deprecated name of `min_num_proc`.
        max_np: The deprecated name of `max_num_proc`.
    """
    from horovod.runner import _call

    if hosts is not None and hostfile is not None:
        raise ValueError("Give only one of hosts and hostfile.")
    if use_gloo and use_mpi:
        raise ValueError("Give only one of use_gloo and use_mpi.")
    interfaces = _renamed("network_interface", network_interface, "network_interfaces", network_interfaces)
    flags = {
        "num-proc": _renamed("np", np, "num_proc", num_proc),
        "min-np": _renamed("min_np", min_np, "min_num_proc", min_num_proc),
        "max-np": _renamed("max_np", max_np, "max_num_proc", max_num_proc),
        "slots-per-host": slots,
        "reset-limit": reset_limit,
        "hosts": hosts,
        "hostfile": hostfile,
        "host-discovery-script": host_discovery_script,
        "start-timeout": start_timeout,
        "ssh-port": ssh_port,
        "ssh-identity-file": ssh_identity_file,
        "output-filename": output_filename,
        "network-interfaces": interfaces if isinstance(interfaces, str | None) else ",".join(interfaces),
    }
    arguments = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    arguments += ["--blacklist-cooldown-range", *map(str, cooldown_range)] if cooldown_range else []
    arguments += ["--verbose"] if verbose else []
    return _call.launch(func, args, kwargs or {}, arguments, executable or sys.executable)


def _renamed(old: str, old_value: _T | None, new: str, new_value: _T) -> _T:
    if old_value is None:
        return new_value
    warnings.warn(f"{old} is deprecated. Use {new}.", DeprecationWarning, stacklevel=3)
    return old_value
