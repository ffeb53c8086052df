"""A local folder that stands for a prefix on S3-compatible storage."""

import asyncio
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rankd.durable import replacing
from rankd.errors import RankdError

_STALL = 5  # seconds of silence after which S3 counts as away
_CHECK_PAUSE = 1  # seconds between checks that S3 answers, during a wait that may rightly be long
_STORING = 30  # seconds that S3 may take to store an upload, as long as it answers other requests
_SLOWEST_UPLOAD = 100_000  # bytes a second
_PART, _PARTS_AT_ONCE = 5 * 2**20, 8


def is_remote(location: Path) -> bool:
    return location.parts[:1] == ("s3:",)


class S3Mirror:
    """Files are replaced whole on both sides. An index holds each one's ETag, size and time as they were last equal."""

    def __init__(self, location: Path, copies: Path = Path(".rankd/s3")) -> None:
        """`location` is `s3://bucket/prefix`, and its local folder lies under `copies`.

        Credentials and the endpoint come from the AWS_* variables.
        """
        if len(parts := location.parts[1:]) < 1 or ".." in parts:
            raise RankdError(f"{location} is no place on S3; expected s3://bucket/prefix.")
        self.url, self.folder = "s3://" + "/".join(parts), copies.joinpath(*parts).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.folder / ".lock")
        self._clients: dict[int, Any] = {}
        with self._errors():
            self._store = self._client(_STALL)

    def _client(self, silence: int) -> Any:
        """A client that gives up after this many seconds without a byte from S3."""
        from obstore.store import S3Store

        if silence not in self._clients:
            retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=_STALL - 1)}
            options: Any = {"connect_timeout": f"{_STALL}s", "read_timeout": f"{silence}s", "timeout": "24h"}
            options["allow_http"] = True  # only where AWS_ENDPOINT says so
            self._clients[silence] = S3Store.from_url(
                self.url, retry_config=retries, client_options=options, disable_bulk_delete=True
            )
        return self._clients[silence]

    @property
    def lock(self) -> AbstractContextManager[object]:
        """Acquire the folder's lock. It waits for another process's transfer, but only while S3 answers."""
        while True:
            with suppress(Timeout):
                return self._lock.acquire(timeout=_CHECK_PAUSE)
            self._check_answers()

    def _check_answers(self) -> None:
        with self._errors(), suppress(FileNotFoundError):
            self._store.head(".lock")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        from obstore.exceptions import BaseError, InvalidPathError

        try:
            yield
        except InvalidPathError as error:  # obstore cannot list past a key with "//", ".." or a control character
            raise RankdError(
                f"{self.url} cannot be listed: {str(error).splitlines()[0]}; remove that object."
            ) from None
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

    def _list(self, known: Container[str]) -> dict[str, str]:
        """Each file's ETag. Consoles mark a folder with an empty object, which is listed without its slash."""
        entries = [entry for page in self._store.list() for entry in page if _is_safe(entry["path"])]
        files = {entry["path"]: entry["e_tag"] for entry in entries if entry["size"] or entry["path"] in known}
        folders = {key.rsplit("/", depth)[0] for key in files for depth in range(1, key.count("/") + 1)}
        return {key: etag for key, etag in files.items() if key not in folders}

    def pull(self, wanted: Callable[[str], bool] = lambda _: True) -> list[str]:
        """Fetch the wanted files that have changed there, and remove those that have gone. Returns all its keys."""
        with self._index() as index:
            listed = self._list(index)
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
            present = {
                path.as_posix() for path in paths if _is_safe(path.as_posix()) and (self.folder / path).is_file()
            }
            for key in _in_safe_order(present):
                if index.get(key, [None])[1:] != (stamp := self._stamp(key)):
                    index[key] = [self._upload(key, self.folder / key), *stamp]
            self.delete(gone := index.keys() - present)
            for key in gone:
                del index[key]

    def put(self, files: Mapping[str, Path | bytes]) -> None:
        with self._errors():
            for key in _in_safe_order(files):
                self._upload(key, files[key])

    def _upload(self, key: str, file: Path | bytes) -> str:
        """Returns the ETag. S3 is silent until it has a whole part, so a second connection checks that it is there."""
        size = len(file) if isinstance(file, bytes) else file.stat().st_size
        sending = min(size, _PART * _PARTS_AT_ONCE) // _SLOWEST_UPLOAD
        client = self._client(_STORING + (sending and 2 ** sending.bit_length()))  # rounded up, to need few clients

        async def watched() -> str:
            upload = asyncio.ensure_future(
                client.put_async(key, file, chunk_size=_PART, max_concurrency=_PARTS_AT_ONCE)
            )
            while not (await asyncio.wait([upload], timeout=_CHECK_PAUSE))[0]:
                await asyncio.to_thread(self._check_answers)
            return str(upload.result()["e_tag"])

        with ThreadPoolExecutor(1) as thread:  # the caller's thread may have an event loop already
            return thread.submit(asyncio.run, watched()).result()

    def delete(self, keys: Iterable[str]) -> None:
        with self._errors():
            for key in reversed(_in_safe_order(keys)):
                with suppress(FileNotFoundError):
                    self._store.delete(key)


def _is_safe(key: str) -> bool:
    """Whether it is a path inside the folder. Names that start with a dot are kept for local files."""
    return all(name and name[0] != "." and name.isprintable() and len(name.encode()) < 256 for name in key.split("/"))


def _in_safe_order(keys: Iterable[str]) -> list[str]:
    """A JSON file says which others count, and a checkpoint rests on the journal, so they come after."""
    return sorted(keys, key=lambda key: (key.endswith("checkpoint.npz"), key.endswith(".json"), key))
