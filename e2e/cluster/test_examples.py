import re

from harness import examples
from harness.cluster import REPOSITORY
from harness.job import Job


def test_the_keras_example_trains_in_an_image_without_horovod(namespace):
    namespace.apply(*examples.load(namespace, "keras").values())
    job = Job(namespace, "keras")
    status = job.until_phase("Complete", seconds=240)
    assert len(status["membership"]["members"]) == 2 and status["restarts"] == 0
    assert examples.final_accuracy(job) > 90


def test_the_tutorials_job_is_accepted(namespace):
    (manifest,) = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/tutorial.md").read_text(), re.S)
    assert "train created" in namespace.kubectl("apply", "--dry-run=server", "--filename=-", stdin=manifest)


def test_the_benchmark_example_measures_each_size_between_two_nodes(namespace):
    namespace.apply(*examples.load(namespace, "benchmark").values())
    job = Job(namespace, "benchmark")
    first = job.until_phase("Complete", seconds=240)["membership"]["members"][0]["pod"]
    assert len({pod["spec"]["nodeName"] for pod in job.pods()}) == 2
    log = namespace.kubectl("logs", "--follow", first)
    assert "2 ranks on 2 workers, cpu" in log
    assert re.findall(r"(?m)^ *([\d,]+) +\d", log) == ["4", "4,096", "262,144", "4,194,304", "67,108,864"]
