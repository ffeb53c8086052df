"""Calling the service from Python."""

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
from rankd.ranking.messages import Ranking, RankOptions, listed, plain
from rankd.replies import EventsReceipt, Item, User, WriteReceipt

Records = Iterable[Mapping[str, Any]]
_TRY_AGAIN = 408, 429, 502, 503, 504


class _Call[T](NamedTuple):
    method: str
    path: str
    result: type[T]
    body: Any = None


def _rank(candidates: Iterable[Any], options: RankOptions) -> _Call[Ranking]:
    body = {"candidates": listed(candidates), **options}
    if body.get("request_id") is None:
        body["request_id"] = secrets.token_hex(16)
    return _Call("POST", "/v1/rank", Ranking, body)


def _events(events: Records) -> _Call[EventsReceipt]:
    """One that nothing else would tell from its retry gets an id."""
    named = [
        {**event, "event_id": secrets.token_hex(16)}
        if event.get("event_id") is event.get("request_id") is event.get("timestamp") is None
        else dict(event)
        for event in events
    ]
    return _Call("POST", "/v1/events", EventsReceipt, {"events": named})


def _write(kind: Literal["items", "users"], records: Records, patch: bool) -> _Call[WriteReceipt]:
    return _Call("PATCH" if patch else "PUT", f"/v1/{kind}", WriteReceipt, {kind: list(map(dict, records))})


def _record[T](method: str, kind: str, id: str | int, result: type[T]) -> _Call[T]:
    return _Call(method, f"/v1/{kind}/{quote(str(id), safe='').replace('.', '%2E')}", result)


class _Attempts[T]:
    """One call's tries, for both clients. Each is the pause before it, and its request."""

    def __init__(self, http: httpx.Client | httpx.AsyncClient, call: _Call[T], retries: int) -> None:
        self._http, self._call, self._retries, self.problem = http, call, retries, ""

    def __iter__(self) -> Iterator[tuple[float, httpx.Request]]:
        call, headers = self._call, {"Content-Type": "application/json"}
        content = call.body and msgspec.json.encode(plain(call.body))
        for attempt in range(self._retries + 1):
            pause = random.uniform(0.5, 1) * min(2, 0.05 * 4 ** (attempt - 1)) if attempt else 0
            yield pause, self._http.build_request(call.method, call.path, content=content, headers=headers)

    def is_final(self, reply: httpx.Response) -> bool:
        self.problem = f"{reply.status_code}, {_problem(reply).get('detail', reply.reason_phrase)}"
        return reply.status_code not in _TRY_AGAIN

    def result(self, reply: httpx.Response) -> T:
        if reply.is_success:
            return msgspec.json.decode(reply.content or b"null", type=self._call.result)
        if field := (problem := _problem(reply)).get("field"):
            raise InvalidRequest(field, problem["detail"].removeprefix(f"{field}: "))
        raise (NotFound if reply.status_code == 404 else RankdError)(f"The service answered {self.problem}")

    def failure(self) -> Unavailable:
        return Unavailable(f"rankd did not answer in {self._retries + 1} tries: {self.problem}")


def _problem(reply: httpx.Response) -> dict[str, Any]:
    return dict(reply.json()) if reply.headers.get("content-type") == "application/problem+json" else {}


def _options(url: str, api_key: str | None, timeout: float, more: dict[str, Any]) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return {
        "base_url": url,
        "timeout": timeout,
        "trust_env": False,
        **more,
        "headers": headers | more.get("headers", {}),
    }


class Client:
    """`timeout` is in seconds, for each try. A call that has had its retries raises Unavailable."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        timeout: float = 3,
        retries: int = 2,
        **httpx_options: Any,
    ) -> None:
        self._http, self._retries = httpx.Client(**_options(url, api_key, timeout, httpx_options)), retries

    def rank(self, candidates: Iterable[Any], **options: Unpack[RankOptions]) -> Ranking:
        return self._send(_rank(candidates, options))

    def send_events(self, events: Records) -> EventsReceipt:
        return self._send(_events(events))

    def put_items(self, items: Records, *, patch: bool = False) -> WriteReceipt:
        return self._send(_write("items", items, patch))

    def put_users(self, users: Records, *, patch: bool = False) -> WriteReceipt:
        return self._send(_write("users", users, patch))

    def get_item(self, id: str | int) -> Item:
        return self._send(_record("GET", "items", id, Item))

    def get_user(self, id: str | int) -> User:
        return self._send(_record("GET", "users", id, User))

    def delete_item(self, id: str | int) -> None:
        self._send(_record("DELETE", "items", id, object))

    def delete_user(self, id: str | int) -> None:
        self._send(_record("DELETE", "users", id, object))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send[T](self, call: _Call[T]) -> T:
        for pause, request in (attempts := _Attempts(self._http, call, self._retries)):
            if pause:
                time.sleep(pause)
            try:
                if attempts.is_final(reply := self._http.send(request)):
                    return attempts.result(reply)
            except httpx.TransportError as error:
                attempts.problem = repr(error)
        raise attempts.failure()


class AsyncClient:
    """As `Client`, for asyncio."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        timeout: float = 3,
        retries: int = 2,
        **httpx_options: Any,
    ) -> None:
        self._http, self._retries = httpx.AsyncClient(**_options(url, api_key, timeout, httpx_options)), retries

    async def rank(self, candidates: Iterable[Any], **options: Unpack[RankOptions]) -> Ranking:
        return await self._send(_rank(candidates, options))

    async def send_events(self, events: Records) -> EventsReceipt:
        return await self._send(_events(events))

    async def put_items(self, items: Records, *, patch: bool = False) -> WriteReceipt:
        return await self._send(_write("items", items, patch))

    async def put_users(self, users: Records, *, patch: bool = False) -> WriteReceipt:
        return await self._send(_write("users", users, patch))

    async def get_item(self, id: str | int) -> Item:
        return await self._send(_record("GET", "items", id, Item))

    async def get_user(self, id: str | int) -> User:
        return await self._send(_record("GET", "users", id, User))

    async def delete_item(self, id: str | int) -> None:
        await self._send(_record("DELETE", "items", id, object))

    async def delete_user(self, id: str | int) -> None:
        await self._send(_record("DELETE", "users", id, object))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _send[T](self, call: _Call[T]) -> T:
        for pause, request in (attempts := _Attempts(self._http, call, self._retries)):
            if pause:
                await asyncio.sleep(pause)
            try:
                if attempts.is_final(reply := await self._http.send(request)):
                    return attempts.result(reply)
            except httpx.TransportError as error:
                attempts.problem = repr(error)
        raise attempts.failure()
