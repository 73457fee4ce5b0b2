"""A pod's volumes, and the files that a kubelet adds to each container."""

import asyncio
import shutil
from pathlib import Path

from node_double.api import Manifest
from node_double.launch import Mount
from node_double.sandbox import run
from node_double.sources import Sources

DEFAULT_SHARED_MEMORY = {"medium": "Memory", "sizeLimit": "64Mi"}


def _resolver(pod: Manifest, dns: str) -> str:
    spec = pod["spec"]
    if spec["dnsPolicy"] == "None":
        return "".join(f"nameserver {each}\n" for each in spec["dnsConfig"]["nameservers"])
    if spec["dnsPolicy"] == "Default" or (spec.get("hostNetwork") and spec["dnsPolicy"] == "ClusterFirst"):
        return ""
    domains = f"{pod['metadata']['namespace']}.svc.cluster.local svc.cluster.local cluster.local"
    return f"search {domains}\nnameserver {dns}\noptions ndots:5\n"


def _hosts(pod: Manifest, hostname: str) -> str:
    names = [hostname]
    if (subdomain := pod["spec"].get("subdomain")) and not pod["spec"].get("hostNetwork"):
        names.insert(0, f"{hostname}.{subdomain}.{pod['metadata']['namespace']}.svc.cluster.local")
    return f"127.0.0.1 localhost\n::1 localhost\n{pod['status']['podIP']} {' '.join(names)}\n"


class Volumes:
    def __init__(self, folder: Path, pod: Manifest, sources: Sources) -> None:
        self._folder, self._pod, self._sources = folder, pod, sources
        self.places: dict[str, Path] = {}
        self._in_memory: list[Path] = []

    async def add_standard_files(self, hostname: str, dns: str) -> None:
        await self._empty(self._folder / "shm", DEFAULT_SHARED_MEMORY)
        (self._folder / "resolv.conf").write_text(_resolver(self._pod, dns))
        (self._folder / "hosts").write_text(_hosts(self._pod, hostname))

    async def prepare(self) -> None:
        """Called again, it renews tokens and takes up edits of ConfigMaps."""
        for volume in self._pod["spec"].get("volumes", []):
            self.places[volume["name"]] = await self._provide(volume)

    def mounts(self, container: Manifest) -> list[Mount]:
        usual = {"/dev/shm": "shm", "/etc/resolv.conf": "resolv.conf", "/etc/hosts": "hosts"}
        mounts = {target: Mount(str(self._folder / name), target, False) for target, name in usual.items()}
        for each in container.get("volumeMounts", []):
            source = self.places[each["name"]] / each.get("subPath", "")
            if "subPath" in each and not source.exists():
                source.mkdir(parents=True)
            mounts[each["mountPath"]] = Mount(str(source), each["mountPath"], each.get("readOnly", False))
        return list(mounts.values())

    async def remove(self) -> None:
        if self._in_memory:
            await run("umount", "--lazy", *map(str, self._in_memory))
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    async def _provide(self, volume: Manifest) -> Path:
        place = self._folder / "named" / str(volume["name"])
        match volume:
            case {"hostPath": {"path": path}}:
                return Path(path)
            case {"persistentVolumeClaim": claim}:
                return await self._provide(volume={"name": "", **await self._sources.claimed_volume(claim)})
            case {"emptyDir": settings}:
                await self._empty(place, settings)
            case {"projected": projected}:
                for projection in projected["sources"]:
                    ((kind, source),) = projection.items()
                    await self._project(place, kind, source, projected["defaultMode"])
            case _:
                ((kind, source),) = (each for each in volume.items() if each[0] != "name")
                await self._project(place, kind, source, source.get("defaultMode", 0o644))
        return place

    async def _empty(self, place: Path, settings: Manifest) -> None:
        if place.exists():
            return
        place.mkdir(parents=True)
        place.chmod(0o777)
        if settings.get("medium") == "Memory":
            size = settings.get("sizeLimit", "50%").removesuffix("i")
            await run("mount", "--types=tmpfs", f"--options=size={size}", "tmpfs", str(place))
            self._in_memory.append(place)

    async def _project(self, place: Path, kind: str, source: Manifest, mode: int) -> None:
        if kind == "serviceAccountToken":
            files = {source["path"]: await self._sources.token(source)}
        elif kind == "downwardAPI":
            files = {each["path"]: self._sources.field(each["fieldRef"]).encode() for each in source["items"]}
        elif kind in ("configMap", "secret"):
            files = await self._sources.contents(kind, source)
            if "items" in source:
                files = {each["path"]: files[each["key"]] for each in source["items"]}
        else:
            raise NotImplementedError(f"the node is a test double, which has no {kind} volumes")
        place.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            draft = self._folder / "draft"
            draft.write_bytes(content)
            draft.chmod(mode)
            draft.replace(place / name)
