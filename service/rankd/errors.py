"""Errors whose message is meant for the user: the CLI prints them, the API makes problem documents of them."""

from difflib import get_close_matches


class RankdError(Exception):
    """Says what went wrong, where, and what to do."""


class InvalidRequest(RankdError):
    """A request with a bad value at `field`, a JSON path such as `candidates[3].id`."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(f"{field}: {message}")
        self.field, self.message = field, message


class TooLarge(InvalidRequest):
    """A request over a configured limit."""


class NotFound(RankdError):
    """No such model, version, user or item."""


class StoreUnavailable(RankdError):
    """The store did not answer, so a write may not have been made."""


class Unavailable(RankdError):
    """A client got no answer, so a write may or may not have been made."""


class Overloaded(RankdError):
    """The worker has more to do than it can in time. Nothing was done."""


class TooSlow(InvalidRequest):
    """A body that did not arrive in time."""


def suggest(name: str, known: list[str]) -> str:
    """The end of a message about a name that is not known."""
    close = get_close_matches(name, known, 1)
    return f'did you mean "{close[0]}"?' if close else f"expected one of: {', '.join(known[:30])}."


def reason_of(error: Exception) -> str:
    """For work that goes on after a failure."""
    return str(error).rstrip(".") if isinstance(error, RankdError | OSError) else f"{type(error).__name__}: {error}"
