"""Which Redis server has a hash tag: the only one, or a node of a cluster.

redis-py's cluster client retries for seconds and has no breaker for each node. With 18 tags, routing is a small table.
The table comes from CLUSTER SLOTS, and where a server refuses that command, from its MOVED and CROSSSLOT replies.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio.connection import parse_url
from redis.crc import key_slot
from redis.exceptions import RedisError

from rankd.errors import RankdError, StoreUnavailable
from rankd.store.backend import together
from rankd.store.journal import STREAMS
from rankd.store.redis.node import Command, CrossSlot, Moved, RedisNode

Address = tuple[Any, Any]
Ranges = list[tuple[int, int, list[Address]]]  # of slots, each with its primary and then its replicas
_LOOK_PAUSE = 0.2  # seconds between two looks at a cluster that has a fault
_REDIRECTS = 3
_SLOTS = {tag: key_slot(tag.encode()) for tag in STREAMS}


class RedisTopology:
    def __init__(self, url: str, patience: float) -> None:
        """The URL may name several nodes of a cluster, with commas between."""
        try:
            parts = urlsplit(url)
            login, at, hosts = parts.netloc.rpartition("@")
            urls = (f"{parts.scheme}://{login}{at}{host}{parts.path}?{parts.query}" for host in hosts.split(","))
            seeds: list[Any] = list(map(parse_url, urls))
            self._nodes = {(seed.get("host"), seed.get("port", 6379)): RedisNode(seed, patience) for seed in seeds}
        except ValueError, TypeError, RedisError:
            raise RankdError("RANKD_STORE is not a valid Redis URL; expected redis://host:port/db.") from None
        self._options, self._patience, self._seeds = seeds[0], patience, set(self._nodes)
        self._owners = dict.fromkeys(STREAMS, next(iter(self._nodes.values())))
        self._clustered: bool | None = None
        self._look: asyncio.Task[None] | None = None
        self._looked = 0.0
        self._surveyed = False

    async def close(self) -> None:
        if self._look:
            self._look.cancel()
            await asyncio.gather(self._look, return_exceptions=True)
        await asyncio.gather(*(node.close() for node in self._nodes.values()))

    async def call(self, tag: str, *commands: Command, quick: bool = False) -> list[Any]:
        """A `quick` call is one that a ranking waits for. Several commands must be safe to repeat."""
        if self._clustered is None and not quick:
            await asyncio.shield(self._looking())
        redirects = 0
        while True:
            node = self._owners[tag]
            try:
                return await (node.quickly(commands) if quick else node.call(commands))
            except StoreUnavailable as error:
                if isinstance(error, Moved | CrossSlot):
                    self._clustered = True
                if self._clustered and time.monotonic() > self._looked + _LOOK_PAUSE:
                    self._looking()
                if not isinstance(error, Moved) or (redirects := redirects + 1) > _REDIRECTS:
                    raise
                if error.slot != _SLOTS[tag]:  # the commands span several tags
                    raise CrossSlot(str(error)) from None
                self._owners[tag] = self._node_at((error.host or node.host, error.port))

    async def by_tag[T](self, tags: Sequence[str], step: Callable[[str, list[int]], Awaitable[T]]) -> list[T]:
        """Run a step for each group of tags that one command can span. It gets a tag to send to, and their indices."""
        if self._clustered is None:
            await asyncio.shield(self._looking())
        if tags and not self._clustered:
            with suppress(CrossSlot):
                return [await step(tags[0], list(range(len(tags))))]
        groups = defaultdict(list)
        for k, tag in enumerate(tags):
            groups[tag].append(k)
        return await together([step(tag, indices) for tag, indices in groups.items()])

    async def each(self, *, survey: bool = False) -> list[str]:
        """A tag for each node that has any. The first call, and any with `survey`, checks where each tag is now."""
        if survey or not self._surveyed:
            for tag in STREAMS:
                await self.call(tag, ("EXISTS", f"rankd:{{{tag}}}:journal"))
            self._surveyed = True
        return list({node: tag for tag, node in self._owners.items()}.values())

    def _node_at(self, address: Address) -> RedisNode:
        if address not in self._nodes:
            self._nodes[address] = RedisNode(self._options | {"host": address[0], "port": address[1]}, self._patience)
        return self._nodes[address]

    def _looking(self) -> asyncio.Task[None]:
        if self._look is None or self._look.done():
            self._look, self._looked = asyncio.create_task(self._find_owners()), time.monotonic()
        return self._look

    async def _find_owners(self) -> None:
        """From the first node to answer. One that hangs would hold up the next look."""
        nodes = [node for node in self._nodes.values() if node.answers] or self._nodes.values()
        asked = [asyncio.ensure_future(_slots(node)) for node in nodes]
        try:
            for answer in asyncio.as_completed(asked):
                with suppress(StoreUnavailable):
                    return await self._adopt(*await answer)
        finally:
            for question in asked:
                question.cancel()
            await asyncio.gather(*asked, return_exceptions=True)

    async def _adopt(self, asked: RedisNode, ranges: Ranges | None) -> None:
        self._clustered = bool(self._clustered) or ranges is not None
        if ranges is None:
            if self._clustered:  # the node that answered will redirect to whichever replaces a dead one
                self._owners |= {tag: asked for tag, node in self._owners.items() if not node.answers}
            return
        members = {address: self._node_at(address) for _, _, addresses in ranges for address in addresses}
        for first, last, addresses in ranges:
            self._owners |= {tag: members[addresses[0]] for tag, slot in _SLOTS.items() if first <= slot <= last}
        for address in self._nodes.keys() - members.keys() - self._seeds if members else ():
            if self._nodes[address] not in self._owners.values():
                await self._nodes.pop(address).close()


async def _slots(node: RedisNode) -> tuple[RedisNode, Ranges | None]:
    """The ranges are None for a server that is in no cluster, or does not tell."""
    (found,) = await node.exchange([("CLUSTER", "SLOTS")])
    if isinstance(found, Exception):
        return node, None
    return node, [
        (first, last, [(host.decode() if host else node.host, port) for host, port, *_ in members])
        for first, last, *members in found
    ]
