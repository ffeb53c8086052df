"""Which Redis server has a hash tag: the only one, or a node of a cluster.

redis-py's cluster client retries for seconds and has no breaker for each node. With 18 tags, routing is a small table.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio.connection import parse_url
from redis.crc import key_slot
from redis.exceptions import RedisError

from rankd.errors import RankdError, StoreUnavailable
from rankd.store.journal import STREAMS
from rankd.store.node import Command, Moved, Node

Address = tuple[Any, Any]
_LOOK_PAUSE = 0.2  # seconds between two looks at a cluster that has a fault


class Nodes:
    def __init__(self, url: str, patience: float) -> None:
        """The URL may name several nodes of a cluster, with commas between."""
        try:
            parts = urlsplit(url)
            login, at, hosts = parts.netloc.rpartition("@")
            urls = (f"{parts.scheme}://{login}{at}{host}{parts.path}?{parts.query}" for host in hosts.split(","))
            seeds: list[Any] = list(map(parse_url, urls))
            self._nodes = {(seed.get("host"), seed.get("port", 6379)): Node(seed, patience) for seed in seeds}
        except ValueError, TypeError, RedisError:
            raise RankdError("RANKD_STORE is not a valid Redis URL; expected redis://host:port/db.") from None
        self._options, self._patience, self._seeds = seeds[0], patience, set(self._nodes)
        self._owners = dict.fromkeys(STREAMS, next(iter(self._nodes.values())))
        self._clustered: bool | None = None
        self._look: asyncio.Task[None] | None = None
        self._looked = 0.0

    async def close(self) -> None:
        if self._look:
            self._look.cancel()
            await asyncio.gather(self._look, return_exceptions=True)
        await asyncio.gather(*(node.close() for node in self._nodes.values()))

    async def call(self, tag: str, *commands: Command, quick: bool = False) -> list[Any]:
        """A `quick` call is one that a ranking waits for."""
        if self._clustered is None and not quick:
            await self._looking()
        try:
            try:
                return await (self._owners[tag].quickly(commands) if quick else self._owners[tag].call(commands))
            except Moved:
                await asyncio.wait([self._looking()], timeout=self._patience if quick else None)
                return await (self._owners[tag].quickly(commands) if quick else self._owners[tag].call(commands))
        except StoreUnavailable:
            if self._clustered and time.monotonic() > self._looked + _LOOK_PAUSE:
                self._looking()
            raise

    async def groups(self, tags: Sequence[str]) -> dict[str, list[int]]:
        """Which of these tags one command can span, as their indices by the tag to send it to."""
        if self._clustered is None:
            await self._looking()
        found = defaultdict(list)
        for k, tag in enumerate(tags):
            found[tag if self._clustered else tags[0]].append(k)
        return found

    async def each(self) -> list[str]:
        """A tag for each node that has any."""
        return list({id(self._owners[tag]): tag for tag in await self.groups(STREAMS)}.values())

    def _looking(self) -> asyncio.Task[None]:
        if self._look is None or self._look.done():
            self._look, self._looked = asyncio.create_task(self._find_owners()), time.monotonic()
        return self._look

    async def _find_owners(self) -> None:
        """From the first node to answer. One that hangs would hold up the next look."""
        nodes = {address: node for address, node in self._nodes.items() if node.answers} or self._nodes
        asked = [asyncio.ensure_future(_slots(address, node)) for address, node in nodes.items()]
        try:
            for answer in asyncio.as_completed(asked):
                with suppress(StoreUnavailable):
                    return await self._adopt(await answer)
        finally:
            for question in asked:
                question.cancel()
            await asyncio.gather(*asked, return_exceptions=True)

    async def _adopt(self, ranges: list[tuple[int, int, list[Address]]] | None) -> None:
        self._clustered = bool(self._clustered) or ranges is not None
        members = {address for _, _, addresses in ranges or () for address in addresses}
        for host, port in members - self._nodes.keys():
            self._nodes[host, port] = Node(self._options | {"host": host, "port": port}, self._patience)
        for first, last, addresses in ranges or ():
            self._owners |= {
                tag: self._nodes[addresses[0]] for tag in STREAMS if first <= key_slot(tag.encode()) <= last
            }
        for address in self._nodes.keys() - members - self._seeds if members else ():
            if self._nodes[address] not in self._owners.values():
                await self._nodes.pop(address).close()


async def _slots(address: Address, node: Node) -> list[tuple[int, int, list[Address]]] | None:
    """Ranges of slots, each with its primary and then its replicas; None for a server that is in no cluster."""
    (found,) = await node.exchange([("CLUSTER", "SLOTS")])
    if isinstance(found, Exception):
        return None
    return [
        (first, last, [(host.decode() if host else address[0], port) for host, port, *_ in members])
        for first, last, *members in found
    ]
