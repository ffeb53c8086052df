"""The Python clients of the HTTP API: `Client`, and `AsyncClient` for asyncio."""

import asyncio
import random
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Self, Unpack
from urllib.parse import quote

import httpx
import msgspec

from rankd.errors import InvalidRequest, NotFound, RankdError, Unavailable
from rankd.ranking.messages import Ranking, RankOptions, as_candidate_list, without_numpy
from rankd.replies import EventsReceipt, Item, User, WriteReceipt

Records = Iterable[Mapping[str, Any]]
_RETRYABLE_STATUSES = 408, 429, 502, 503, 504


class _Call[T](NamedTuple):
    """One call to the API, and the type that its reply is decoded into."""

    method: str
    path: str
    result: type[T]
    body: Any = None


def _rank_call(candidates: Iterable[Any], options: RankOptions) -> _Call[Ranking]:
    """Build a ranking call. Its request id is chosen here, so that all retries have the same one."""
    body = {"candidates": as_candidate_list(candidates), **options}
    if body.get("request_id") is None:
        body["request_id"] = secrets.token_hex(16)
    return _Call("POST", "/v1/rank", Ranking, body)


def _events_call(events: Records) -> _Call[EventsReceipt]:
    """Build an events call. An event that has no deduplication key gets an event id, so that a retry is idempotent."""
    identified = [
        {**event, "event_id": secrets.token_hex(16)}
        if all(event.get(key) is None for key in ("event_id", "request_id", "timestamp"))
        else dict(event)
        for event in events
    ]
    return _Call("POST", "/v1/events", EventsReceipt, {"events": identified})


def _write_call(kind: Literal["items", "users"], records: Records, patch: bool) -> _Call[WriteReceipt]:
    return _Call("PATCH" if patch else "PUT", f"/v1/{kind}", WriteReceipt, {kind: list(map(dict, records))})


def _record_call[T](method: str, kind: str, id: str | int, result: type[T]) -> _Call[T]:
    # Dots are escaped too, because the ids "." and ".." would otherwise be read as steps in the path.
    return _Call(method, f"/v1/{kind}/{quote(str(id), safe='').replace('.', '%2E')}", result)


class _Attempts[T]:
    """The retry policy of one call, which both clients share.

    Iterating yields each attempt's request with the seconds to wait before it: exponential backoff with jitter.
    """

    def __init__(self, http: httpx.Client | httpx.AsyncClient, call: _Call[T], retries: int) -> None:
        self._http, self._call, self._retries = http, call, retries
        self.problem = ""  # what went wrong in the last attempt

    def __iter__(self) -> Iterator[tuple[float, httpx.Request]]:
        call, headers = self._call, {"Content-Type": "application/json"}
        content = call.body and msgspec.json.encode(without_numpy(call.body))
        for attempt in range(self._retries + 1):
            pause = random.uniform(0.5, 1) * min(2, 0.05 * 4 ** (attempt - 1)) if attempt else 0
            yield pause, self._http.build_request(call.method, call.path, content=content, headers=headers)

    def is_final(self, reply: httpx.Response) -> bool:
        """Say whether this reply ends the call, with success or with an error that a retry cannot cure."""
        self.problem = f"{reply.status_code}, {_problem_document(reply).get('detail', reply.reason_phrase)}"
        return reply.status_code not in _RETRYABLE_STATUSES

    def result(self, reply: httpx.Response) -> T:
        """Decode a final reply, or raise the error that it reports."""
        if reply.is_success:
            return msgspec.json.decode(reply.content or b"null", type=self._call.result)
        problem = _problem_document(reply)
        if field := problem.get("field"):
            raise InvalidRequest(field, problem["detail"].removeprefix(f"{field}: "))
        raise (NotFound if reply.status_code == 404 else RankdError)(f"The service answered {self.problem}")

    def failure(self) -> Unavailable:
        return Unavailable(f"rankd did not answer in {self._retries + 1} tries: {self.problem}")


def _problem_document(reply: httpx.Response) -> dict[str, Any]:
    return dict(reply.json()) if reply.headers.get("content-type") == "application/problem+json" else {}


def _httpx_arguments(url: str, api_key: str | None, timeout: float, extra: dict[str, Any]) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return {
        "base_url": url,
        "timeout": timeout,
        "trust_env": False,
        **extra,
        "headers": headers | extra.get("headers", {}),
    }


class Client:
    """A client for a rankd service.

    `timeout` is in seconds and applies to each attempt. A call is retried after a timeout, a lost connection or a
    temporary HTTP error, and raises Unavailable when its retries are used up. Other keywords are passed to httpx.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        timeout: float = 3,
        retries: int = 2,
        **httpx_options: Any,
    ) -> None:
        self._http, self._retries = httpx.Client(**_httpx_arguments(url, api_key, timeout, httpx_options)), retries

    def rank(self, candidates: Iterable[Any], **options: Unpack[RankOptions]) -> Ranking:
        """Rank the candidates. The options are the other keys of a `/v1/rank` body."""
        return self._send(_rank_call(candidates, options))

    def send_events(self, events: Records) -> EventsReceipt:
        """Send impressions, clicks and other events. They are stored when the call returns."""
        return self._send(_events_call(events))

    def put_items(self, items: Records, *, patch: bool = False) -> WriteReceipt:
        """Replace the items' features, or with `patch` change only the features that are given."""
        return self._send(_write_call("items", items, patch))

    def put_users(self, users: Records, *, patch: bool = False) -> WriteReceipt:
        """Replace the users' features, or with `patch` change only the features that are given."""
        return self._send(_write_call("users", users, patch))

    def get_item(self, id: str | int) -> Item:
        return self._send(_record_call("GET", "items", id, Item))

    def get_user(self, id: str | int) -> User:
        return self._send(_record_call("GET", "users", id, User))

    def delete_item(self, id: str | int) -> None:
        self._send(_record_call("DELETE", "items", id, object))

    def delete_user(self, id: str | int) -> None:
        self._send(_record_call("DELETE", "users", id, object))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send[T](self, call: _Call[T]) -> T:
        attempts = _Attempts(self._http, call, self._retries)
        for pause, request in attempts:
            if pause:
                time.sleep(pause)
            try:
                if attempts.is_final(reply := self._http.send(request)):
                    return attempts.result(reply)
            except httpx.TransportError as error:
                attempts.problem = repr(error)
        raise attempts.failure()


class AsyncClient:
    """A client for asyncio. It has the same options and methods as `Client`, and its methods are awaited."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        timeout: float = 3,
        retries: int = 2,
        **httpx_options: Any,
    ) -> None:
        self._http, self._retries = httpx.AsyncClient(**_httpx_arguments(url, api_key, timeout, httpx_options)), retries

    async def rank(self, candidates: Iterable[Any], **options: Unpack[RankOptions]) -> Ranking:
        return await self._send(_rank_call(candidates, options))

    async def send_events(self, events: Records) -> EventsReceipt:
        return await self._send(_events_call(events))

    async def put_items(self, items: Records, *, patch: bool = False) -> WriteReceipt:
        return await self._send(_write_call("items", items, patch))

    async def put_users(self, users: Records, *, patch: bool = False) -> WriteReceipt:
        return await self._send(_write_call("users", users, patch))

    async def get_item(self, id: str | int) -> Item:
        return await self._send(_record_call("GET", "items", id, Item))

    async def get_user(self, id: str | int) -> User:
        return await self._send(_record_call("GET", "users", id, User))

    async def delete_item(self, id: str | int) -> None:
        await self._send(_record_call("DELETE", "items", id, object))

    async def delete_user(self, id: str | int) -> None:
        await self._send(_record_call("DELETE", "users", id, object))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _send[T](self, call: _Call[T]) -> T:
        attempts = _Attempts(self._http, call, self._retries)
        for pause, request in attempts:
            if pause:
                await asyncio.sleep(pause)
            try:
                if attempts.is_final(reply := await self._http.send(request)):
                    return attempts.result(reply)
            except httpx.TransportError as error:
                attempts.problem = repr(error)
        raise attempts.failure()
