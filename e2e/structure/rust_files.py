"""Which files of a Rust crate use which, judged by the paths that they name. Tests are left out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

ItemPath = tuple[str, ...]

_COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|\br(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.S)
_TEST_MODULE = re.compile(r"#\[cfg\(test\)\]\s*(?:pub\S* )?mod \w+(?:;| \{.*?^\})", re.S | re.M)
_USE = re.compile(r"(\bpub\S* )?\buse ([\w:][^;]*);")
_MODULE = re.compile(r"\bmod (\w+);")


@dataclass
class _Module:
    file: Path
    parent: "_Module | None"
    children: "dict[str, _Module]" = field(default_factory=dict)
    imports: dict[str, ItemPath] = field(default_factory=dict)
    used_paths: set[ItemPath] = field(default_factory=set)


def _flatten(tokens: list[str], prefix: ItemPath) -> Iterator[tuple[str, ItemPath]]:
    """Consumes one tree of a `use`, and yields each name that it binds with that name's path."""
    while tokens and tokens[0] not in ",}":
        token = tokens.pop(0)
        if token == "{":
            while tokens[0] != "}":
                yield from _flatten(tokens, prefix)
                if tokens[0] == ",":
                    tokens.pop(0)
            tokens.pop(0)
            return
        if token == "as":
            yield tokens.pop(0), prefix
            return
        if token != "self" or not prefix:
            prefix += (token,)
    yield prefix[-1], prefix


def _load(file: Path, parent: _Module | None) -> _Module:
    module = _Module(file, parent)
    source = _TEST_MODULE.sub("", _COMMENT_OR_LITERAL.sub("", file.read_text()))
    body = _MODULE.sub("", _USE.sub("", source))
    for is_public, tree in _USE.findall(source):
        for name, path in _flatten(re.findall(r"\w+|[{},*]", tree), ()):
            module.imports[name] = path
            # To pass a name on is not to use it.
            if not is_public or re.search(rf"\b{re.escape(name)}\b", body):
                module.used_paths.add(path)
    module.used_paths |= {tuple(path.split("::")) for path in re.findall(r"(?<![\w:])\w+(?:::\w+)+", body)}
    folder = file.parent if file.stem in ("lib", "main", "mod") else file.with_suffix("")
    for name in _MODULE.findall(source):
        plain = folder / f"{name}.rs"
        module.children[name] = _load(plain if plain.exists() else folder / name / "mod.rs", module)
    return module


def _defining_module(module: _Module, path: ItemPath) -> _Module:
    for index, name in enumerate(path):
        if name == "crate":
            while module.parent:
                module = module.parent
        elif name == "super" and module.parent:
            module = module.parent
        elif name in module.children:
            module = module.children[name]
        elif name != "*" and module.imports.get(name, (name,))[0] != name:
            return _defining_module(module, module.imports[name] + path[index + 1 :])
        elif name != "self":
            break
    return module


def dependencies(crate_root: Path) -> dict[Path, set[Path]]:
    graph, unvisited = {}, [_load(crate_root, None)]
    while unvisited:
        module = unvisited.pop()
        unvisited += module.children.values()
        graph[module.file] = {_defining_module(module, path).file for path in module.used_paths} - {
            module.file
        }
    return graph
