"""The service's log."""

import json
import logging
import sys
from time import monotonic
from typing import Any

from rankd.features.times import format_time

log = logging.getLogger("rankd")


class LogFormatter(logging.Formatter):
    """Writes each entry as a line of JSON, or as plain text on a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        about = getattr(record, "about", {})
        if sys.stderr.isatty():
            return f"{record.levelname}: {super().format(record)} {json.dumps(about) if about else ''}"
        entry = {
            "time": format_time(int(record.created * 1000)),
            "level": record.levelname.lower(),
            "pid": record.process,
        }
        error = {"error": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(entry | {"message": record.getMessage().strip()} | about | error)


CONFIG: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"lines": {"()": f"{__name__}.LogFormatter"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "lines"}},
    "root": {"handlers": ["stderr"]},
    "loggers": {name: {"level": "INFO"} for name in ("rankd", "uvicorn")},
}


class RateLimitedLog:
    """Logs each message at most once a second, so that a fault does not also flood the log."""

    def __init__(self) -> None:
        self._next: dict[str, float] = {}

    def log(self, level: int, message: str, error: BaseException | None = None, **about: object) -> None:
        if (now := monotonic()) >= self._next.get(message, 0):
            self._next[message] = now + 1
            log.log(level, message, exc_info=error, extra={"about": about})
