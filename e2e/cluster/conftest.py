import os
import re
import subprocess
import textwrap
from itertools import pairwise
from pathlib import Path

import pytest

from harness import cluster
from harness.cluster import REPOSITORY, eventually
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
def horovod(namespace, monkeypatch):
    """Runs `kubectl horovod` in the test's namespace."""
    folder = REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"
    assert (folder / "kubectl-horovod").exists(), "Run `cargo build --package roundel-kubectl`."
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    # kubectl finds a plugin only if its name comes before any flag.
    return lambda *arguments: cluster.run("kubectl", "horovod", "--namespace", namespace.name, *arguments)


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


TRAINER = Path(__file__).with_name("elastic_trainer.py").read_bytes()


class Training(Job):
    def steps(self, index):
        return [(int(step), int(size)) for step, size in re.findall(r"step (\d+) of (\d+)", self.log(index))]

    def until_training(self, index, size):
        """Waits until worker `index` has taken a few more steps at this size."""
        self.until_phase("Running")
        before = len(self.steps(index))
        eventually(
            f"steps on {size} ranks",
            lambda: [each[1] for each in self.steps(index)[before:][-3:]] == [size] * 3,
        )

    def repeated_steps(self, index):
        return sum(before - after + 1 for (before, _), (after, _) in pairwise(self.steps(index)))

    def signal(self, index, name):
        self.shell(index, f"kill -{name} {re.findall(r'pid (.+)', self.log(index))[-1]}")

    def finish(self, survivor, restarts=0):
        """The trainer itself checks the sampler's accounting."""
        self.shell(survivor, "touch /dev/shm/finish")
        status = self.until_phase("Complete")
        logs = [self.namespace.kubectl("logs", member["pod"]) for member in status["membership"]["members"]]
        assert len({re.search(r"weights .*", log)[0] for log in logs}) == 1
        slots = status["membership"]["members"][0]["slots"]
        assert status["restarts"] == restarts
        assert restarts or self.log(survivor).count("starting rank") == slots
        return status


@pytest.fixture
def elastic(namespace):
    def elastic(replicas, least, backoff_limit=0, change=lambda job: job, **spec):
        spec |= {"minReplicas": least} if least else {}
        code, job = script_job("net", TRAINER, [], replicas=replicas, backoffLimit=backoff_limit, **spec)
        namespace.apply(code, change(job))
        training = Training(namespace, "net")
        training.until_training(0, replicas * spec.get("slotsPerWorker", 1))
        return training

    return elastic
