import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(900)
# CI has two ranks under the oldest PyTorch.
@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.long), 3])
def test_the_suites_pass_on_every_rank(ranks):
    suites = sorted(Path(__file__).parent.glob("on_ranks/test_*.py"))
    inner = [sys.executable, "-m", "pytest", "-xq", "-W", "error", "-p", "no:cacheprovider", *suites]
    result = subprocess.run(["horovodrun", "-np", str(ranks), *inner], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(re.findall(r"<stdout>:\d+ passed in", result.stdout)) == ranks
