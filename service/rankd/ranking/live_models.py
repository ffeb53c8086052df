"""The models that a worker serves.

`refresh` hot-swaps in the versions that the registry prefers. `follow_feed` reads the store's feed of changes, and
invalidates the cached items that were written.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from rankd.bundles.bundle import Bundle
from rankd.bundles.manifest import MANIFEST, BrokenBundle
from rankd.errors import InvalidRequest, RankdError, StoreUnavailable
from rankd.memory import release_memory
from rankd.ranking.background import BackgroundThread
from rankd.ranking.items import cache_keys
from rankd.ranking.live_counters import LiveCounters
from rankd.ranking.model import ServedModel
from rankd.registry.remote import open_registry
from rankd.registry.traffic_split import TrafficSplit, read_split
from rankd.registry.versions import default_model
from rankd.settings import Settings
from rankd.store.feature_store import FeatureStore
from rankd.store.journal import Cursor

log = logging.getLogger("rankd")

_WARM_SECONDS = 2.0  # A new version's item cache is warmed for this long at most,
_WARM_CHUNK = 32  # and this many items at a time.
_S3_WAIT_SECONDS = 1.0
_RETRY_SECONDS = 60.0  # A rejected version is tried again this often.
_LISTING_SECONDS = 1.0


class Rejection(NamedTuple):
    """Why a version could not be opened."""

    reason: str
    files: frozenset[tuple[str, int, int]]  # When these change, as when a copy ends, it is tried again at once.
    at: float


class LiveModels:
    """Holds the served version of each model, and what the worker knows of the store and the registry."""

    def __init__(self, settings: Settings, store: FeatureStore, counters: LiveCounters) -> None:
        self._settings, self._store, self._counters = settings, store, counters
        self.versions = open_registry(settings.models, refresh=False)
        self.split = TrafficSplit()
        self.emptied = 0  # how often the store was found emptied
        self.served: dict[str, ServedModel] = {}
        self.rejected: dict[tuple[str, str], Rejection] = {}
        # This is called with each newly served model, or with None when a version was rejected.
        self.on_load: Callable[[str, ServedModel | None], None] = lambda name, model: None
        self.store_answers = self.models_answer = True
        self._background = BackgroundThread()
        self._retired: list[ServedModel | None] = []
        self._warming: list[ServedModel] = []
        self._cursor: Cursor | None = None
        self._filled: bool | None = None  # None until the store has been asked
        self._reported_unfilled = False
        self._remote_calls: dict[Callable[..., None], asyncio.Task[None]] = {}

    def get(self, name: str | None, key: str = "") -> ServedModel | None:
        """Return the named model, else the one that the traffic split gives this key, else the default one.

        The result is None while no model has been published.
        """
        if name is None and self.split.shares:
            name = self.split.choose(key, self.served)
        if model := self.served.get(name or "main"):
            return model
        if name is None and (only := default_model(list(self.served))):
            return self.served[only]
        if not self.served and name in (None, "main"):
            return None
        problem = "no such model" if name else 'it is needed, since no model is called "main"'
        raise InvalidRequest("model", f"{problem}; the models are: {', '.join(self.served) or 'none yet'}")

    def lacks_data(self, model: ServedModel | None = None) -> bool:
        """Say whether this model, or any served one, has learned from users and items that the store was not given."""
        return self._filled is False and any(
            one.bundle.manifest.needs_load for one in ([model] if model else self.served.values())
        )

    async def follow_feed(self) -> None:
        """Apply the store's latest changes to the caches, and note whether the store answers and holds its data."""
        before = self._cursor
        try:
            # This is asked first, so that the feed then holds every change of the load that filled the store.
            filled = self._filled or await self._store.is_filled()
            cursor, changes = await self._store.changes(before)
            if emptied := before is not None and before.epoch != cursor.epoch:
                filled = await self._store.is_filled()
        except StoreUnavailable as error:
            if self.store_answers:
                log.warning("%s", error)
            self.store_answers = False
            return
        if not self.store_answers:
            log.info("The store answers again.")
        self.store_answers, self._cursor, self._filled = True, cursor, filled
        if emptied:
            self.emptied += 1
            log.error("The store has been emptied; `rankd restore` rebuilds it from the journal's files.")
        self._report_data()
        if changes is None:
            self._counters.cache.drop(None)
            return self.forget(None)
        for change in changes:
            self._counters.follow(change) if change.ids else self.forget(change.items)

    def _report_data(self) -> None:
        if (lacking := self.lacks_data()) and not self._reported_unfilled:
            remedy = "`rankd restore`" if self.emptied else "`rankd load`, or `rankd restore` if it has been emptied"
            log.error("The store lacks the data that the model learned from, so rankings are worse. Run %s.", remedy)
        elif self._reported_unfilled and not lacking:
            log.info("The store has the model's data now.")
        self._reported_unfilled = lacking

    def forget(self, items: list[str] | None) -> None:
        """Drop these items, or all if None, from every model's cache."""
        for model in [*self.served.values(), *self._warming]:
            model.items.cache.drop(None if items is None else cache_keys(items))

    async def refresh(self) -> None:
        """Serve each model's most preferred version that opens. Unload a removed model, unless it is the last one."""
        if self._retired:  # By now no request holds the replaced models.
            await self._background.run(self._release)
        await self._call_registry(self._list)
        wanted = await asyncio.to_thread(self._preferred_versions)
        self.rejected = {key: why for key, why in self.rejected.items() if key[1] in wanted.get(key[0], ())}
        for name, versions in wanted.items():
            for version in versions:
                current = self.served.get(name)
                if current and current.bundle.version == version:
                    break
                absent = self.models_answer and not (self.versions.root / name / version / MANIFEST).exists()
                if absent and not await self._call_registry(self._fetch, name, version):
                    if current:  # It goes on serving until the new version has been downloaded.
                        break
                elif bundle := await self._open(name, version):
                    build = partial(ServedModel, name, bundle, self._store, self._settings.item_cache_mb)
                    await self._swap(await self._background.run(build), current)
                    break
        self.served = {name: model for name, model in self.served.items() if name in wanted} or self.served

    def _release(self) -> None:
        self._retired.clear()
        release_memory()

    async def _call_registry(self, call: Callable[..., None], *arguments: str) -> bool:
        """Run a call that may wait for S3, and say whether it has ended.

        If there is a local copy to serve, a slow call is left to finish in the background.
        """
        if (task := self._remote_calls.get(call)) and not task.done():
            return False
        self._remote_calls[call] = task = asyncio.create_task(asyncio.to_thread(call, *arguments))
        await asyncio.wait([task], timeout=_S3_WAIT_SECONDS)
        if not task.done() and (self.served or any(self.versions.root.glob(f"*/*/{MANIFEST}"))):
            return False
        await task
        return True

    def _list(self) -> None:
        try:
            self.versions.refresh(_LISTING_SECONDS)
            self.models_answer = True
        except RankdError as error:  # The local copy goes on serving.
            if self.models_answer:
                log.warning("%s", error)
            self.models_answer = False

    def _fetch(self, name: str, version: str) -> None:
        with suppress(RankdError):  # The version is then rejected for the files that it lacks.
            self.versions.path(name, version)

    def _preferred_versions(self) -> dict[str, list[str]]:
        self.split = read_split(self.versions)
        return {name: self.versions.preferred(name) for name in self.versions.names()}

    async def _open(self, name: str, version: str) -> Bundle | None:
        """Open a version, or record why it is rejected and return None."""
        folder, settings = self.versions.root / name / version, self._settings
        try:
            files = frozenset((p.name, p.stat().st_size, p.stat().st_ctime_ns) for p in folder.iterdir())
        except OSError:
            files = frozenset()
        before = self.rejected.get((name, version))
        if before and before.files == files and time.monotonic() < before.at + _RETRY_SECONDS:
            return None
        try:
            allow_int8 = settings.precision == "auto"
            # onnxruntime's own threads would inherit a low priority.
            run = self._background.run if settings.threads == 1 else asyncio.to_thread
            bundle = await run(partial(Bundle, folder, allow_int8=allow_int8, threads=settings.threads))
        except BrokenBundle as error:
            self.rejected[name, version] = Rejection(str(error), files, time.monotonic())
            if not before or before.reason != str(error):
                log.error("Rejected %s %s: %s", name, version, error)
                self.on_load(name, None)
            return None
        self.rejected.pop((name, version), None)
        return bundle

    async def _swap(self, model: ServedModel, old: ServedModel | None) -> None:
        """Warm the new model's cache with the old one's items, a few at a time between requests, and then serve it."""
        keys = await self._background.run(old.items.most_recent) if old else []
        deadline = time.monotonic() + _WARM_SECONDS
        self._warming.append(model)
        try:
            for start in range(0, len(keys), _WARM_CHUNK):
                items = await model.items.get(keys[start : start + _WARM_CHUNK])
                if items.failed or time.monotonic() > deadline:
                    break
                await asyncio.sleep(0.001)
        finally:
            self._warming.remove(model)
        self.served[model.name] = model
        self._retired.append(old)
        log.info("Serving %s %s in %s.", model.name, model.bundle.version, model.bundle.precision)
        self.on_load(model.name, model)
