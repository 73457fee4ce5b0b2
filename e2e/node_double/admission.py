"""The kubelet's own check of a pod that was bound to its node, with or without a scheduler."""

from fractions import Fraction

from node_double import quantities
from node_double.api import Manifest


def _request(container: Manifest, resource: str) -> Fraction:
    return quantities.parse(container.get("resources", {}).get("requests", {}).get(resource, "0"))


def _need(spec: Manifest, resource: str) -> Fraction:
    if resource == "pods":
        return Fraction(1)
    init = spec.get("initContainers", [])
    lasting = [*spec["containers"], *(each for each in init if each.get("restartPolicy") == "Always")]
    together = sum((_request(each, resource) for each in lasting), Fraction(0))
    return max([together, *(_request(each, resource) for each in init)])


def refusal(spec: Manifest, node: Manifest, admitted: list[Manifest]) -> Manifest | None:
    """The reason and the message of the pod's status, if `node` cannot run it beside the `admitted` specs."""
    if not spec.get("nodeSelector", {}).items() <= node["metadata"]["labels"].items():
        return {"reason": "NodeAffinity", "message": "Pod was rejected: its nodeSelector does not match."}
    containers = [*spec["containers"], *spec.get("initContainers", [])]
    asked = {name for each in containers for name in each.get("resources", {}).get("requests", {})}
    for resource in "pods", *sorted(asked):
        room = quantities.parse(node["status"]["allocatable"].get(resource, "0"))
        if sum(_need(each, resource) for each in [spec, *admitted]) > room:
            message = f"Pod was rejected: the node has too little {resource}."
            return {"reason": f"OutOf{resource}", "message": message}
    return None
