"""Errors whose message is meant for the user. The CLI prints them, and the API turns them into problem documents."""

from difflib import get_close_matches


class RankdError(Exception):
    """The base of rankd's errors. Its message says what went wrong, where, and what to do."""


class InvalidRequest(RankdError):
    """A request has a bad value at `field`, which is a JSON path such as `candidates[3].id`."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(f"{field}: {message}")
        self.field, self.message = field, message


class TooLarge(InvalidRequest):
    """A request exceeds a configured limit."""


class NotFound(RankdError):
    """The model, version, user, item or store does not exist."""


class StoreUnavailable(RankdError):
    """The store did not answer, so a write may or may not have been made."""


class Unavailable(RankdError):
    """A client got no answer from the service, so a write may or may not have been made."""


class Overloaded(RankdError):
    """The worker refused a request because it could not serve it in time. Nothing was done."""


class TooSlow(InvalidRequest):
    """A request's body did not arrive in time."""


def suggest(name: str, known: list[str]) -> str:
    """Return the end of a message about an unknown name: the closest known name, or else a list of them."""
    close = get_close_matches(name, known, 1)
    return f'did you mean "{close[0]}"?' if close else f"expected one of: {', '.join(known[:30])}."


def describe_error(error: Exception) -> str:
    """Describe an error in a phrase, for a report on work that continues after it. An unexpected one gets its type."""
    return str(error).rstrip(".") if isinstance(error, RankdError | OSError) else f"{type(error).__name__}: {error}"
