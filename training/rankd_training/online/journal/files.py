"""The journal on disk: Parquet files of entries, by their hour of arrival, and snapshots of what they add up to.

Files are written in numbered batches, and a batch counts only once `state.json` has recorded it. So a drain that is
killed leaves nothing half done. docs/journal.md says what each kind of entry keeps in each column.
"""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from pydantic import BaseModel, ValidationError

from rankd.clock import HOUR
from rankd.durable import atomic_write, remove_temporary_files
from rankd.errors import RankdError
from rankd.store.journal import Cursor

FORMAT = 2  # files of format 1 lack some columns, which `scan_entries` fills with nulls
COLUMNS: dict[str, Any] = {
    "kind": pl.String,
    "at": pl.Int64,  # when rankd received the entry
    "user": pl.String,
    "request": pl.String,
    "type": pl.String,
    "items": pl.List(pl.String),
    "timestamp": pl.Int64,  # the sender's time
    "data": pl.String,
    "positions": pl.List(pl.Int32),
    "value": pl.Float64,
    "scores": pl.String,  # a ranking's scores: little-endian float32, in base64
    "uncounted": pl.List(pl.String),  # an event's items that are over the frequency cap
    "event_id": pl.String,
    "sent_type": pl.String,  # an event's type as the backend sent it; `type` holds its role
    "state": pl.List(pl.Float64),  # what a `counts` entry adds to its counter
}
NO_ENTRIES = pl.DataFrame(schema=COLUMNS)
ITEM_ID = pl.col("items").list.first()  # for the kinds of entry that are about one item
_HOUR_FORMAT = "%Y-%m-%dT%H"


class JournalState(BaseModel):
    """The contents of `state.json`. All times are arrival times, in milliseconds.

    A reset is a moment from which the earlier entries no longer add up to the store's contents: the store was emptied,
    or the files go on from a full copy of it.
    """

    format: int = FORMAT
    cursor: Cursor | None = None  # how far the store's streams have been drained
    batches: int = 0  # how many batches of files have been committed
    complete: int = 0  # the watermark: all that arrived before it is in the files
    start: int = 0  # what arrived before this moment is only in the oldest snapshot
    resets: list[int] = []
    counted: dict[str, int] = {}  # since when each item field has had counters
    gaps: int = 0  # how often the store had dropped entries before they were drained
    deleted: dict[str, int] = {}  # the users who are still to be purged from the files, with the time of their deletion
    stale: bool = False  # true from a gap until the store's whole contents have been copied
    rewinds: list[int] = []  # the moments that the watermark was set back to, after a clock had been ahead
    forgotten: int = 0  # how many of the deleted users' embeddings have been removed from the checkpoints


class EntryFile(NamedTuple):
    """The file of one batch's entries that arrived in one hour."""

    hour: int  # the hour's start, in milliseconds
    batch: int
    path: Path


def entry_files(folder: Path) -> list[EntryFile]:
    """List a journal's files of entries, by hour and then by batch. Snapshots are not among them."""
    found = []
    for path in folder.glob("????-??-??T??_????????.parquet"):
        hour, _, batch = path.stem.partition("_")
        found.append(EntryFile(int(datetime.fromisoformat(f"{hour}Z").timestamp()) * 1000, int(batch), path))
    return sorted(found)


def scan_entries(*paths: Path) -> pl.LazyFrame:
    """Read files of entries or snapshots lazily, in any format."""
    if not paths:
        return NO_ENTRIES.lazy()
    return pl.scan_parquet(list(paths), glob=False, schema=COLUMNS, missing_columns="insert")


def write_entries(path: Path, entries: pl.DataFrame) -> None:
    """Write or replace a file atomically."""
    with atomic_write(path) as draft:
        entries.write_parquet(draft)


def with_all_columns(entries: pl.DataFrame) -> pl.DataFrame:
    """Give a frame the journal's schema. The columns that it lacks are null."""
    return pl.concat([NO_ENTRIES, entries], how="diagonal_relaxed").cast(pl.Schema(COLUMNS))


class JournalFiles:
    """A journal's folder, opened for reading and writing.

    Only one may be open on a folder at a time, because opening it removes the files that were never committed.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.state = self._read_state(folder / "state.json")
        remove_temporary_files(folder)
        for file in entry_files(folder):
            if file.batch >= self.state.batches:
                file.path.unlink()

    def _read_state(self, path: Path) -> JournalState:
        if not path.exists():
            if entry_files(self.folder):
                raise RankdError(f"{path} is missing; restore it, or move its folder away to start a new journal.")
            self.state = JournalState()
            self.commit()
        try:
            state = JournalState.model_validate_json(path.read_bytes())
        except ValidationError:
            raise RankdError(f"{path} is damaged; restore it, or move its folder away to start a new one.") from None
        if state.format > FORMAT:
            raise RankdError(f"{path} has format {state.format} and this rankd reads format {FORMAT}; upgrade rankd.")
        return state.model_copy(update={"format": FORMAT})

    def add(self, entries: pl.DataFrame) -> None:
        """Write the entries as one batch, with a file for each hour. They last only once `commit` has been called."""
        for (hour,), part in entries.group_by(pl.col("at") // HOUR):
            name = datetime.fromtimestamp(hour * 3600, UTC).strftime(_HOUR_FORMAT)
            write_entries(self.folder / f"{name}_{self.state.batches:08}.parquet", part)
        self.state.batches += 1

    def commit(self) -> None:
        """Write `state.json` atomically, which also commits the batches that have been added."""
        with atomic_write(self.folder / "state.json") as draft:
            draft.write_text(self.state.model_dump_json(), encoding="utf-8")

    def scan(self, start: int, end: int) -> pl.LazyFrame:
        """Read the entries that arrived from `start` until before `end`. Those of one stream keep their order."""
        paths = [file.path for file in self._overlapping(start, end)]
        return scan_entries(*paths).filter(pl.col("at").is_between(start, end, "left"))

    def hours(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Cut a span at each full hour, and yield the start and the end of the pieces that have a file."""
        for hour in sorted({file.hour for file in self._overlapping(start, end)}):
            yield max(hour, start), min(hour + HOUR, end)

    def first_event(self, start: int, end: int) -> int | None:
        """Return the arrival time of the span's first event, or None if it has no event."""
        for span in self.hours(start, end):
            if (at := self.scan(*span).filter(kind="event").select(pl.min("at")).collect().item()) is not None:
                return int(at)
        return None

    def last_arrival(self) -> int:
        """Return the arrival time of the last entry, or 0 if there is none."""
        for span in reversed(list(self.hours(0, 2**62))):
            if (at := self.scan(*span).select(pl.max("at")).collect().item()) is not None:
                return int(at)
        return 0

    def newest(self) -> int:
        """Return the start of the last hour that has a file, or 0 if there is none."""
        return max((file.hour for file in entry_files(self.folder)), default=0)

    def snapshot(self, moment: int) -> Path:
        """Return the path of a moment's snapshot, whether or not it exists."""
        return self.folder / f"snapshot-{moment}.parquet"

    def snapshots(self) -> list[int]:
        """List the moments that have a snapshot, oldest first."""
        return sorted(int(path.stem.removeprefix("snapshot-")) for path in self.folder.glob("snapshot-*.parquet"))

    def paths(self) -> list[Path]:
        """List the snapshots and then the files of entries, each oldest first."""
        return [*map(self.snapshot, self.snapshots()), *(file.path for file in entry_files(self.folder))]

    def check(self) -> None:
        """Read every file, and raise an error that names the first damaged one."""
        for path in self.paths():
            try:
                pl.read_parquet(path, glob=False)
            except pl.exceptions.PolarsError:
                raise RankdError(f"{path} is damaged; restore it, or remove it and lose its entries.") from None

    def remove_old(self, needed: Iterable[int]) -> None:
        """Remove the entries from before `state.start`, and the spare snapshots.

        The snapshot at `state.start` stays, and so does the last one up to each `needed` moment.
        """
        moments = self.snapshots()
        kept = {max((moment for moment in moments if moment <= limit), default=0) for limit in needed}
        for moment in set(moments) - kept - {self.state.start}:
            self.snapshot(moment).unlink()
        for file in entry_files(self.folder):
            if file.hour + HOUR <= self.state.start:
                file.path.unlink()

    def _overlapping(self, start: int, end: int) -> list[EntryFile]:
        return [file for file in entry_files(self.folder) if start - HOUR < file.hour < end]
