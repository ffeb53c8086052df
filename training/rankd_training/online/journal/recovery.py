"""The journal's `recovery` folder, which holds what is needed once a store has been emptied."""

from pathlib import Path

import msgspec

from rankd.durable import replacing
from rankd.errors import RankdError


class RecoveryState(msgspec.Struct):
    """The journal's state when the folder was last brought up to date."""

    batches: int = 0
    epoch: str | None = None
    gaps: int = 0
    reset: int = 0  # the last one
    counted: dict[str, int] = {}


def recovery_folder(journal: Path) -> Path:
    return journal / "recovery"


def read_seen(journal: Path) -> RecoveryState:
    return read_json(recovery_folder(journal) / "seen.json", RecoveryState) or RecoveryState()


def write_seen(journal: Path, seen: RecoveryState) -> None:
    write_json(recovery_folder(journal) / "seen.json", seen)


def read_json[T](path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        return None
    except msgspec.MsgspecError:
        raise RankdError(f"{path} is damaged; put it back from a backup of the journal's folder.") from None


def write_json(path: Path, value: object) -> None:
    with replacing(path) as draft:
        draft.write_bytes(msgspec.json.encode(value))
