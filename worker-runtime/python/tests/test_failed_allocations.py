"""A framework that cannot allocate a collective's result."""

import subprocess
import sys

import pytest

SCRIPT = """
import horovod.numpy as hvd, numpy
hvd.init()
array = numpy.ones(1)

def fail(*arguments):
    raise {raised}

numpy.empty = fail
try:
    hvd.allgather(array)
except hvd.HorovodInternalError as error:
    print(type(error).__name__, error)
"""


@pytest.mark.parametrize("raised", ["MemoryError", "LookupError"])
def test_the_frameworks_error_is_quoted_and_lack_of_memory_is_told_apart(raised):
    source = SCRIPT.format(raised=f"{raised}('no room')")
    output = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout
    assert f"could not be allocated: {raised}: no room" in output
    assert output.startswith("_OutOfMemoryError") == (raised == "MemoryError")
