"""A project's store, models and state, opened so that they belong together and have one trainer at a time."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from filelock import FileLock
from msgspec.structs import replace
from polars.exceptions import PolarsError

from rankd.binding import StoreBinding, WrongStore, bind, check_store, read_binding, store_exists, store_name
from rankd.clock import Clock, read_clock, system_clock
from rankd.durable import private_folder
from rankd.errors import RankdError, StoreUnavailable
from rankd.registry.remote import open_registry
from rankd.registry.versions import ModelRegistry
from rankd.settings import DEFAULT_STORE, Settings, read_settings
from rankd.state import StateFolder
from rankd.store import lease, open_store
from rankd.store.backlog import journal_fill
from rankd.store.feature_store import FeatureStore
from rankd_training.config import Config
from rankd_training.jobs.load import load
from rankd_training.jobs.restore import delete_again, restore
from rankd_training.online.journal.announce import announce
from rankd_training.online.journal.deletions import read_deletions, user_id_namespaces
from rankd_training.online.journal.drain import drain, trim
from rankd_training.online.journal.files import JournalFiles
from rankd_training.progress import Progress


class Project:
    def __init__(
        self,
        config: Config,
        settings: Settings | None = None,
        progress: Progress | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.config, self.settings = config, settings or read_settings(config.path)
        self.progress, self.clock = progress or Progress(quiet=True), clock or read_clock(self.settings.clock)
        self._folder = config.path.parent.resolve()
        self.state = StateFolder(self._folder, self.settings.state)
        self._lease: lease.Lease | None = None

    @cached_property
    def models(self) -> ModelRegistry:
        return open_registry(self.settings.models, self.clock, project=self._folder)

    def on_store[T](self, work: Callable[[FeatureStore], Awaitable[T]]) -> T:
        async def run() -> T:
            store = open_store(self.settings.store, self.clock, self.settings.journal_mb)
            try:
                return await work(store)
            finally:
                await store.close()

        return asyncio.run(run())

    def load(self) -> dict[str, int]:
        """`rankd load`. It needs no lease, since it takes nothing out of the store, and may fill a further store."""
        self.state.pull(lambda key: not key.startswith("models/"))
        settings, is_own = self.settings, self._is_own_store()
        counts = load(self.config, settings.store, self.progress, self.clock, settings.journal_mb, self.state.folder)
        if is_own:
            self._bind()
        else:
            self.progress.say(f"{store_name(settings.store)} is loaded, but the trainer learns from another store.")
        return counts

    def restore(self) -> dict[str, int]:
        """`rankd restore`. From then on the state belongs to this store, also if it belonged to another."""
        self.state.pull()
        if read_binding(self.state.folder) is None:
            raise RankdError(
                f"{self.state.folder} holds no journal to restore from; `rankd load` fills a store from the files."
            )
        if not self._is_own_store():
            self._drain_former_store()
        with self.leased(moving=True), self.journal() as files:
            self.drain(files)
            counts = self.on_store(lambda store: restore(store, files, self.config, self.progress))
            if not self.on_store(FeatureStore.is_filled):  # the journal's files held nothing of it
                loaded = self.load()
                counts |= {name: counts[name] + loaded[name] for name in counts if name in loaded}
            self.drain(files)
        return counts

    def _drain_former_store(self) -> None:
        """Before a move, so that the events and deletions that wait in it are not left behind."""
        bound = read_binding(self.state.folder)
        if bound and bound.store and store_exists(bound.store):
            former = Project(
                self.config, self.settings.model_copy(update={"store": bound.store}), self.progress, self.clock
            )
            try:
                with former.leased(), former.journal() as files:
                    former.drain(files, free_store=False)
            except StoreUnavailable as error:
                self.progress.say(f"What {bound.store} has received since its last drain is left behind. {error}")

    @contextmanager
    def leased(
        self, every: int | None = None, *, until_next_run: bool = False, take_over: bool = False, moving: bool = False
    ) -> Iterator[None]:
        """Inside, this is the store's only trainer.

        With `until_next_run` it keeps its claim afterwards. If `moving`, the state may belong to another store so far.
        """
        with self._lock():
            self.state.pull()
            if not (bound := read_binding(self.state.folder)) or not moving:
                self._check_store()
                bound = self._bind()
            own = lease.own_lease(bound.state_id, self.state.name, store_name(self.settings.store), every)
        before = self.on_store(lambda store: lease.acquire(store, own, take_over=take_over))
        self._lease, stop = own, threading.Event()
        (renewing := threading.Thread(target=self._keep_lease, args=[stop], name="rankd-lease", daemon=True)).start()
        try:
            yield
        finally:
            stop.set()
            renewing.join()
            # `train` may have run beside this state's own `retrain`, whose claim then stands as it did.
            left = before if before and before.continues_as(own) and not every else None
            left = replace(own, running=False, renewed_at=system_clock()) if until_next_run else left
            with suppress(StoreUnavailable):
                self.on_store(lambda store: lease.release(store, own, left))

    def confirm_lease(self) -> None:
        """Before a step that cannot be undone. A trainer that was frozen for a while may have been replaced."""
        own = self._lease
        assert own is not None
        with suppress(StoreUnavailable):  # then no other trainer has been able to take the lease either
            self.on_store(lambda store: lease.renew(store, own))

    @contextmanager
    def journal(self) -> Iterator[JournalFiles]:
        """The state for one run. `train` and a `retrain` that keeps running take turns at it."""
        with self._lock():
            self.confirm_lease()
            self.state.pull()
            self.models.refresh()
            self._bind()
            private_folder(self.state.folder / "models")
            files = JournalFiles(private_folder(self.state.folder / "journal"))
            with naming_damage(files):
                yield files
            self.state.push()

    def drain(self, files: JournalFiles, *, free_store: bool = True) -> None:
        config, gaps = self.config, files.state.gaps

        async def work(store: FeatureStore) -> None:
            await announce(store, config)
            await drain(store, files, config.counted(), user_id_namespaces(config))
            if files.state.gaps > gaps:
                await delete_again(store, read_deletions(files.folder))
            data = config.data
            if not (data.events or data.items or data.users or data.history or files.state.resets):
                await store.mark_filled()  # there are no files to load, and it has lost nothing

        self.on_store(work)
        if free_store:
            self.confirm_lease()
            self.state.push()
            self.on_store(lambda store: trim(store, files))
        if files.state.gaps > gaps:
            self.progress.say(
                "The store had dropped its oldest entries: they were over RANKD_JOURNAL_MB, or another trainer took"
                " them. Learning goes on from what is there."
            )

    def is_filling(self) -> bool:
        """Whether the store should be drained before the next period is due."""

        async def work(store: FeatureStore) -> bool:
            memory = (await store.backend.health()).memory_fill or 0
            return memory > 0.8 or await journal_fill(store, self.settings.journal_mb) > 0.25

        return self.on_store(work)

    def _lock(self) -> FileLock:
        self.state.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.state.folder / "work.lock")

    def _check_store(self) -> None:
        asyncio.run(check_store(self.state.folder, self.settings.store, self._folder))

    def _is_own_store(self) -> bool:
        """Another store must have been named: the default one is what a forgotten setting gives."""
        try:
            self._check_store()
        except WrongStore:
            bound = read_binding(self.state.folder)
            if (
                bound
                and bound.store
                and store_name(self.settings.store) == store_name(str(self._folder / DEFAULT_STORE))
            ):
                raise
            return False
        return True

    def _bind(self) -> StoreBinding:
        bound = self.on_store(lambda store: bind(self.state.folder, self.settings.store, store))
        self.state.push()
        return bound

    def _keep_lease(self, stop: threading.Event) -> None:
        while not stop.wait(lease.RENEWAL_SECONDS):
            with suppress(RankdError):  # the trainer finds out before its next step
                self.confirm_lease()


@contextmanager
def naming_damage(files: JournalFiles) -> Iterator[None]:
    try:
        yield
    except PolarsError:
        files.check()
        raise
