"""Train the examples across pods, drain a node under the elastic one, and check the results."""

import sys
import time

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import examples
from harness.cluster import CommandFailed, Manifest, Namespace, is_lab, operator, scratch_namespace
from harness.job import Job

MIN_ACCURACY = 88.0
# Another cluster may have gigabytes of image to pull.
START_TIMEOUT = 1200


def show(namespace: Namespace, *arguments: str) -> None:
    print(f"\n$ kubectl {' '.join(arguments)}\n{namespace.kubectl(*arguments)}", end="")


def await_start(job: Job) -> None:
    shown = set()

    def has_started(status: Manifest) -> bool:
        if (message := status.get("message")) and message not in shown:
            shown.add(message)
            print(message)
        return bool(
            status["phase"] == "Running" and all(pod["status"]["phase"] == "Running" for pod in job.pods())
        )

    job.until("Running", has_started, START_TIMEOUT)


def start(namespace: Namespace, example: str) -> Job:
    print(f"\nApplying manifests/examples/{example}")
    print(namespace.apply(*examples.load(namespace, example).values()))
    job = Job(namespace, example)
    await_start(job)
    show_workers(job)
    return job


def show_workers(job: Job) -> None:
    show(job.namespace, "get", "hvd", job.name)
    columns = "--output=custom-columns=NAME:.metadata.name,NODE:.spec.nodeName"
    show(job.namespace, "get", "pods", f"--selector=roundel.dev/job={job.name}", columns)


def follow_to_the_end(job: Job, pod: str) -> str:
    print(f"\n$ kubectl logs --follow {pod}")
    with job.namespace.stream("logs", "--follow", pod) as lines:
        sys.stdout.writelines(lines)
    job.until_phase("Complete")
    show(job.namespace, "get", "hvd", job.name)
    accuracy = examples.final_accuracy(job)
    if accuracy < MIN_ACCURACY:
        raise CommandFailed(f"The test accuracy is {accuracy}%, under {MIN_ACCURACY}%.")
    return f"reached {accuracy}% test accuracy, with the same weights on every rank"


def train_undisturbed(namespace: Namespace) -> str:
    job = start(namespace, "fashion-mnist")
    result = follow_to_the_end(job, job.pod_name(0))
    nodes = {pod["spec"]["nodeName"] for pod in job.pods()}
    if is_lab() and len(nodes) < 2:
        raise CommandFailed(f"All workers ran on {nodes}.")
    if is_lab() and not (examples.lab_volume(job) / "fashion-mnist.pt").exists():
        raise CommandFailed("The model is not on its volume.")
    return f"{len(job.pods())} workers on {len(nodes)} nodes {result}"


def train_through_a_drain(namespace: Namespace) -> str:
    job = start(namespace, "spot")
    members = job.until("a step", lambda status: status["progress"]["step"])["membership"]["members"]
    node = members[0]["node"]
    survivor = next((member["pod"] for member in members if member["node"] != node), None)
    if survivor is None and not is_lab():
        return f"With no second node to move to, the elastic job {follow_to_the_end(job, job.pod_name(0))}"
    try:
        workers = "--pod-selector=roundel.dev/job=spot"
        show(namespace, "drain", node, workers, "--delete-emptydir-data", "--timeout=5m")
        show_workers(job)
        result = follow_to_the_end(job, str(survivor))
    finally:
        namespace.kubectl("uncordon", node)
    print("", *(event for event in job.events() if event.startswith(("WorkerLost", "Resized"))), sep="\n")
    status = job.status()
    if status["restarts"] or status["progress"]["stepsLost"] or not status["progress"]["resizes"]:
        raise CommandFailed(f"The job did not simply carry on: {status}")
    if is_lab():
        logs = EventAccumulator(str(examples.lab_volume(job) / status["runId"] / "logs")).Reload()
        steps = [point.step for point in logs.Scalars("learning rate")]
        if steps != list(range(10, status["progress"]["step"] + 1, 10)):
            raise CommandFailed(f"The TensorBoard logs have a gap or a repeat: {steps}")
    return f"The elastic job lost rank 0's node and no step, and {result}"


def main() -> None:
    with operator(), scratch_namespace("roundel-demo") as namespace:
        started = time.monotonic()
        results = [train_undisturbed(namespace), train_through_a_drain(namespace)]
        print(
            "", *(f"{result}." for result in results), f"All in {time.monotonic() - started:.0f} s.", sep="\n"
        )


if __name__ == "__main__":
    try:
        main()
    except (CommandFailed, TimeoutError) as error:
        sys.exit(f"The demo failed. {error}")
