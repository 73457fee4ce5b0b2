import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    "suite", sorted(path.name for path in Path(__file__).parent.glob("on_ranks/test_*.py"))
)
def test_suite_passes_on_every_rank(suite, ranks):
    path = Path(__file__).parent / "on_ranks" / suite
    inner = [sys.executable, "-m", "pytest", "-xq", "-W", "error", "-p", "no:cacheprovider", path]
    result = subprocess.run(["horovodrun", "-np", str(ranks), *inner], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(re.findall(r"<stdout>:\d+ passed in", result.stdout)) == ranks
