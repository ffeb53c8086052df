"""Authentication and authorisation.

With API keys, a caller needs a key that has the route's scope. Without keys, programs on this machine may call, but web
pages in its browser may not.
"""

import hashlib
import re
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.responses import Response
from starlette.types import Scope

from rankd.api.problems import problem
from rankd.errors import RankdError
from rankd.settings import Settings

SCOPES = "rank", "write", "admin"
_PUBLIC_PATHS = {"/healthz", "/readyz", "/docs", "/openapi.json"}
_WITHOUT_KEYS = "set RANKD_API_KEYS, or serve with --no-auth if the network is your protection"


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return bool((getattr(address, "ipv4_mapped", None) or address).is_loopback)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()  # A look-up by hash takes no longer for a key that is nearly right.


class AccessControl:
    """Decides who may call. RANKD_API_KEYS is `key:scope+scope,key:scope`, and a key without scopes has them all."""

    def __init__(self, settings: Settings) -> None:
        self._no_auth = settings.no_auth
        self._keys: dict[bytes, set[str]] = {}
        for number, entry in enumerate(settings.api_keys.split(",") if settings.api_keys else (), 1):
            key, colon, named = entry.strip().partition(":")
            scopes = set(named.split("+") if colon else SCOPES)
            if not re.fullmatch(r"[!-~]+", key) or not scopes <= set(SCOPES):
                raise RankdError(f"RANKD_API_KEYS: entry {number} is not KEY or KEY:rank+write+admin.")
            self._keys.setdefault(_digest(key.encode()), set()).update(SCOPES if "admin" in scopes else scopes)
        self._trusted_host = b"localhost"  # The last Host header that passed need not be parsed again.

    def check_address(self, host: str) -> None:
        """Refuse to listen where other machines could call a service that has no keys."""
        if not (self._keys or self._no_auth or is_loopback(host)):
            raise RankdError(
                f"On {host or 'every address'}, other machines could read and write everything; {_WITHOUT_KEYS}."
            )

    def refusal(self, scope: Scope, needed: str | None = None) -> Response | None:
        """Return the error response for a request that may not be served. `needed` overrides the route's scope."""
        if scope["path"] in _PUBLIC_PATHS:
            return None
        headers = dict(scope["headers"])
        if not self._keys:
            return problem(403, reason) if (reason := self._reason_to_refuse_without_keys(scope, headers)) else None
        kind, _, key = headers.get(b"authorization", b"").partition(b" ")
        if kind.lower() != b"bearer" or (scopes := self._keys.get(_digest(key.strip()))) is None:
            return problem(
                401, "Send a valid key as `Authorization: Bearer KEY`.", headers={"WWW-Authenticate": "Bearer"}
            )
        needed = needed or _scope_for(scope["method"], scope["path"])
        return problem(403, f'This key lacks the scope "{needed}".') if needed and needed not in scopes else None

    def _reason_to_refuse_without_keys(self, scope: Scope, headers: dict[bytes, bytes]) -> str | None:
        host, origin, site = headers.get(b"host", b"localhost"), headers.get(b"origin"), headers.get(b"sec-fetch-site")
        if (origin is not None and origin.partition(b"://")[2] != host) or site not in (None, b"same-origin", b"none"):
            return "A page of another site may not call a service that has no keys."
        if self._no_auth and not (origin or site or headers.get(b"user-agent", b"").startswith(b"Mozilla/")):
            return None
        if host != self._trusted_host:  # By DNS rebinding, a site can make its name point here and so share the origin.
            try:
                name = urlsplit(f"//{host.decode()}").hostname or ""
            except ValueError:
                name = ""
            if not is_loopback(name):
                return "Without keys, the service answers you only as localhost; set RANKD_API_KEYS."
            self._trusted_host = host
        peer = (scope.get("client") or ("127.0.0.1",))[0]
        return (
            None
            if self._no_auth or peer == "127.0.0.1" or is_loopback(peer)
            else f"You are not local; {_WITHOUT_KEYS}."
        )


def _scope_for(method: str, path: str) -> str | None:
    """Return the scope that a route needs, or None if any key will do."""
    if path in ("/v1/rank", "/metrics"):
        return "rank" if path == "/v1/rank" else None
    return "admin" if method in ("GET", "HEAD") else "write"
