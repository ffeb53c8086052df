"""A local folder that stands for a prefix on S3-compatible storage."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from filelock import FileLock

from rankd.durable import replacing
from rankd.errors import RankdError

_COPIES = Path(".rankd/s3")


def is_remote(location: Path) -> bool:
    return location.parts[:1] == ("s3:",)


class Mirror:
    """Files are replaced whole on both sides. An index holds each one's ETag, size and time as they were last equal."""

    def __init__(self, location: Path) -> None:
        """`location` is `s3://bucket/prefix`. Credentials and the endpoint come from the AWS_* variables."""
        from obstore.store import from_url

        if len(parts := location.parts[1:]) < 1 or ".." in parts:
            raise RankdError(f"{location} is no place on S3; expected s3://bucket/prefix.")
        self.url, self.folder = "s3://" + "/".join(parts), _COPIES.joinpath(*parts).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.lock = FileLock(self.folder / ".lock")
        retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=10)}
        client: Any = {"timeout": "600s", "allow_http": True}  # http only where AWS_ENDPOINT says so
        with self._errors():
            self._store = from_url(self.url, retry_config=retries, client_options=client)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, FileNotFoundError) as error:
            raise RankdError(f"{self.url} is not available: {str(error).splitlines()[0]}") from None

    @contextmanager
    def _index(self) -> Iterator[dict[str, list[Any]]]:
        with self.lock, self._errors():
            path = self.folder / ".index"
            index = json.loads(before := path.read_text() if path.exists() else "{}")
            try:
                yield index
            finally:
                if (after := json.dumps(index)) != before:
                    with replacing(path) as draft:
                        draft.write_text(after)

    def _stamp(self, key: str) -> list[int]:
        return [(stat := (self.folder / key).stat()).st_size, stat.st_mtime_ns]

    def pull(self, wanted: Callable[[str], bool] = lambda _: True) -> list[str]:
        """Fetch the wanted files that have changed there, and remove those that have gone. Returns all its keys."""
        with self._index() as index:
            listed = {entry["path"]: entry["e_tag"] for page in self._store.list() for entry in page}
            for key in [key for key in index if key not in listed]:
                (self.folder / key).unlink(missing_ok=True)
                del index[key]
            for key in _in_safe_order(filter(wanted, listed)):
                if index.get(key, [None])[0] != listed[key] or not (self.folder / key).exists():
                    (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
                    with replacing(self.folder / key) as draft, draft.open("wb") as file:
                        file.writelines(self._store.get(key))
                    index[key] = [listed[key], *self._stamp(key)]
        return list(listed)

    def push(self) -> None:
        """Send what has changed here, and then remove there what has gone. For a folder with one writer."""
        with self._index() as index:
            paths = (path.relative_to(self.folder) for path in self.folder.rglob("[!.]*.*") if path.suffix != ".lock")
            present = {path.as_posix() for path in paths if (self.folder / path).is_file()}
            for key in _in_safe_order(present):
                if index.get(key, [None])[1:] != (stamp := self._stamp(key)):
                    index[key] = [self._store.put(key, self.folder / key)["e_tag"], *stamp]
            self.delete(gone := index.keys() - present)
            for key in gone:
                del index[key]

    def put(self, files: Mapping[str, Path | bytes]) -> None:
        with self._errors():
            for key in _in_safe_order(files):
                self._store.put(key, files[key])

    def delete(self, keys: Iterable[str]) -> None:
        with self._errors():
            for key in reversed(_in_safe_order(keys)):
                with suppress(FileNotFoundError):
                    self._store.delete(key)


def _in_safe_order(keys: Iterable[str]) -> list[str]:
    """A JSON file says which others count, and a checkpoint rests on the journal, so they come after."""
    return sorted(keys, key=lambda key: (key.endswith("checkpoint.npz"), key.endswith(".json"), key))
