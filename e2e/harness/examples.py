"""The jobs under manifests/examples, fitted to the cluster at hand."""

import os
import re
from pathlib import Path

import yaml

from harness import manifests
from harness.cluster import REPOSITORY, CommandFailed, Manifest, Namespace, is_lab
from harness.job import Job


def load(namespace: Namespace, name: str) -> dict[str, Manifest]:
    """The example's objects, by kind."""
    text = namespace.kubectl("kustomize", str(REPOSITORY / "manifests/examples" / name))
    objects = {each["kind"]: each for each in yaml.safe_load_all(text)}
    spec = manifests.pod_spec(objects["HorovodJob"])
    is_tensorflow = spec["containers"][0]["image"].startswith("tensorflow/")
    (manifests.with_tensorflow if is_tensorflow else manifests.with_pytorch)(objects["HorovodJob"])
    for installer in spec.get("initContainers", []):
        installer["image"] = spec["containers"][0]["image"]
        if is_lab():
            # The lab reaches no package index, and its Python has all that the examples install.
            installer["command"] = ["true"]
    if "PersistentVolumeClaim" not in objects:
        return objects
    if storage_class := os.environ.get("STORAGE_CLASS"):
        objects["PersistentVolumeClaim"]["spec"]["storageClassName"] = storage_class
    elif not is_lab():
        print("STORAGE_CLASS names no ReadWriteMany class, so the job keeps no checkpoints.")
        objects["HorovodJob"]["spec"].pop("checkpoint", None)
        del objects["PersistentVolumeClaim"]
        for volume in spec["volumes"]:
            if volume.pop("persistentVolumeClaim", None):
                volume["emptyDir"] = {}
    return objects


def lab_volume(job: Job) -> Path:
    """Where the job's claim lies on this machine."""
    volume = job.namespace.get("persistentvolumeclaim", job.name)["spec"]["volumeName"]
    return Path(job.namespace.get("persistentvolume", volume)["spec"]["hostPath"]["path"])


def final_accuracy(job: Job) -> float:
    """In percent. It also checks that the finished job's ranks have the same weights."""
    logs = [job.namespace.kubectl("logs", member["pod"]) for member in job.status()["membership"]["members"]]
    weights = [re.findall(r"weights (\w+)", log)[-1] for log in logs]
    if len(set(weights)) != 1:
        raise CommandFailed(f"The ranks' weights differ: {weights}")
    return float(re.findall(r"test accuracy ([\d.]+)%", logs[0])[-1])
