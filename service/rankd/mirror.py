"""A local mirror of a prefix on S3-compatible storage. The model registry and the trainer's state use it."""

import asyncio
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rankd.durable import atomic_write
from rankd.errors import RankdError

_STALL_SECONDS = 5  # S3 counts as unavailable after this much silence
_CHECK_PAUSE_SECONDS = 1  # during a wait that may rightly be long, S3 is checked this often
_STORING_SECONDS = 30  # S3 may take this long to store an upload, as long as it answers other requests
_SLOWEST_UPLOAD = 100_000  # bytes a second
_PART_BYTES = 5 * 2**20
_PARTS_AT_ONCE = 8
_COPIES = Path(".rankd/s3")


def is_s3(location: Path) -> bool:
    """Say whether a location is an s3:// URL and not a local path."""
    return location.parts[:1] == ("s3:",)


def project_mirror(project: Path, location: Path) -> S3Mirror:
    """Return a mirror whose local copy lies inside the project's folder."""
    return S3Mirror(location, project / _COPIES)


class S3Mirror:
    """A local folder that mirrors an S3 prefix. Files are replaced whole on both sides.

    The folder's `.index` file holds each file's ETag, size and modification time from when both sides were last equal.
    A different ETag shows a change on S3, and a different size or time shows a local one.
    """

    def __init__(self, location: Path, copies: Path = _COPIES) -> None:
        """`location` is `s3://bucket/prefix`, and its local folder lies under `copies`.

        Credentials and the endpoint come from the AWS_* variables.
        """
        parts = location.parts[1:]
        if not parts or ".." in parts:
            raise RankdError(f"{location} is not a valid S3 location; expected s3://bucket/prefix.")
        self.url = "s3://" + "/".join(parts)
        self.folder = copies.joinpath(*parts).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.folder / ".lock")
        self._clients: dict[int, Any] = {}
        with self._translate_errors():
            self._store = self._client(_STALL_SECONDS)

    @property
    def lock(self) -> AbstractContextManager[object]:
        """Acquire the folder's lock. This waits for another process's transfer, but only as long as S3 answers."""
        while True:
            with suppress(Timeout):
                return self._lock.acquire(timeout=_CHECK_PAUSE_SECONDS)
            self._check_reachable()

    def pull(self, wanted: Callable[[str], bool] = lambda _: True) -> list[str]:
        """Download the wanted files that have changed on S3, and remove the local copies of those that are gone.

        Returns all keys on S3, whether they were wanted or not.
        """
        with self._index() as index:
            etags = self._list_etags(index)
            for key in [key for key in index if key not in etags]:
                (self.folder / key).unlink(missing_ok=True)
                del index[key]
            for key in _in_dependency_order(filter(wanted, etags)):
                path = self.folder / key
                if key not in index or index[key][0] != etags[key] or not path.exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with atomic_write(path) as temporary, temporary.open("wb") as file:
                        file.writelines(self._store.get(key))
                    index[key] = [etags[key], *self._size_and_time(key)]
        return list(etags)

    def push(self) -> None:
        """Upload the files that have changed locally, and then delete on S3 those that were removed locally.

        This process must be the prefix's only writer.
        """
        with self._index() as index:
            for key in _in_dependency_order(self._files_to_upload()):
                size_and_time = self._size_and_time(key)
                if key not in index or index[key][1:] != size_and_time:
                    index[key] = [self._upload(key, self.folder / key), *size_and_time]
            # The index also has files that were pulled but would never be uploaded. Those must stay on S3.
            removed = [key for key in index if not (self.folder / key).is_file()]
            self.delete(removed)
            for key in removed:
                del index[key]

    def put(self, files: Mapping[str, Path | bytes]) -> None:
        """Upload files or bytes under these keys. The local folder gets them at the next `pull`."""
        with self._translate_errors():
            for key in _in_dependency_order(files):
                self._upload(key, files[key])

    def delete(self, keys: Iterable[str]) -> None:
        """Delete these keys on S3. The local folder loses them at the next `pull`."""
        with self._translate_errors():
            for key in reversed(_in_dependency_order(keys)):
                with suppress(FileNotFoundError):
                    self._store.delete(key)

    def _client(self, read_timeout: int) -> Any:
        """Return a client that gives up after this many seconds without a byte from S3."""
        from obstore.store import S3Store

        if read_timeout not in self._clients:
            retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=_STALL_SECONDS - 1)}
            options: Any = {
                "connect_timeout": f"{_STALL_SECONDS}s",
                "read_timeout": f"{read_timeout}s",
                "timeout": "24h",
                "allow_http": True,  # plain HTTP is used only if AWS_ENDPOINT asks for it
            }
            self._clients[read_timeout] = S3Store.from_url(
                self.url, retry_config=retries, client_options=options, disable_bulk_delete=True
            )
        return self._clients[read_timeout]

    def _check_reachable(self) -> None:
        """Raise RankdError unless S3 answers a request. "Not found" is an answer."""
        with self._translate_errors(), suppress(FileNotFoundError):
            self._store.head(".lock")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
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
        """Lock the folder and yield its index. Changes to it are saved even if a later transfer fails."""
        with self.lock, self._translate_errors():
            path = self.folder / ".index"
            before = path.read_text() if path.exists() else "{}"
            index = json.loads(before)
            try:
                yield index
            finally:
                if (after := json.dumps(index)) != before:
                    with atomic_write(path) as temporary:
                        temporary.write_text(after)

    def _size_and_time(self, key: str) -> list[int]:
        stat = (self.folder / key).stat()
        return [stat.st_size, stat.st_mtime_ns]

    def _list_etags(self, known: Container[str]) -> dict[str, str]:
        """Return the ETag of each file on S3.

        Web consoles mark a folder with an empty object, which is listed without its slash. So an empty object counts
        only if it is `known`, and no object counts whose key is also a folder.
        """
        entries = [entry for page in self._store.list() for entry in page if _is_safe_path(entry["path"])]
        files = {entry["path"]: entry["e_tag"] for entry in entries if entry["size"] or entry["path"] in known}
        folders = {key.rsplit("/", depth)[0] for key in files for depth in range(1, key.count("/") + 1)}
        return {key: etag for key, etag in files.items() if key not in folders}

    def _files_to_upload(self) -> set[str]:
        """Return the keys of the local files that have an extension, other than hidden files and locks."""
        paths = (path for path in self.folder.rglob("[!.]*.*") if path.suffix != ".lock" and path.is_file())
        return set(filter(_is_safe_path, (path.relative_to(self.folder).as_posix() for path in paths)))

    def _upload(self, key: str, file: Path | bytes) -> str:
        """Upload one object and return its ETag.

        S3 sends nothing until it has received a whole part, so the upload needs a long timeout. To notice an outage
        sooner than that, a second connection keeps checking that S3 answers.
        """
        size = len(file) if isinstance(file, bytes) else file.stat().st_size
        sending_seconds = min(size, _PART_BYTES * _PARTS_AT_ONCE) // _SLOWEST_UPLOAD
        # Each timeout needs its own client, so the time is rounded up to a power of two.
        client = self._client(_STORING_SECONDS + (sending_seconds and 2 ** sending_seconds.bit_length()))

        async def upload_and_watch() -> str:
            upload = asyncio.ensure_future(
                client.put_async(key, file, chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE)
            )
            while not (await asyncio.wait([upload], timeout=_CHECK_PAUSE_SECONDS))[0]:
                await asyncio.to_thread(self._check_reachable)
            return str(upload.result()["e_tag"])

        with ThreadPoolExecutor(1) as thread:  # the caller's thread may have an event loop already
            return thread.submit(asyncio.run, upload_and_watch()).result()


def _is_safe_path(key: str) -> bool:
    """Say whether a key is a valid path inside the folder. Names that start with a dot are reserved for local files."""
    return all(name and name[0] != "." and name.isprintable() and len(name.encode()) < 256 for name in key.split("/"))


def _in_dependency_order(keys: Iterable[str]) -> list[str]:
    """Sort keys so that a transfer that stops halfway leaves no file that refers to a missing one.

    A JSON file lists the data files that count, so it comes after them. A checkpoint refers to a position in the
    journal, so it comes last.
    """
    return sorted(keys, key=lambda key: (key.endswith("checkpoint.npz"), key.endswith(".json"), key))
