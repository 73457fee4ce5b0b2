"""Startup, readiness and liveness probes."""

import asyncio
from collections.abc import AsyncIterator

import aiohttp

from node_double.api import Manifest
from node_double.container import Run


async def _ignore(stream: int, piece: bytes) -> None:
    pass


async def _attempt(probe: Manifest, run: Run, address: str) -> bool:
    if "exec" in probe:
        return await (await run.execute(probe["exec"]["command"])).finish(_ignore) == 0
    action = probe.get("httpGet") or probe["tcpSocket"]
    named = {each.get("name"): each["containerPort"] for each in run.spec.get("ports", [])}
    port = named.get(action["port"], action["port"])
    if "tcpSocket" in probe:
        (await asyncio.open_connection(address, port))[1].close()
        return True
    async with aiohttp.request("GET", f"http://{address}:{port}{action['path']}") as response:
        return response.ok


async def _verdicts(probe: Manifest, run: Run, address: str) -> AsyncIterator[bool]:
    """Each result that has come often enough in a row, until the run ends."""
    pause, last, streak = probe.get("initialDelaySeconds", 0), None, 0
    while not await run.changes.until(lambda: run.ending, pause):
        try:
            has_passed = await asyncio.wait_for(_attempt(probe, run, address), probe["timeoutSeconds"])
        except (OSError, aiohttp.ClientError):
            has_passed = False
        pause, streak, last = probe["periodSeconds"], streak + 1 if has_passed == last else 1, has_passed
        if streak >= probe["successThreshold" if has_passed else "failureThreshold"]:
            yield has_passed


async def _startup(probe: Manifest, run: Run, address: str) -> None:
    async for has_passed in _verdicts(probe, run, address):
        run.has_started = has_passed
        run.failed_probe = {} if has_passed else probe
        return run.changes.announce()


async def _readiness(probe: Manifest, run: Run, address: str) -> None:
    async for has_passed in _verdicts(probe, run, address):
        run.is_ready = has_passed
        run.changes.announce()


async def _liveness(probe: Manifest, run: Run, address: str) -> None:
    async for has_passed in _verdicts(probe, run, address):
        if not has_passed:
            run.failed_probe = probe
            return run.changes.announce()


async def follow(run: Run, address: str) -> None:
    """Follow the run's probes until it ends. The others wait for the startup probe to pass."""
    if "startupProbe" in run.spec:
        await _startup(run.spec["startupProbe"], run, address)
    if run.has_started:
        kinds = {"readinessProbe": _readiness, "livenessProbe": _liveness}.items()
        await asyncio.gather(
            *(check(run.spec[kind], run, address) for kind, check in kinds if kind in run.spec)
        )
