import subprocess
import textwrap

import pytest

from harness import cluster
from harness.job import Job
from harness.script_job import script_job


@pytest.fixture(scope="session", autouse=True)
def operator():
    with cluster.operator() as namespace:
        yield namespace


@pytest.fixture
def namespace(operator):
    with cluster.scratch_namespace("roundel-test") as namespace:
        yield namespace
        # Shown only if the test fails.
        for command in [
            ["get", "hvd,pods", "--output=wide"],
            ["logs", "--selector=roundel.dev/job", "--prefix"],
        ]:
            subprocess.run(["kubectl", "--namespace", namespace.name, *command], check=False)


@pytest.fixture
def submit(namespace):
    """Applies manifests, of which the last is a job."""

    def submit(*manifests):
        namespace.apply(*manifests)
        return Job(namespace, manifests[-1]["metadata"]["name"])

    return submit


@pytest.fixture
def python_job():
    def python_job(source, name="net", **spec):
        return script_job(name, textwrap.dedent(source).encode(), [], **spec)

    return python_job


@pytest.fixture
def trainer(python_job):
    """A job that trains until rank 0 finds the file /dev/shm/finish."""
    source = """
        import os, time, torch, horovod.torch as hvd
        print("pid", os.getpid())
        hvd.init()
        model = torch.nn.Linear(8, 1)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.01))
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        step = 0
        while not hvd.broadcast_object(os.path.exists("/dev/shm/finish")):
            optimizer.zero_grad()
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            print("step", step := step + 1)
            time.sleep(0.1)
        print("rank", hvd.rank(), "of", hvd.size(), "weights", model.weight.tolist())
    """
    return lambda **spec: python_job(source, **spec)
