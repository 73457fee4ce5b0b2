import os
import subprocess
import sys
import textwrap

import pytest

from harness import doubles

# These run under horovodrun, started by test_backend.py.
collect_ignore = ["on_ranks"]

PRELUDE = """
import os, sys, time
import horovod.dlpack as hvd
import numpy as np
from framework_double import STREAM, SUM, Array, driver, release_exports, run_on_own_stream, start
from horovod._roundel import GpuStream, Operation, ReduceOp, ReduceSpec
from horovod.common._basics import engine
RANK = int(os.environ["HOROVOD_RANK"])
MAX = Operation.allreduce(ReduceSpec(ReduceOp.Max))

def until(condition):
    while not condition():
        time.sleep(0.005)

def tell(news):
    open(os.path.join(os.environ["DOUBLE_FOLDER"], news), "w").close()

def hear(news):
    until(lambda: os.path.exists(os.path.join(os.environ["DOUBLE_FOLDER"], news)))
"""


@pytest.fixture
def on_doubles(tmp_path):
    """Runs horovodrun with the doubles, and returns its exit code and output."""
    found = doubles.environment(tmp_path)

    def on_doubles(flags, *arguments, **variables):
        environment = (
            os.environ | found | {"PYTHONPATH": doubles.python_path(), "OMP_NUM_THREADS": "1"} | variables
        )
        command = ["horovodrun", *flags.split(), sys.executable, *arguments]
        result = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=200
        )
        return result.returncode, result.stdout

    return on_doubles


@pytest.fixture
def script(on_doubles):
    def script(flags, source, **variables):
        return on_doubles(flags, "-c", PRELUDE + textwrap.dedent(source), **variables)

    return script
