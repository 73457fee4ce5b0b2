import sys
from pathlib import Path

from structure.rules import PURE_CRATES, file_cycles, io_dependencies

workspace = Path()
roots = [
    *workspace.glob("*/*/src/lib.rs"),
    *workspace.glob("*/*/src/main.rs"),
    *(file.parent for file in workspace.glob("e2e/*/__init__.py")),
    workspace / "worker-runtime/python/horovod",
]
breaches = [breach for root in sorted(roots) for breach in file_cycles(root)]
breaches += [breach for crate in PURE_CRATES for breach in io_dependencies(workspace, crate)]
sys.exit("\n".join(breaches) or None)
