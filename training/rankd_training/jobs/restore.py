"""`rankd restore`: give a store that was emptied its contents back, from the journal's files."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl

from rankd.errors import RankdError
from rankd.features.schema import CLICK
from rankd.store import events
from rankd.store.backend import CompareAndSwap
from rankd.store.deletions import hashed
from rankd.store.feature_store import BATCH, FeatureStore, alias_entry, aliases_in
from rankd.store.history import HISTORY_LIFE, ITEM_END, HistoryEntry
from rankd.store.journal import ITEMS, decode_lines, encode_lines
from rankd.store.ledger import restore_counters
from rankd.store.matching import not_stored
from rankd.store.receiving import ALIASES
from rankd.store.records import KINDS, Kind, after_deletion, encode, from_journal
from rankd_training.config import Config
from rankd_training.io.data_files import read_log
from rankd_training.jobs.load import load_counters, without_collector
from rankd_training.online.journal.announce import announce
from rankd_training.online.journal.deletions import Deleted, mark_deletions, read_deletions
from rankd_training.online.journal.drain import drain
from rankd_training.online.journal.files import JournalFiles, read
from rankd_training.online.journal.lost import lost_counters, lost_files
from rankd_training.progress import Progress
from rankd_training.samples.backfill import EventCounts, by_user, matching_window

_COUNTERS_AT_ONCE = 100 * BATCH


async def restore(store: FeatureStore, files: JournalFiles, config: Config, progress: Progress) -> dict[str, int]:
    """The store must have been drained just before. Writes since it was emptied win, and counters add up.

    Returns how many items, users, history entries (`clicks`), links to anonymous ids and counters came back.
    """
    lost, deleted = lost_files(files), read_deletions(files.folder)
    counts = dict.fromkeys(["items", "users", "clicks", "links", "counters"], 0)
    with progress.bar("Restoring"), without_collector():
        await store.mark_restoring()
        await announce(store, config)
        await delete_again(store, deleted)
        if lost:
            # The store can know a retry before it has its contents, and retries are on their way.
            await _remember_events(store, files, max(lost))
            counts["counters"] = await _restore_counters(store, lost, config, progress)
        for moment, path in reversed(lost.items()):  # each goes under what is newer
            for kind in KINDS:
                counts[f"{kind}s"] += await _restore_records(store, kind, path, deleted[kind])
            may_be_loaded = moment < max(lost) or await store.is_filled() or bool((await store.coverage.read()).loaded)
            counts["clicks"] += await _restore_histories(store, path, moment, matching_window(config) * may_be_loaded)
            counts["links"] += await _restore_links(store, path, deleted["user"])
    if lost:
        # The lost contents may go only once the journal's files hold them as the store's own.
        await drain(store, files, config.counted())
        if lost_files(files) != lost:
            raise RankdError("The store was emptied again while it was being restored; run `rankd restore` again.")
    if lost:
        await store.mark_filled()
    for path in lost.values():
        path.unlink()
    return counts


async def delete_again(store: FeatureStore, deleted: Deleted) -> None:
    """A store that was emptied or set back may hold data of those whose deletion it has forgotten."""
    await mark_deletions(store, deleted)
    for kind in (kind for kind in KINDS if deleted[kind]):
        for pages in [store.backend.keys(kind), *([store.backend.keys("click")] if kind == "user" else [])]:
            async for keys in pages:
                for key in (key for key in keys if hashed(key) in deleted[kind]):
                    await store.delete_again(kind, key)


async def _restore_records(store: FeatureStore, kind: Kind, path: Path, deleted: dict[str, int]) -> int:
    key, count = pl.col("user") if kind == "user" else pl.col("items").list.first(), 0
    found = read(path).filter(kind=kind).select(key, "at", "data", "timestamp", "request").collect()
    for part in found.iter_slices(BATCH):
        records = {key: from_journal(*entry) for key, *entry in part.iter_rows()}
        for name in (name for name in records if deleted and hashed(name) in deleted):
            records[name] = after_deletion(records[name], deleted[hashed(name)])
        count += await store.put_earlier(kind, {name: record for name, record in records.items() if not record.deleted})
    return count


async def _restore_histories(store: FeatureStore, path: Path, moment: int, window: int) -> int:
    """With a `window`, a load may have brought some of the entries under another identity."""
    found = read(path).filter(kind="history").filter(pl.max("at").over("user") > store.clock() - HISTORY_LIFE)
    entry = pl.col("items").list.first() + ITEM_END + pl.col("data")
    clicks = found.select("user", "timestamp", entry, pl.col("type").fill_null(CLICK)).sort("user").collect()
    if len(clicks):
        await store.coverage.add_restored(clicks.select(pl.max("timestamp")).item())
    stored = {user async for users in store.backend.keys("click") for user in users} if window else set()
    count = 0
    for part in by_user(clicks):
        own = list(map(HistoryEntry._make, part.iter_rows()))
        count += await store.add_clicks(
            await not_stored(store, own, [c for c in own if c.user in stored], window, moment)
        )
    return count


async def _restore_links(store: FeatureStore, path: Path, deleted: dict[str, int]) -> int:
    def step(user: str, earlier: list[str], old: bytes | None) -> tuple[CompareAndSwap, int]:
        since = aliases_in(old)
        aliases = [*(alias for alias in earlier if alias not in since), *since][-ALIASES:]
        new = [alias_entry(user, alias, store.clock()) for alias in aliases if alias not in since]
        return CompareAndSwap(user, ITEMS, old, encode(aliases), encode_lines(new), 2 * HISTORY_LIFE), len(new)

    links: dict[str, list[str]] = {}
    for user, alias, at in read(path).filter(kind="alias").select("user", "data", "at").collect().iter_rows():
        if at > deleted.get(hashed(user), 0):
            links.setdefault(user, []).append(alias)
    return await store.update("alias", {user: partial(step, user, aliases) for user, aliases in links.items()})


async def _restore_counters(store: FeatureStore, lost: dict[int, Path], config: Config, progress: Progress) -> int:
    (ids, states, spans), count, owed = lost_counters(lost, store.clock()), 0, False
    if len(ids):
        await store.coverage.add_restored(min(int(states[:, 0].max()), store.clock()))
    for start in range(0, len(ids), _COUNTERS_AT_ONCE):
        part = slice(start, start + _COUNTERS_AT_ONCE)
        changed, owes = await restore_counters(store, ids[part], states[part], max(lost), spans)
        count, owed = count + changed, owed or owes
    if owed:
        try:
            source = EventCounts(read_log(config, lenient=True), store.clock())
        except RankdError as error:
            progress.say(f"Counters lack some events that only the files hold; run `rankd load` again. {error}")
        else:
            await load_counters(store, source, lambda _: None)
    return count


async def _remember_events(store: FeatureStore, files: JournalFiles, until: int) -> None:
    """Let the store know a retry of the last events before it was emptied."""

    def step(key: str, sent: list[events.ValidEvent], old: bytes | None) -> tuple[CompareAndSwap, int]:
        swap, count = events.step(key, sent, old)
        return swap._replace(lines=b"", clicks=()), count

    for sent in _events(files, store.clock() - events.RETRIES_KNOWN_FOR, until):
        await store.update("seen", {key: partial(step, key, part) for key, part in events.scopes(sent).items()})


def _events(files: JournalFiles, start: int, end: int) -> Iterator[list[events.ValidEvent]]:
    """Those that a retry can be told by without an `event_id`, which the journal does not keep."""
    known = pl.col("request").is_not_null() | pl.col("timestamp").is_not_null()
    for span in files.hours(start, end):
        found = files.scan(*span).filter(known, kind="event").drop("state").collect()
        for part in found.iter_slices(10 * BATCH):
            yield list(map(events.ValidEvent, decode_lines(part.write_ndjson())))
