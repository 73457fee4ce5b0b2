"""The rules. Each function describes the breaches that it finds."""

import graphlib
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from structure import python_files, rust_files

PURE_CRATES = ["roundel-membership", "roundel-planner"]
_IO_CRATES = re.compile(r"(tokio|rustls|hyper|kube-runtime|kube-client|mio|socket2|rustix|nix)(-.*)?")


def io_dependencies(workspace: Path, crate: str) -> list[str]:
    """Features count as they are when `crate` is built alone."""
    command = ["cargo", "tree", "--locked", "--edges=normal", "--prefix=none", f"--package={crate}"]
    tree = subprocess.run(command, cwd=workspace, stdout=subprocess.PIPE, text=True, check=True).stdout
    names = {line.split()[0] for line in tree.splitlines()}
    return [
        f"{crate} must do no I/O, but depends on {name}"
        for name in sorted(names)
        if _IO_CRATES.fullmatch(name)
    ]


def file_cycles(root: Path) -> Iterator[str]:
    """`root` is a Python package, or a crate's lib.rs or main.rs."""
    graph = python_files.dependencies(root) if root.is_dir() else rust_files.dependencies(root)
    folder = root if root.is_dir() else root.parent
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            yield f"{folder} has a cycle: " + " uses ".join(str(file.relative_to(folder)) for file in cycle)
            graph[cycle[0]].remove(cycle[1])
        else:
            return
