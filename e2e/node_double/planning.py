"""From a container's spec to the plan that launch.py follows."""

import functools
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from node_double import environment
from node_double.api import Manifest
from node_double.container import message_file
from node_double.images import Image
from node_double.launch import Mount, Plan
from node_double.node import Node
from node_double.sandbox import Sandbox
from node_double.sources import Sources
from node_double.volumes import Volumes

DEFAULT_CAPABILITIES = {
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE"),
    *("NET_RAW", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
}
NOT_MODELLED = "lifecycle", "volumeDevices"


@functools.cache
def _capabilities() -> list[str]:
    """In the order of their numbers."""
    return subprocess.check_output(["setpriv", "--list-caps"], text=True).upper().split()


def _dropped(wishes: Manifest) -> list[int]:
    unwanted = set(wishes.get("drop", []))
    kept = {*wishes.get("add", []), *([] if "ALL" in unwanted else DEFAULT_CAPABILITIES - unwanted)}
    return [number for number, name in enumerate(_capabilities()) if name not in kept]


def _identity(security: Manifest, image: Image) -> tuple[int, int]:
    user, group = map(int, image.config.get("User", "0:0").split(":"))
    if "runAsUser" in security:
        user, group = security["runAsUser"], 0
    if security.get("runAsNonRoot") and user == 0:
        raise PermissionError("runAsNonRoot is set, and the container would run as root")
    return user, security.get("runAsGroup", group)


@dataclass
class Planner:
    node: Node
    pod: Manifest
    hostname: str
    folder: Path
    sandbox: Sandbox
    volumes: Volumes
    sources: Sources

    async def plan(self, container: Manifest, image: Image) -> Plan:
        if asked := [field for field in NOT_MODELLED if field in container]:
            raise NotImplementedError(f"the node is a test double, which has no {asked[0]}")
        security = self.pod["spec"].get("securityContext", {}) | container.get("securityContext", {})
        user, group = _identity(security, image)
        variables = await environment.variables(container, self.sources)
        usual = {
            "HOSTNAME": self.hostname,
            "HOME": "/" if user else "/tmp",
            "KUBERNETES_SERVICE_HOST": self.node.api_service,
            "KUBERNETES_SERVICE_PORT": "443",
        }
        folder = mkdtemp(dir=self.folder)
        message = message_file(folder)
        message.touch()
        message.chmod(0o666)
        shares_processes = self.pod["spec"].get("shareProcessNamespace", False)
        shared = ["net", "uts", "ipc", *["pid_for_children"] * shares_processes]
        return Plan(
            command=environment.command(container, image.config, variables),
            environment=usual | dict(each.split("=", 1) for each in image.config.get("Env", [])) | variables,
            working_folder=container.get("workingDir", "/"),
            user=user,
            group=group,
            dropped_capabilities=_dropped(security.get("capabilities", {})),
            may_escalate=security.get("allowPrivilegeEscalation", True),
            namespaces=[self.sandbox.namespace(kind) for kind in shared],
            shares_processes=shares_processes,
            image=str(image.root),
            folder=folder,
            mounts=[
                *self.volumes.mounts(container),
                Mount(str(message), container["terminationMessagePath"], False),
            ],
            is_read_only=security.get("readOnlyRootFilesystem", False),
        )
