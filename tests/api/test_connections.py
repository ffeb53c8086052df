"""What a connection may hold before it has made a request."""

import socket
import sys
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.processes import environment, eventually, free_port, running

HEAD = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    """A worker with 256 descriptors at most, and a second for a request's head."""
    folder, port = tmp_path_factory.mktemp("connections"), free_port()
    command = ["bash", "-c", 'ulimit -n 256 && exec "$@"', "-", sys.executable, "-m", "rankd", "serve", "--port", port]
    with running(command, port, env=environment(models=folder, store=folder / "store.sqlite", body_seconds=0.5)):
        yield port


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=30)


def status_after(port, data):
    with connect(port) as client:
        with suppress(ConnectionError):
            client.sendall(data)
        return int(client.recv(12)[9:])


def is_closed(client):
    client.setblocking(False)
    try:
        while client.recv(1000):
            pass
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    return True


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (HEAD + b"Cookie: " + b"a" * 30_000 + b"\r\n\r\n", 200),
        (HEAD + b"Cookie: " + b"a" * 40_000 + b"\r\n\r\n", 431),
        (HEAD + b"Cookie: " + b"a" * 3_000_000, 431),
        (HEAD + b"a: b\r\n" * 300 + b"\r\n", 431),
        (HEAD + b"a: b\r\n" * 300, 431),
        (b"GET /" + b"a" * 100_000, 431),
        (
            b"POST /v1/events HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nTrailer-Of: "
            + b"a" * 100_000,
            431,
        ),
    ],
    ids=["large", "too large", "endless", "too many", "too many so far", "endless path", "endless trailer"],
)
def test_a_head_over_the_limit_is_refused(port, data, status):
    assert status_after(port, data) == status


def test_the_limit_is_for_each_request_of_a_connection(port):
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"Cookie": "a" * 20_000}, trust_env=False) as http:
        assert [http.get("/healthz").status_code for _ in range(5)] == [200] * 5


@pytest.mark.parametrize("start", [b"", HEAD, HEAD + b"\r\n" + HEAD], ids=["silent", "first head", "second head"])
def test_a_connection_that_does_not_finish_a_head_is_closed(port, start):
    with connect(port) as client:
        for request in start.partition(b"\r\n\r\n"):
            client.sendall(request)
            if request == b"\r\n\r\n":
                client.recv(12)
        assert eventually(lambda: is_closed(client))


def test_idle_connections_do_not_lock_out_other_callers(port):
    with ExitStack() as stack:
        clients = []
        for _ in range(400):
            clients.append(client := stack.enter_context(connect(port)))
            client.sendall(HEAD + b"\r\n")
            assert client.recv(12) == b"HTTP/1.1 200"
        assert (is_closed(clients[0]), is_closed(clients[-1])) == (True, False)
        assert httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).status_code == 200
