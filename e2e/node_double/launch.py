"""Run one command in a new or a running container, and exit as it does.

It is a program of its own, since a process with threads cannot change its mount namespace. The plan
comes in a file, since an argument or a variable holds only 128 KiB. Its second argument names that
descriptor. On the one named by its first it writes a line with the command's process id, and then
any reason why it did not start.
"""

import ctypes
import json
import os
import signal
import sys
import warnings  # noqa: F401  os.execvpe imports it, when Python's files are already out of reach
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

START_FAILED = 128
MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 1, 32, 1 << 12, 1 << 14, 1 << 18
PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS = 24, 38

libc = ctypes.CDLL(None, use_errno=True)


class Mount(NamedTuple):
    source: str
    target: str
    is_read_only: bool


class Plan(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    working_folder: str
    user: int
    group: int
    dropped_capabilities: list[int]
    may_escalate: bool
    namespaces: list[str]
    shares_processes: bool
    image: str
    folder: str
    mounts: list[Mount]
    is_read_only: bool
    beside: int | None = None
    """The first process of the running container to enter."""


def check(result: int, subject: object) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(subject))


def mount(source: str, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = source.encode(), bytes(target), kind.encode(), ctypes.c_ulong(flags), options.encode()
    check(libc.mount(*arguments), target)


def mount_fresh(kind: str, target: Path, flags: int = 0, options: str = "") -> None:
    target.mkdir(exist_ok=True)
    mount(kind, target, kind, flags, options)


def bind(source: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if Path(source).is_dir():
        target.mkdir(exist_ok=True)
    elif not target.exists():
        target.touch()
    mount(source, target, flags=MS_BIND | MS_REC)


def protect(target: Path) -> None:
    # In a user namespace, a mount must keep the restrictions that it came with.
    kept = os.statvfs(target).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    mount("", target, flags=MS_REMOUNT | MS_BIND | MS_RDONLY | kept)


def join(namespace: str) -> None:
    with Path(namespace).open("rb") as handle:
        os.setns(handle)


def build_root(plan: Plan) -> Path:
    root, upper, work = (Path(plan.folder, name) for name in ("root", "upper", "work"))
    upper.mkdir()
    work.mkdir()
    mount_fresh("overlay", root, options=f"lowerdir={plan.image},upperdir={upper},workdir={work},userxattr")
    mount_fresh("proc", root / "proc")
    mount_fresh("sysfs", root / "sys", MS_RDONLY)
    mount_fresh("tmpfs", root / "dev", options="mode=755")
    for device in "null", "zero", "full", "random", "urandom":
        bind(f"/dev/{device}", root / "dev" / device)
    for name, number in ("fd", ""), ("stdin", 0), ("stdout", 1), ("stderr", 2):
        (root / "dev" / name).symlink_to(f"/proc/self/fd/{number}")
    mounts = sorted(
        (root / target.lstrip("/"), source, read_only) for source, target, read_only in plan.mounts
    )
    for target, source, _ in mounts:
        bind(source, target)
    (root / plan.working_folder.lstrip("/")).mkdir(parents=True, exist_ok=True)
    for target, _, read_only in [*mounts, (root, "", plan.is_read_only)]:
        if read_only:
            protect(target)
    return root


def give_up_privileges(plan: Plan) -> None:
    for capability in plan.dropped_capabilities:
        check(libc.prctl(PR_CAPBSET_DROP, capability, 0, 0, 0), f"capability {capability}")
    if not plan.may_escalate:
        check(libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "no new privileges")
    # So that the user can open /dev/stdout and /dev/stderr.
    for descriptor in 1, 2:
        os.fchown(descriptor, plan.user, plan.group)
    os.setgroups([])
    os.setgid(plan.group)
    os.setuid(plan.user)


def become_command(plan: Plan) -> NoReturn:
    if plan.beside is None:
        os.chroot(build_root(plan))
    else:
        root = os.open(f"/proc/{plan.beside}/root", os.O_DIRECTORY)
        join(f"/proc/{plan.beside}/ns/mnt")
        os.fchdir(root)
        os.chroot(".")
    os.chdir(plan.working_folder)
    os.setsid()
    give_up_privileges(plan)
    for inherited in signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(inherited, signal.SIG_DFL)
    os.execvpe(plan.command[0], plan.command, plan.environment)


def kill_leftovers() -> None:
    """With neither a cgroup nor a PID namespace of its own, a container is known by its mount namespace."""
    ours = Path("/proc/self/ns/mnt").readlink()
    found = True
    while found:
        found = False
        for pid in {int(each.name) for each in Path("/proc").glob("[0-9]*")} - {os.getpid()}:
            with suppress(OSError):
                if Path(f"/proc/{pid}/ns/mnt").readlink() == ours:
                    os.kill(pid, signal.SIGKILL)
                    found = True


def main() -> int:
    report = int(sys.argv[1])
    with os.fdopen(int(sys.argv[2])) as plan_file:
        plan = Plan(*json.load(plan_file))
    os.set_inheritable(report, False)
    for namespace in plan.namespaces:
        join(namespace)
    if plan.beside is not None:
        join(f"/proc/{plan.beside}/ns/pid")
    else:
        os.unshare(os.CLONE_NEWNS | (0 if plan.shares_processes else os.CLONE_NEWPID))
        mount("", Path("/"), flags=MS_REC | MS_PRIVATE)
    if (pid := os.fork()) == 0:
        # The node's /proc gives the id by which the node knows this process.
        os.write(report, f"{Path('/proc/self').readlink()}\n".encode())
        try:
            become_command(plan)
        except OSError as error:
            os.write(report, f"cannot run {plan.command[0]}: {error}".encode())
            os._exit(START_FAILED)
    os.close(report)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if plan.shares_processes and plan.beside is None:
        kill_leftovers()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main())
