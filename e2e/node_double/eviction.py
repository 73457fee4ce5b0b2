"""A pod's own limits on local storage, for which the kubelet evicts it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from node_double import quantities
from node_double.api import Manifest
from node_double.container import Container


def _usage(folder: Path) -> int:
    total = 0
    with suppress(OSError):
        for path in folder.rglob("*"):
            total += path.lstat().st_blocks * 512
    return total


def _limit(container: Manifest) -> str | None:
    limit: str | None = container.get("resources", {}).get("limits", {}).get("ephemeral-storage")
    return limit


def _disk_volumes(spec: Manifest) -> dict[str, Manifest]:
    volumes = (each for each in spec.get("volumes", []) if "emptyDir" in each)
    return {each["name"]: each["emptyDir"] for each in volumes if not each["emptyDir"].get("medium")}


def has_limits(spec: Manifest) -> bool:
    sizes = (settings.get("sizeLimit") for settings in _disk_volumes(spec).values())
    return any(sizes) or any(map(_limit, spec["containers"]))


def excesses(spec: Manifest, containers: list[Container], places: dict[str, Path]) -> Iterator[str]:
    """A message for each limit that the pod is over. `places` has each volume's folder."""
    total = 0
    for name, settings in _disk_volumes(spec).items():
        total += (used := _usage(places[name]))
        if (limit := settings.get("sizeLimit")) and used > quantities.parse(limit):
            yield f'The emptyDir "{name}" is over its limit of {limit}.'
    for container in (each for each in containers if each.is_running):
        total += (used := _usage(Path(container.runs[-1].plan.folder, "upper")))
        if (limit := _limit(container.spec)) and used > quantities.parse(limit):
            yield f"The container {container.spec['name']} is over its ephemeral-storage limit of {limit}."
    limits = [quantities.parse(limit) for limit in map(_limit, spec["containers"]) if limit]
    if limits and total > sum(limits):
        yield "The pod is over the sum of its containers' ephemeral-storage limits."
