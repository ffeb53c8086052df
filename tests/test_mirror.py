"""The S3 mirror against buckets that web consoles have edited, other vendors' servers, and outages."""

import asyncio
import os
import random
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from rankd.errors import RankdError
from rankd.mirror import S3Mirror
from tests.s3 import s3  # noqa: F401

PLACE = Path("s3://rankd/p")


class Bucket(BaseHTTPRequestHandler):
    """A minimal S3 server for what SeaweedFS cannot do: list any key, refuse bulk deletes, and be slow."""

    def answer(self, status, body=b"", pause=0):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "ETag": "x", "Last-Modified": self.date_time_string()}.items():
            self.send_header(name, value)
        self.end_headers()
        for part in [bytes([byte]) for byte in body] if pause else [body]:
            time.sleep(pause)
            self.wfile.write(part)

    def do_GET(self):
        if "list-type" not in self.path:
            return self.answer(200, self.server.objects[self.path.removeprefix("/rankd/")], self.server.pause)
        entry = "<Key>{}</Key><Size>{}</Size><ETag>x</ETag><LastModified>2020-01-01T00:00:00Z</LastModified>"
        entries = (f"<Contents>{entry.format(key, len(data))}</Contents>" for key, data in self.server.objects.items())
        return self.answer(200, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode())

    def do_PUT(self):
        parts = []
        for _ in range(10):
            time.sleep(self.server.pause)
            parts.append(self.rfile.read(int(self.headers["Content-Length"]) // 10))
        self.server.objects[self.path.removeprefix("/rankd/")] = b"".join(parts)
        self.answer(200)

    def do_DELETE(self):
        del self.server.objects[self.path.removeprefix("/rankd/")]
        self.answer(204)

    def do_HEAD(self):
        self.answer(404)


@pytest.fixture
def bucket(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.objects, server.pause = {}, 0
        variables = {"ENDPOINT": f"http://127.0.0.1:{server.server_port}", "REGION": "us-east-1"}
        for name, value in (variables | {"ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "secret"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


def test_folder_markers_and_keys_that_are_no_safe_path_are_ignored(bucket, tmp_path):
    markers = ["p/", "p/main/", "p/empty/", "p/main/20240101T000000.000Z/", "p/main_$folder$"]
    others = ["p/main", "p/.index", "p/.lock", "p/" + "n" * 300]
    bucket.objects |= dict.fromkeys(markers, b"") | dict.fromkeys(others, b"junk") | {"p/main/PIN": b"1"}
    mirror = S3Mirror(PLACE, tmp_path)
    assert mirror.pull() == mirror.pull() == ["main/PIN"]
    assert (tmp_path / "rankd/p/main/PIN").read_bytes() == b"1"
    bucket.objects["p/a//b"] = b"junk"
    with pytest.raises(RankdError, match=r"p/a//b.*remove that object"):
        mirror.pull()


def test_deleting_needs_no_bulk_delete(bucket, tmp_path):
    bucket.objects |= {"p/a": b"1", "p/b": b"2"}
    S3Mirror(PLACE, tmp_path).delete(["a"])
    assert bucket.objects == {"p/b": b"2"}


def test_pushing_deletes_only_the_files_that_were_removed_locally(bucket, tmp_path):
    """The model registry may lie under the state's prefix, and its PIN has no extension."""
    kept = {"p/models/main/PIN": b"1", "p/poetry.lock": b"2", "p/journal/new.parquet": b"3"}
    bucket.objects |= kept | {"p/journal/old.parquet": b"4"}
    mirror = S3Mirror(PLACE, tmp_path)
    mirror.pull()
    (mirror.folder / "journal/old.parquet").unlink()
    mirror.push()
    assert bucket.objects == kept


def test_a_slow_transfer_that_makes_progress_goes_on(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("rankd.mirror._STALL_SECONDS", 2)
    bucket.objects, bucket.pause, mirror = {"p/a": b"0123456789"}, 0.25, S3Mirror(PLACE, tmp_path)
    sending = threading.Thread(target=mirror.put, args=[{"b": bytes(4_000_000)}])
    sending.start()
    mirror.pull(lambda key: key == "a")
    sending.join()
    assert (mirror.folder / "a").read_bytes() == b"0123456789"
    assert len(bucket.objects["p/b"]) == 4_000_000


def test_every_call_gives_up_on_an_s3_that_hangs_and_none_waits_for_the_lock(s3, tmp_path, monkeypatch):  # noqa: F811
    large = random.Random(0).randbytes(12_000_000)
    S3Mirror(PLACE, tmp_path).put({"a": large})
    S3Mirror(PLACE, tmp_path).pull()
    assert (tmp_path / "rankd/p/a").read_bytes() == large
    monkeypatch.setattr("rankd.mirror._STALL_SECONDS", 1)
    free, blocked = S3Mirror(PLACE, tmp_path / "free"), S3Mirror(PLACE, tmp_path)

    async def calls():
        steps = [free.pull, blocked.pull, lambda: free.delete(["a"]), lambda: free.put({"b": large})]
        async with asyncio.timeout(60):
            return await asyncio.gather(*map(asyncio.to_thread, steps), return_exceptions=True)

    with S3Mirror(PLACE, tmp_path).lock:
        os.kill(s3.pid, signal.SIGSTOP)
        errors = asyncio.run(calls())
    assert [str(error).split(": ")[0] for error in errors] == ["s3://rankd/p is not available"] * 4
