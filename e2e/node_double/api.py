"""The API server, under the node's own identity."""

import asyncio
import json
import logging
import ssl
from collections.abc import AsyncIterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

Manifest = dict[str, Any]

RETRY_SECONDS = 0.5
MAX_OBJECT_BYTES = 4 << 20


def now(precision: str = "seconds") -> str:
    return datetime.now(timezone.utc).isoformat(timespec=precision).replace("+00:00", "Z")


class Refused(Exception):
    """The API server's answer to a request that it understood."""


class Credentials(NamedTuple):
    authority: Path
    certificate: Path
    key: Path

    def tls(self, purpose: ssl.Purpose) -> ssl.SSLContext:
        context = ssl.create_default_context(purpose, cafile=self.authority)
        context.load_cert_chain(self.certificate, self.key)
        context.verify_mode = ssl.CERT_REQUIRED
        return context


class Api:
    def __init__(self, server: str, credentials: Credentials) -> None:
        connector = aiohttp.TCPConnector(ssl=credentials.tls(ssl.Purpose.SERVER_AUTH))
        self._session = aiohttp.ClientSession(server, connector=connector, read_bufsize=MAX_OBJECT_BYTES)

    async def get(self, path: str) -> Manifest:
        return await self.send("GET", path)

    async def send(self, method: str, path: str, body: Manifest | None = None) -> Manifest:
        """Like a kubelet, it waits out a server that is away or overloaded."""
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{kind}"}
        while True:
            try:
                async with self._session.request(method, path, json=body, headers=headers) as response:
                    if response.ok:
                        return dict(await response.json())
                    if response.status < 500 and response.status != 429:
                        raise Refused((await response.json())["message"])
                    logging.warning("%s %s: %s", method, path, await response.text())
            except (aiohttp.ClientError, TimeoutError) as error:
                logging.warning("%s %s: %r", method, path, error)
            await asyncio.sleep(RETRY_SECONDS)

    async def watch(self, path: str, fields: str) -> AsyncIterator[dict[str, Manifest]]:
        """Yield all objects with these fields, by UID, whenever one has changed."""
        path = f"{path}?fieldSelector={fields}"
        while True:
            listing = await self.get(path)
            objects = {each["metadata"]["uid"]: each for each in listing["items"]}
            yield objects
            since = listing["metadata"]["resourceVersion"]
            try:
                async with self._session.get(
                    f"{path}&watch=1&timeoutSeconds=240&resourceVersion={since}", raise_for_status=True
                ) as response:
                    async for line in response.content:
                        event = json.loads(line)
                        if event["type"] == "ERROR":
                            break
                        uid = event["object"]["metadata"]["uid"]
                        objects[uid] = event["object"]
                        if event["type"] == "DELETED":
                            del objects[uid]
                        yield objects
            except (aiohttp.ClientError, TimeoutError) as error:
                logging.warning("watching %s: %r", path, error)
                await asyncio.sleep(RETRY_SECONDS)
