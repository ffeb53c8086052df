"""The journal on disk: Parquet files of entries by the hour of their arrival, and snapshots of what they add up to.

A file counts only once `state.json` has its batch, so a drain that is killed leaves nothing half done.
"""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import polars as pl
from pydantic import BaseModel, ValidationError

from rankd.clock import HOUR
from rankd.durable import remove_drafts, replacing
from rankd.errors import RankdError
from rankd.store.journal import Cursor

FORMAT = 2  # files of format 1 lack some columns, which `read` fills with nulls
COLUMNS: dict[str, Any] = {
    "kind": pl.String,
    "at": pl.Int64,
    "user": pl.String,
    "request": pl.String,
    "type": pl.String,
    "items": pl.List(pl.String),
    "timestamp": pl.Int64,
    "data": pl.String,
    "positions": pl.List(pl.Int32),
    "value": pl.Float64,
    "scores": pl.String,  # of a ranking: little-endian float32, in base64
    "uncounted": pl.List(pl.String),  # an event's items that are over the frequency cap
    "state": pl.List(pl.Float64),  # of a `counts` entry
}
NOTHING = pl.DataFrame(schema=COLUMNS)
_HOUR_NAME = "%Y-%m-%dT%H"


class JournalState(BaseModel):
    format: int = FORMAT
    cursor: Cursor | None = None
    batches: int = 0
    complete: int = 0  # all that arrived before this moment is in the files
    start: int = 0  # and what arrived before this one is only in the oldest snapshot
    resets: list[int] = []  # moments before which nothing counts towards the store's contents
    counted: dict[str, int] = {}  # since when each item field has had counters
    gaps: int = 0  # how often the store had dropped entries that the files lack
    deleted: dict[str, int] = {}  # users who are still to be removed from the files, up to when
    stale: bool = False  # after a gap, until the store's whole contents have been copied
    rewinds: list[int] = []  # the moments that `complete` was set back to, after a clock had been ahead
    forgotten: int = 0  # how many of the deleted users' embeddings have been removed from the checkpoints


def entries(frame: pl.DataFrame) -> pl.DataFrame:
    """With all the columns."""
    return pl.concat([NOTHING, frame], how="diagonal_relaxed").cast(pl.Schema(COLUMNS))


class JournalFiles:
    """It must be the only one on its folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.state = self._read_state(folder / "state.json")
        remove_drafts(folder)
        for _, batch, path in self._parts():
            if batch >= self.state.batches:
                path.unlink()

    def _read_state(self, path: Path) -> JournalState:
        if not path.exists():
            if self._parts():
                raise RankdError(f"{path} is missing; restore it, or move its folder away to start a new journal.")
            self.commit(JournalState())
        try:
            state = JournalState.model_validate_json(path.read_bytes())
        except ValidationError:
            raise RankdError(f"{path} is damaged; restore it, or move its folder away to start a new one.") from None
        if state.format > FORMAT:
            raise RankdError(f"{path} has format {state.format} and this rankd reads format {FORMAT}; upgrade rankd.")
        return state.model_copy(update={"format": FORMAT})

    def commit(self, state: JournalState | None = None) -> None:
        self.state = state or self.state
        with replacing(self.folder / "state.json") as draft:
            draft.write_text(self.state.model_dump_json(), encoding="utf-8")

    def add(self, frame: pl.DataFrame) -> None:
        """They count from the next commit."""
        for (hour,), part in frame.group_by(pl.col("at") // HOUR):
            name = datetime.fromtimestamp(hour * 3600, UTC).strftime(_HOUR_NAME)
            write(self.folder / f"{name}_{self.state.batches:08}.parquet", part)
        self.state.batches += 1

    def scan(self, start: int, end: int) -> pl.LazyFrame:
        """The entries that arrived from `start` until before `end`; those of one stream in their order."""
        paths = [path for hour, _, path in self._parts() if start - HOUR < hour < end]
        return read(*paths).filter(pl.col("at").is_between(start, end, "left"))

    def hours(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The span, cut into hours, without those that have no file."""
        for hour in sorted({hour for hour, _, _ in self._parts() if start - HOUR < hour < end}):
            yield max(hour, start), min(hour + HOUR, end)

    def first_event(self, start: int, end: int) -> int | None:
        for span in self.hours(start, end):
            if (at := self.scan(*span).filter(kind="event").select(pl.min("at")).collect().item()) is not None:
                return int(at)
        return None

    def snapshot(self, moment: int) -> Path:
        return self.folder / f"snapshot-{moment}.parquet"

    def snapshots(self) -> list[int]:
        return sorted(int(path.stem.removeprefix("snapshot-")) for path in self.folder.glob("snapshot-*.parquet"))

    def paths(self) -> list[Path]:
        return [*map(self.snapshot, self.snapshots()), *(path for _, _, path in self._parts())]

    def newest(self) -> int:
        """The hour of the last entry."""
        return max((hour for hour, _, _ in self._parts()), default=0)

    def last_arrival(self, before: int = 2**62) -> int:
        """0 if there is no entry."""
        for span in reversed(list(self.hours(0, before))):
            if (at := self.scan(*span).select(pl.max("at")).collect().item()) is not None:
                return int(at)
        return 0

    def redate(self, moment: int) -> None:
        """Entries from after the moment count as arriving at it. A run that is killed here may repeat some."""
        later = [path for hour, _, path in self._parts() if hour + HOUR > moment]
        for path in later:
            self.add(read(path).with_columns(pl.col("at").clip(upper_bound=moment)).collect())
        if self.state.start > moment:
            write(self.snapshot(moment), read(self.snapshot(self.state.start)).collect())
            self.state.start = moment
        self.state.resets = sorted({min(at, moment) for at in self.state.resets})
        self.commit()
        for path in [*later, *(self.snapshot(at) for at in self.snapshots() if at > moment)]:
            path.unlink()

    def check(self) -> None:
        for path in self.paths():
            try:
                pl.read_parquet(path, glob=False)
            except pl.exceptions.PolarsError:
                raise RankdError(f"{path} is damaged; restore it, or remove it and lose its entries.") from None

    def remove_old(self, needed: Iterable[int]) -> None:
        """Keep the snapshot at the start, the last one up to each `needed` moment, and the entries since the start."""
        moments = self.snapshots()
        kept = {max((moment for moment in moments if moment <= limit), default=0) for limit in needed}
        for moment in set(moments) - kept - {self.state.start}:
            self.snapshot(moment).unlink()
        for hour, _, path in self._parts():
            if hour + HOUR <= self.state.start:
                path.unlink()

    def _parts(self) -> list[tuple[int, int, Path]]:
        """Each file's hour and batch."""
        return sorted(
            (int(datetime.fromisoformat(f"{path.stem[:13]}Z").timestamp()) * 1000, int(path.stem[14:]), path)
            for path in self.folder.glob("????-??-??T??_????????.parquet")
        )


def read(*paths: Path) -> pl.LazyFrame:
    if not paths:
        return NOTHING.lazy()
    return pl.scan_parquet(list(paths), glob=False, schema=COLUMNS, missing_columns="insert")


def write(path: Path, frame: pl.DataFrame) -> None:
    with replacing(path) as draft:
        frame.write_parquet(draft)
