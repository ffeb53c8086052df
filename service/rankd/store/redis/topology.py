"""Routing: which Redis server owns each hash tag. That is either the only server or one node of a cluster.

rankd does not use redis-py's cluster client, which retries for seconds and has no circuit breaker for each node. With
only 18 hash tags, routing is a small table. The table comes from CLUSTER SLOTS. If a server refuses that command, the
table is learned from its MOVED and CROSSSLOT replies.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from redis.asyncio.connection import parse_url
from redis.crc import key_slot
from redis.exceptions import RedisError

from rankd.errors import RankdError, StoreUnavailable
from rankd.store.backend import gather_all
from rankd.store.journal import STREAMS
from rankd.store.redis.layout import STREAM_KEYS
from rankd.store.redis.node import Command, CrossSlot, Moved, RedisNode

Address = tuple[Any, Any]  # host and port

_DISCOVERY_PAUSE_SECONDS = 0.2  # while calls to a cluster fail, it is asked for its slots at most this often
_MAX_REDIRECTS = 3
_SLOT_OF_TAG = {tag: key_slot(tag.encode()) for tag in STREAMS}


class _SlotRange(NamedTuple):
    """One row of the reply to CLUSTER SLOTS."""

    first: int
    last: int
    addresses: list[Address]  # the primary, and then its replicas


class RedisTopology:
    """The servers behind a Redis URL. It sends each call to the one that owns the call's hash tag."""

    def __init__(self, url: str, ranking_timeout: float) -> None:
        """The URL may name several nodes of a cluster, separated by commas."""
        try:
            seeds = _parse_seeds(url)
            self._nodes = {
                (seed.get("host"), seed.get("port", 6379)): RedisNode(seed, ranking_timeout) for seed in seeds
            }
        except ValueError, TypeError, RedisError:
            raise RankdError("RANKD_STORE is not a valid Redis URL; expected redis://host:port/db.") from None
        self._options = seeds[0]
        self._ranking_timeout = ranking_timeout
        self._seeds = set(self._nodes)
        self._owners = dict.fromkeys(STREAMS, next(iter(self._nodes.values())))
        self._is_cluster: bool | None = None  # None until a server has answered
        self._discovery: asyncio.Task[None] | None = None
        self._discovery_started_at = 0.0
        self._owners_verified = False

    async def close(self) -> None:
        if self._discovery:
            self._discovery.cancel()
            await asyncio.gather(self._discovery, return_exceptions=True)
        await asyncio.gather(*(node.close() for node in self._nodes.values()))

    async def call(self, tag: str, *commands: Command, quick: bool = False) -> list[Any]:
        """Run the commands on the node that owns `tag`, following redirects, and return their replies.

        A `quick` call is one that a ranking waits for, and it has the ranking's timeout. After a redirect all the
        commands are sent again, so a call with several commands must be idempotent.
        """
        if self._is_cluster is None and not quick:
            await asyncio.shield(self._start_discovery())
        redirects = 0
        while True:
            node = self._owners[tag]
            try:
                return await (node.call_for_ranking(commands) if quick else node.call(commands))
            except StoreUnavailable as error:
                if isinstance(error, Moved | CrossSlot):
                    self._is_cluster = True
                if self._is_cluster and time.monotonic() > self._discovery_started_at + _DISCOVERY_PAUSE_SECONDS:
                    self._start_discovery()
                redirects += 1
                if not isinstance(error, Moved) or redirects > _MAX_REDIRECTS:
                    raise
                if error.slot != _SLOT_OF_TAG[tag]:  # the commands span several tags
                    raise CrossSlot(str(error)) from None
                self._owners[tag] = self._node_at((error.host or node.host, error.port))

    async def run_grouped[T](self, tags: Sequence[str], run: Callable[[str, list[int]], Awaitable[T]]) -> list[T]:
        """Split a batch into the groups that one command can span, call `run` for each group, and return the results.

        `tags` holds the hash tag of each element of the batch. `run` receives a tag to send to and the indices of the
        group's elements. On a single server the whole batch is one group, and on a cluster each tag is a group.
        """
        if self._is_cluster is None:
            await asyncio.shield(self._start_discovery())
        if tags and not self._is_cluster:
            with suppress(CrossSlot):  # the server enforces slots although it did not list them
                return [await run(tags[0], list(range(len(tags))))]
        groups = defaultdict(list)
        for k, tag in enumerate(tags):
            groups[tag].append(k)
        return await gather_all([run(tag, indices) for tag, indices in groups.items()])

    async def one_tag_per_node(self, *, verify: bool = False) -> list[str]:
        """Return one tag for each node that owns any, for a command that must reach them all.

        The first call, and any call with `verify`, first sends a command to every tag, so that redirects correct the
        routing table.
        """
        if verify or not self._owners_verified:
            for tag in STREAMS:
                await self.call(tag, ("EXISTS", STREAM_KEYS[tag]))
            self._owners_verified = True
        return list({node: tag for tag, node in self._owners.items()}.values())

    def _node_at(self, address: Address) -> RedisNode:
        if address not in self._nodes:
            host, port = address
            self._nodes[address] = RedisNode(self._options | {"host": host, "port": port}, self._ranking_timeout)
        return self._nodes[address]

    def _start_discovery(self) -> asyncio.Task[None]:
        """Return the task that refreshes the routing table, and start one unless it is running."""
        if self._discovery is None or self._discovery.done():
            self._discovery = asyncio.create_task(self._discover())
            self._discovery_started_at = time.monotonic()
        return self._discovery

    async def _discover(self) -> None:
        """Ask all nodes for the slots and use the first answer. Waiting for a hung node would delay the next try."""
        nodes = [node for node in self._nodes.values() if node.is_available] or self._nodes.values()
        queries = [asyncio.ensure_future(_query_slots(node)) for node in nodes]
        try:
            for answer in asyncio.as_completed(queries):
                with suppress(StoreUnavailable):
                    return await self._update_owners(*await answer)
        finally:
            for query in queries:
                query.cancel()
            await asyncio.gather(*queries, return_exceptions=True)

    async def _update_owners(self, answering: RedisNode, ranges: list[_SlotRange] | None) -> None:
        """Update the routing table from one node's answer, and close the nodes that have left the cluster."""
        self._is_cluster = bool(self._is_cluster) or ranges is not None
        if ranges is None:
            if self._is_cluster:  # the node that answered will redirect to whichever node replaces a dead one
                self._owners |= {tag: answering for tag, node in self._owners.items() if not node.is_available}
            return
        members = {address: self._node_at(address) for slots in ranges for address in slots.addresses}
        for first, last, addresses in ranges:
            primary = members[addresses[0]]
            self._owners |= {tag: primary for tag, slot in _SLOT_OF_TAG.items() if first <= slot <= last}
        if members:
            for address in self._nodes.keys() - members.keys() - self._seeds:
                if self._nodes[address] not in self._owners.values():
                    await self._nodes.pop(address).close()


def _parse_seeds(url: str) -> list[Any]:
    """Return redis-py's connection options for each of the hosts that the URL names."""
    parts = urlsplit(url)
    login, at, hosts = parts.netloc.rpartition("@")
    return [parse_url(f"{parts.scheme}://{login}{at}{host}{parts.path}?{parts.query}") for host in hosts.split(",")]


async def _query_slots(node: RedisNode) -> tuple[RedisNode, list[_SlotRange] | None]:
    """Return the node with its cluster's slot ranges, or with None if it is in no cluster or refuses to list them."""
    (reply,) = await node.round_trip([("CLUSTER", "SLOTS")])
    if isinstance(reply, Exception):
        return node, None
    return node, [
        _SlotRange(first, last, [(host.decode() if host else node.host, port) for host, port, *_ in members])
        for first, last, *members in reply
    ]
