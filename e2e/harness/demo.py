"""Train the Fashion-MNIST example across pods, show its progress, and check the result."""

import os
import re
import sys
import time
from pathlib import Path

import yaml

from harness import manifests
from harness.cluster import (
    REPOSITORY,
    CommandFailed,
    Manifest,
    Namespace,
    is_lab,
    operator,
    scratch_namespace,
)
from harness.job import Job

EXAMPLE = "manifests/examples/fashion-mnist"
LEAST_ACCURACY = 88.0
# Another cluster may have gigabytes of image to pull.
START_WITHIN = 1200


def example(namespace: Namespace) -> list[Manifest]:
    objects = {
        each["kind"]: each
        for each in yaml.safe_load_all(namespace.kubectl("kustomize", str(REPOSITORY / EXAMPLE)))
    }
    job = manifests.with_pytorch(objects["HorovodJob"])
    if storage_class := os.environ.get("STORAGE_CLASS"):
        objects["PersistentVolumeClaim"]["spec"]["storageClassName"] = storage_class
    elif not is_lab():
        print("STORAGE_CLASS names no ReadWriteMany class, so the model goes to an emptyDir.")
        claim = objects.pop("PersistentVolumeClaim")
        for volume in manifests.pod_spec(job)["volumes"]:
            if volume.pop("persistentVolumeClaim", {}).get("claimName") == claim["metadata"]["name"]:
                volume["emptyDir"] = {}
    return list(objects.values())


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

    job.until("Running", has_started, START_WITHIN)


def check(job: Job) -> str:
    pods = job.pods()
    logs = [job.log(index) for index in range(len(pods))]
    accuracy = float(re.findall(r"test accuracy ([\d.]+)%", logs[0])[-1])
    weights = [re.findall(r"weights (\w+)", log)[-1] for log in logs]
    nodes = {pod["spec"]["nodeName"] for pod in pods}
    if accuracy < LEAST_ACCURACY:
        raise CommandFailed(f"The test accuracy is {accuracy}%, under {LEAST_ACCURACY}%.")
    if len(set(weights)) != 1:
        raise CommandFailed(f"The ranks' weights differ: {weights}")
    if is_lab():
        if len(nodes) < 2:
            raise CommandFailed(f"All workers ran on {nodes}.")
        volume = job.namespace.get("persistentvolumeclaim", job.name)["spec"]["volumeName"]
        folder = Path(job.namespace.get("persistentvolume", volume)["spec"]["hostPath"]["path"])
        if not (folder / "fashion-mnist.pt").exists():
            raise CommandFailed("The model is not on its volume.")
    return (
        f"{len(pods)} workers on {len(nodes)} nodes reached {accuracy}% test accuracy, "
        "with the same weights on every rank"
    )


def main() -> None:
    with operator(), scratch_namespace("roundel-demo") as namespace:
        started = time.monotonic()
        print(f"\nApplying {EXAMPLE}\n{namespace.apply(*example(namespace))}")
        job = Job(namespace, "fashion-mnist")
        await_start(job)
        show(namespace, "get", "hvd")
        show(namespace, "get", "pods", "--output=custom-columns=NAME:.metadata.name,NODE:.spec.nodeName")
        print(f"\n$ kubectl logs --follow {job.pod_name(0)}")
        with namespace.stream("logs", "--follow", job.pod_name(0)) as lines:
            sys.stdout.writelines(lines)
        job.until_phase("Complete")
        show(namespace, "get", "hvd")
        print(f"\n{check(job)}, in {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    try:
        main()
    except (CommandFailed, TimeoutError) as error:
        sys.exit(f"The demo failed. {error}")
