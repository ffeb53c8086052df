"""`rankd.Ranker`: ranking inside a Python program. It runs an `Engine` on an event loop in a thread of its own."""

import asyncio
import threading
from collections.abc import Coroutine, Iterable
from pathlib import Path
from typing import Any, Self, Unpack

import uvloop

from rankd.errors import InvalidRequest, RankdError
from rankd.ranking.engine import Engine
from rankd.ranking.messages import Ranking, RankOptions, RankRequest, as_candidate_list, validated, without_numpy
from rankd.settings import read_settings


class Ranker:
    """Ranks as the service does, without HTTP. It reads the same store, and swaps in each new model version.

    `models`, `store` and any other setting default to their RANKD_* variables. Any thread may call `rank`.
    """

    def __init__(self, models: str | Path | None = None, store: str | Path | None = None, **settings: Any) -> None:
        self._engine = Engine(read_settings(models=models, store=store and str(store), **settings))
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rankd", daemon=True)
        self._thread.start()
        try:
            self._run(self._engine.start())
        except BaseException:
            self.close()
            raise

    def rank(self, candidates: Iterable[Any], **request: Unpack[RankOptions]) -> Ranking:
        """Score the candidates for a user, best first.

        It takes the keys of a POST /v1/rank body, and raises InvalidRequest where that route answers 422.
        """
        body = without_numpy({"candidates": as_candidate_list(candidates), **request})
        try:
            return self._run(self._engine.rank(validated(RankRequest.model_validate, body)))
        except UnicodeEncodeError as error:
            raise InvalidRequest("body", f"{error.object[:80]!r} is not valid Unicode") from None

    def close(self) -> None:
        """Journal the rankings that are still buffered, and stop the thread. A second call does nothing."""
        if not self._loop.is_closed():
            self._run(self._engine.close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run[T](self, work: Coroutine[Any, Any, T]) -> T:
        if not self._thread.is_alive():
            work.close()
            raise RankdError("This Ranker is closed, or was made before a fork; make a new one.")
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
