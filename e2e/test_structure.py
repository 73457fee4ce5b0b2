"""The checks of `python -m structure` can fail."""

import pytest

from harness.cluster import REPOSITORY
from structure.rules import file_cycles, io_dependencies


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_crate_that_does_io_is_found():
    found = io_dependencies(REPOSITORY, "roundel-controller")
    assert {"tokio", "rustls", "kube-runtime"} <= {breach.split()[-1] for breach in found}


@pytest.mark.parametrize(
    ("second", "has_cycle"),
    [
        ("use crate::{First as Other};", True),
        ("fn make() { super::first::First::new(); }", True),
        ("use crate::first::{self, *};", True),
        ('// crate::First\nconst TEXT: &str = "crate::First";', False),
        ("#[cfg(test)]\nmod tests {\n    use crate::First;\n}\n", False),
    ],
)
def test_a_cycle_in_a_crate_is_found_through_re_exports(tmp_path, second, has_cycle):
    root = "mod first;\nmod second;\npub use first::First;\npub use second::Second;"
    write(tmp_path, {"lib.rs": root, "first.rs": "use crate::Second;", "second/mod.rs": second})
    assert len(list(file_cycles(tmp_path / "lib.rs"))) == has_cycle


def test_a_cycle_in_a_package_is_found_through_an_import_in_a_function(tmp_path):
    write(tmp_path, {"p/a.py": "from p.b import name", "p/b.py": "def name():\n    from p import a"})
    (cycle,) = file_cycles(tmp_path / "p")
    assert "a.py uses b.py" in cycle
