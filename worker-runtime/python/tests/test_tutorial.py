"""The tutorial's scripts, under the tutorial's commands."""

import re
import subprocess

import pytest

from harness.cluster import REPOSITORY

TUTORIAL = (REPOSITORY / "docs/tutorial.md").read_text()
PLAIN, ELASTIC = re.findall(r"```python\n(.*?)```", TUTORIAL, re.S)
ON_TWO, ON_THREE_HOSTS, WITH_CHECKPOINTS = re.findall(r"(?m)^[\w= ]*horovodrun -np .*train\.py$", TUTORIAL)


def losses(script, command, folder):
    (folder / "train.py").write_text(script)
    output = subprocess.run(
        command, shell=True, cwd=folder, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    return {int(epoch): float(loss) for epoch, loss in re.findall(r"epoch (\d+): loss (\S+)", output)}


@pytest.mark.parametrize(("script", "command"), [(PLAIN, ON_TWO), (ELASTIC, ON_THREE_HOSTS)], ids=["1", "2"])
def test_it_learns(script, command, tmp_path):
    found = losses(script, command, tmp_path)
    assert list(found) == [1, 2, 3, 4, 5] and found[5] < 0.01


@pytest.mark.long
def test_a_longer_run_resumes(tmp_path):
    losses(ELASTIC, WITH_CHECKPOINTS, tmp_path)
    assert max(longer := losses(ELASTIC.replace("< 5", "< 7"), WITH_CHECKPOINTS, tmp_path)) == 7
    assert min(longer) >= 5
