"""Reading a request's body, within limits on its size, its time and the worker's memory."""

import asyncio

from starlette.requests import Request

from rankd.errors import InvalidRequest, Overloaded, TooLarge, TooSlow
from rankd.settings import Settings

_UNCOUNTED_BYTES = 65_536  # A connection's own buffers are as large, so a smaller body is not worth counting.
_BODIES_IN_MEMORY = 4  # The memory budget is this many bodies of the largest allowed size.
_WAIT_FOR_MEMORY = 0.2  # seconds


class BodyReader:
    """Reads the bodies of one worker's requests. Large bodies share a memory budget until their requests end."""

    def __init__(self, settings: Settings) -> None:
        self._limit = settings.max_body_bytes
        self._seconds = settings.body_seconds
        self._free_bytes = _BODIES_IN_MEMORY * settings.max_body_bytes

    async def read(self, request: Request) -> bytearray:
        """Return the whole body, or raise TooLarge, TooSlow or Overloaded."""
        headers = request.scope["headers"]
        self._check_size(next((int(value) for name, value in headers if name == b"content-length"), 0))
        try:
            async with asyncio.timeout(self._seconds):
                return await self._receive(request)
        except TimeoutError:
            raise TooSlow("body", f"it did not arrive within {self._seconds:g} s (RANKD_BODY_SECONDS)") from None

    async def _receive(self, request: Request) -> bytearray:
        data = bytearray()
        while True:
            message = await request.receive()
            if message["type"] != "http.request":
                raise InvalidRequest("body", "the client left before it was complete")
            part = message.get("body", b"")
            if len(data) + len(part) > _UNCOUNTED_BYTES:
                await self._reserve(len(part))
            data += part
            self._check_size(len(data))
            if not message.get("more_body", False):
                return data

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise TooLarge("body", f"it is over the limit of {self._limit} bytes (RANKD_MAX_BODY_BYTES)")

    async def _reserve(self, size: int) -> None:
        """Take bytes from the budget until the present request's task ends."""
        if size > self._free_bytes:
            # Memory may come free meanwhile. If it does not, the wait slows down a caller that retries at once.
            await asyncio.sleep(_WAIT_FOR_MEMORY)
        if size > self._free_bytes:
            raise Overloaded("The worker holds as many large bodies as it may.")
        self._free_bytes -= size
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(lambda _: self._release(size))

    def _release(self, size: int) -> None:
        self._free_bytes += size
