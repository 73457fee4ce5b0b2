"""Which files of a Python package import which, also inside functions."""

import ast
from collections.abc import Iterator
from pathlib import Path


def _imported_names(file: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def dependencies(package: Path) -> dict[Path, set[Path]]:
    files = {
        ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): file
        for file in package.rglob("*.py")
    }
    # A name with a stub is the native module, and not something that its package defines.
    native = {f"{package.name}.{stub.stem}" for stub in package.glob("*.pyi")}

    def defining_file(name: str) -> Path | None:
        return None if name in native else files.get(name) or files.get(name.rpartition(".")[0])

    return {
        file: {used for name in _imported_names(file) if (used := defining_file(name))} - {file}
        for file in files.values()
    }
