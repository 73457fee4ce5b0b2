"""The same wheel in other environments: the oldest PyTorch and Python that it is for, and MXNet's own."""

import re
from pathlib import Path

import pytest

from harness.cluster import REPOSITORY
from harness.environments import RANK_SUITES, assert_suites_pass, run_in


@pytest.mark.timeout(900)
def test_the_suites_pass_on_the_oldest_pytorch():
    # PyTorch 2.1 has no GradScaler for the CPU. Its compiler turns step hooks off, so those suites are last.
    assert_suites_pass("older", 2, "-k", "not one_overflows and not gradient_scaler", *RANK_SUITES)


def test_the_suite_passes_on_mxnet():
    assert_suites_pass("mxnet", 3, Path(__file__).with_name("mxnet_on_ranks.py"))


@pytest.mark.parametrize("environment, example", [("mxnet", "mxnet"), (None, "numpy")])
def test_the_example_learns(environment, example):
    output = run_in(environment, 2, REPOSITORY / "manifests/examples" / example / "train.py")
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 90
