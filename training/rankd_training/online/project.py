"""A project's store, registry and state folder, opened so that they belong together and have one trainer at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from filelock import FileLock
from msgspec.structs import replace
from polars.exceptions import PolarsError

from rankd.binding import StoreBinding, WrongStore, bind_state, check_binding, read_binding, store_name
from rankd.clock import Clock, read_clock, system_clock
from rankd.durable import private_folder
from rankd.errors import StoreUnavailable
from rankd.registry.remote import open_registry
from rankd.registry.versions import ModelRegistry
from rankd.settings import DEFAULT_STORE, Settings, read_settings
from rankd.state import StateFolder
from rankd.store import lease, open_store
from rankd.store.backlog import journal_fill
from rankd.store.feature_store import FeatureStore
from rankd.store.session import store_session
from rankd_training.config import Config
from rankd_training.online.announce import announce
from rankd_training.online.journal.deletions import delete_again, read_deletions, user_id_namespaces
from rankd_training.online.journal.drain import drain, trim
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.lease_renewal import renewing
from rankd_training.progress import Progress

# Above either of these shares of its limit, the store is drained between periods.
_MEMORY_FILL_LIMIT = 0.8
_JOURNAL_FILL_LIMIT = 0.25


class Project:
    """Everything that a training command works on. The commands in `jobs/` call it.

    Two guards keep trainers apart. The lease, which `leased` holds in the store, keeps out trainers with another state
    folder. The file lock, which `journal` holds, makes commands with the same state folder take turns.
    """

    def __init__(
        self,
        config: Config,
        settings: Settings | None = None,
        progress: Progress | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.config = config
        self.settings = settings or read_settings(config.path)
        self.progress = progress or Progress(quiet=True)
        self.clock = clock or read_clock(self.settings.clock)
        self._folder = config.path.parent.resolve()
        self.state = StateFolder(self._folder, self.settings.state)
        self._lease: lease.Lease | None = None

    @cached_property
    def models(self) -> ModelRegistry:
        return open_registry(self.settings.models, self.clock, project=self._folder)

    def on_store[T](self, work: Callable[[FeatureStore], Awaitable[T]]) -> T:
        """Open the store, run the asynchronous `work` on it, and close it."""

        async def run() -> T:
            async with store_session(self.settings.store, self.clock, self.settings.journal_mb) as store:
                return await work(store)

        return asyncio.run(run())

    @contextmanager
    def leased(
        self,
        every: int | None = None,
        *,
        until_next_run: bool = False,
        take_over: bool = False,
        moving_from: StoreBinding | None = None,
    ) -> Iterator[None]:
        """Hold the store's lease, which makes this process its only trainer.

        `every` is the period of a trainer that keeps running. `until_next_run` leaves a claim behind, which protects a
        cron job between its runs, and `take_over` ends another trainer's such claim. `rankd restore` passes the state's
        binding as `moving_from`, since that may name another store until the lease is held.
        """
        with self._lock():
            binding = moving_from or self._pull_and_bind()
        own = lease.new_lease(binding.state_id, self.state.name, store_name(self.settings.store), every)
        previous = self.on_store(lambda store: lease.acquire(store, own, take_over=take_over))
        self._lease = own
        try:
            with renewing(own, self._open_store):
                if moving_from:
                    with self._lock():
                        self.state.pull()
                        self.bind_to_store()
                yield
        finally:
            left_behind = None
            if until_next_run:
                left_behind = replace(own, running=False, renewed_at=system_clock())
            elif previous and previous.continues_as(own) and not every:
                left_behind = previous  # `train` ran beside this state's own `retrain`, whose claim stands as it did
            with suppress(StoreUnavailable):
                self.on_store(lambda store: lease.release(store, own, left_behind))

    def confirm_lease(self) -> None:
        """Raise LeaseHeld if another trainer has taken over, as it may while this process is frozen.

        Call it before any step that cannot be undone.
        """
        own = self._lease
        assert own is not None
        with suppress(StoreUnavailable):  # then no other trainer has been able to take the lease either
            self.on_store(lambda store: lease.renew(store, own))

    @contextmanager
    def journal(self) -> Iterator[JournalFiles]:
        """Lock the state folder for one run, and yield its journal's files. The caller holds the lease.

        A state on S3 is pulled first and pushed afterwards. It raises WrongStore if `rankd restore` has moved the
        project to another store since the last run.
        """
        with self._lock():
            self.confirm_lease()
            self._pull_and_bind()
            self.models.refresh()
            private_folder(self.state.folder / "models")
            files = JournalFiles(private_folder(self.state.folder / "journal"))
            with naming_damaged_file(files):
                yield files
            self.state.push()

    def drain(self, files: JournalFiles, *, free_store: bool = True) -> None:
        """Copy the store's new entries to the journal's files. With `free_store`, then remove them from the store."""
        config, data = self.config, self.config.data
        gaps_before = files.state.gaps

        async def copy_entries(store: FeatureStore) -> None:
            await announce(store, config)
            await drain(store, files, config.counted(), user_id_namespaces(config))
            if files.state.gaps > gaps_before:  # a store that was set back may have forgotten deletions
                await delete_again(store, read_deletions(files.folder))
            if not (data.events or data.items or data.users or data.history or files.state.resets):
                await store.mark_filled()  # there are no files to load, and the store has lost nothing

        self.on_store(copy_entries)
        if free_store:
            self.confirm_lease()
            self.state.push()  # the store gives up its entries only once they are safe elsewhere
            self.on_store(lambda store: trim(store, files))
        if files.state.gaps > gaps_before:
            self.progress.say(
                "The store had dropped its oldest entries: they were over RANKD_JOURNAL_MB, or another trainer took"
                " them. Learning goes on from what is there."
            )

    def is_filling(self) -> bool:
        """Whether the store should be drained before the next period is due."""

        async def check(store: FeatureStore) -> bool:
            if ((await store.backend.health()).memory_fill or 0) > _MEMORY_FILL_LIMIT:
                return True
            return await journal_fill(store, self.settings.journal_mb) > _JOURNAL_FILL_LIMIT

        return self.on_store(check)

    def is_own_store(self) -> bool:
        """Whether the configured store is the one that the state belongs to.

        Another store must have been named on purpose. The default store is what a forgotten setting gives, so it raises
        WrongStore if it is not the state's own.
        """
        try:
            self._check_store()
        except WrongStore:
            binding = read_binding(self.state.folder)
            is_default = store_name(self.settings.store) == store_name(str(self._folder / DEFAULT_STORE))
            if binding and binding.store and is_default:
                raise
            return False
        return True

    def bind_to_store(self) -> StoreBinding:
        """Record in the state folder that it belongs to the configured store."""
        binding = self.on_store(lambda store: bind_state(self.state.folder, self.settings.store, store))
        self.state.push()
        return binding

    def _pull_and_bind(self) -> StoreBinding:
        """Bring the state up to date and bind it to the store. A store that is not its own is refused."""
        self.state.pull()
        self._check_store()
        return self.bind_to_store()

    def _check_store(self) -> None:
        asyncio.run(check_binding(self.state.folder, self.settings.store, self._folder))

    def _open_store(self) -> FeatureStore:
        return open_store(self.settings.store, self.clock, self.settings.journal_mb)

    def _lock(self) -> FileLock:
        self.state.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.state.folder / "work.lock")


@contextmanager
def naming_damaged_file(files: JournalFiles) -> Iterator[None]:
    """Replace an error from polars with one that names the damaged journal file, if there is one."""
    try:
        yield
    except PolarsError:
        files.check()
        raise
