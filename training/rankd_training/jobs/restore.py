"""`rankd restore`: give a store that was emptied its contents back, from the journal's files."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl

from rankd.errors import RankdError
from rankd.features.schema import CLICK
from rankd.ingest.deduplication import DEDUPLICATION_TTL, remember_events
from rankd.ingest.messages import ValidEvent
from rankd.store.aliases import MAX_ALIASES, alias_entry, decode_aliases
from rankd.store.backend import CompareAndSwap
from rankd.store.backfill.counter_ledger import restore_counters
from rankd.store.backfill.history_dedup import drop_stored_duplicates
from rankd.store.deletions import hash_id
from rankd.store.feature_store import BATCH, FeatureStore
from rankd.store.history import HISTORY_TTL, ITEM_END, HistoryEntry
from rankd.store.journal import ITEMS, decode_lines, encode_lines
from rankd.store.records import RECORD_KINDS, RecordKind, after_deletion, encode, from_journal
from rankd_training.config import Config
from rankd_training.jobs.load import load_counters, without_collector
from rankd_training.online.announce import announce
from rankd_training.online.journal.deletions import delete_again, read_deletions, user_id_namespaces
from rankd_training.online.journal.drain import drain
from rankd_training.online.journal.files import ITEM_ID, JournalFiles, scan_entries
from rankd_training.online.journal.recovery import lost_counters, lost_files
from rankd_training.progress import Progress
from rankd_training.samples.backfill import EventCounts, batches_by_user, matching_window
from rankd_training.samples.data_files import read_log

_COUNTERS_AT_ONCE = 100 * BATCH


async def restore(store: FeatureStore, files: JournalFiles, config: Config, progress: Progress) -> dict[str, int]:
    """Write the lost contents that the journal has set aside back to the store. It is idempotent.

    The store must have been drained just before. Writes since it was emptied win, and counters add up. It returns how
    many items, users, history entries (`clicks`), links to anonymous ids and counters came back.
    """
    lost = lost_files(files)
    deleted = read_deletions(files.folder)
    counts = dict.fromkeys(["items", "users", "clicks", "links", "counters"], 0)
    with progress.bar("Restoring"), without_collector():
        await store.mark_restoring()
        await announce(store, config)
        await delete_again(store, deleted)
        if lost:
            # These keys come first: they need none of the other contents, and retries are already on their way.
            await _restore_deduplication_keys(store, files, max(lost))
            counts["counters"] = await _restore_counters(store, lost, config, progress)
        for moment, path in reversed(lost.items()):  # The newest is first, since each only fills in under newer data.
            for kind in RECORD_KINDS:
                counts[f"{kind}s"] += await _restore_records(store, kind, path, deleted[kind])
            may_be_loaded = moment < max(lost) or await store.is_filled() or bool((await store.coverage.read()).loaded)
            window = matching_window(config) if may_be_loaded else 0
            counts["clicks"] += await _restore_histories(store, path, moment, window)
            counts["links"] += await _restore_links(store, path, deleted["user"])
    if lost:
        # The lost files may be removed only once the restore's own writes have been drained to the journal's files.
        await drain(store, files, config.counted(), user_id_namespaces(config))
        if lost_files(files) != lost:
            raise RankdError("The store was emptied again while it was being restored; run `rankd restore` again.")
        await store.mark_filled()
    for path in lost.values():
        path.unlink()
    return counts


async def _restore_records(store: FeatureStore, kind: RecordKind, path: Path, deleted: dict[str, int]) -> int:
    """Write a lost file's users or items, without what was deleted since, and count those that change the store."""
    key_column = pl.col("user") if kind == "user" else ITEM_ID
    found = scan_entries(path).filter(kind=kind).select(key_column, "at", "data", "timestamp", "request").collect()
    count = 0
    for part in found.iter_slices(BATCH):
        records = {key: from_journal(*entry) for key, *entry in part.iter_rows()}
        for key in records:
            if deleted and hash_id(key) in deleted:
                records[key] = after_deletion(records[key], deleted[hash_id(key)])
        count += await store.restore_records(
            kind, {key: record for key, record in records.items() if not record.deleted}
        )
    return count


async def _restore_histories(store: FeatureStore, path: Path, moment: int, window: int) -> int:
    """Write a lost file's histories that have not expired, and count the entries that are new.

    A load may have brought some of them under another deduplication key. They are recognised by a time that is at most
    `window` away. A `window` of 0 says that there was no load.
    """
    found = scan_entries(path).filter(kind="history").filter(pl.max("at").over("user") > store.clock() - HISTORY_TTL)
    entry = ITEM_ID + ITEM_END + pl.col("data")
    clicks = found.select("user", "timestamp", entry, pl.col("type").fill_null(CLICK)).sort("user").collect()
    if len(clicks):
        await store.coverage.add_restored(clicks.select(pl.max("timestamp")).item())
    stored = {user async for users in store.backend.keys("click") for user in users} if window else set()
    count = 0
    for part in batches_by_user(clicks):
        entries = list(map(HistoryEntry._make, part.iter_rows()))
        maybe_stored = [click for click in entries if click.user in stored]
        count += await store.add_history_entries(
            await drop_stored_duplicates(store, entries, maybe_stored, window, moment)
        )
    return count


async def _restore_links(store: FeatureStore, path: Path, deleted: dict[str, int]) -> int:
    """Write a lost file's links from users to their anonymous ids, and count those that are new."""

    def step(user: str, earlier: list[str], old: bytes | None) -> tuple[CompareAndSwap, int]:
        since = decode_aliases(old)
        aliases = [*(alias for alias in earlier if alias not in since), *since][-MAX_ALIASES:]
        new = [alias_entry(user, alias, store.clock()) for alias in aliases if alias not in since]
        return CompareAndSwap(user, ITEMS, old, encode(aliases), encode_lines(new), 2 * HISTORY_TTL), len(new)

    links: dict[str, list[str]] = {}
    for user, alias, at in scan_entries(path).filter(kind="alias").select("user", "data", "at").collect().iter_rows():
        if at > deleted.get(hash_id(user), 0):
            links.setdefault(user, []).append(alias)
    return await store.update("alias", {user: partial(step, user, aliases) for user, aliases in links.items()})


async def _restore_counters(store: FeatureStore, lost: dict[int, Path], config: Config, progress: Progress) -> int:
    """Add the lost counts to the store's counters, and count the counters that change.

    Restored counts replace a load of the same time. If that load held other events too, they are loaded again.
    """
    ids, states, owed_spans = lost_counters(lost, store.clock())
    count = 0
    needs_load = False
    if len(ids):
        await store.coverage.add_restored(min(int(states[:, 0].max()), store.clock()))
    for start in range(0, len(ids), _COUNTERS_AT_ONCE):
        part = slice(start, start + _COUNTERS_AT_ONCE)
        changed, owes = await restore_counters(store, ids[part], states[part], max(lost), owed_spans)
        count += changed
        needs_load = needs_load or owes
    if needs_load:
        try:
            source = EventCounts(read_log(config, lenient=True), store.clock())
        except RankdError as error:
            progress.say(f"Counters lack some events that only the files hold; run `rankd load` again. {error}")
        else:
            await load_counters(store, source, lambda _: None)
    return count


async def _restore_deduplication_keys(store: FeatureStore, files: JournalFiles, until: int) -> None:
    """Give the store the deduplication keys of its last events before it was emptied, so that a retry counts once."""
    for sent in _retryable_events(files, store.clock() - DEDUPLICATION_TTL, until):
        await remember_events(store, sent)


def _retryable_events(files: JournalFiles, start: int, end: int) -> Iterator[list[ValidEvent]]:
    """Yield batches of the events whose retry can be recognised, as their backend sent them."""
    known = pl.any_horizontal(pl.col("event_id", "request", "timestamp").is_not_null())
    for span in files.hours(start, end):
        found = files.scan(*span).filter(known, kind="event").with_columns(type=pl.coalesce("sent_type", "type"))
        for part in found.drop("state").collect().iter_slices(10 * BATCH):
            yield [ValidEvent(entry, entry.event_id) for entry in decode_lines(part.write_ndjson())]
