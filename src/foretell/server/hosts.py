"""The names under which a server answers.

A web page can point its own name at 127.0.0.1 and then read from the server as its own origin. Its
requests still carry that name as their Host.
"""

import ipaddress
import re
from collections.abc import Collection
from contextlib import suppress

ANY_HOST = "*"

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")


def host_name(authority: str) -> str | None:
    """The name or address without its port, or None if it is malformed."""
    found = _AUTHORITY.fullmatch(authority.lower())
    return (found[1] or found[2].removesuffix(".")) if found else None


def is_allowed(authority: str, allowed: Collection[str]) -> bool:
    """Loopback names always are."""
    name = host_name(authority)
    return ANY_HOST in allowed or (name is not None and (name in allowed or _is_loopback(name)))


def own_origins(authority: str, allowed: Collection[str]) -> list[str]:
    """Those of the server's own page. Where any name is allowed, a page under an unlisted one could
    be a stranger's. Nobody can point an address elsewhere."""
    with suppress(ValueError):
        if not is_allowed(authority, set(allowed) - {ANY_HOST}):
            ipaddress.ip_address(host_name(authority) or "")
        return [f"{scheme}://{authority}" for scheme in ("http", "https")]
    return []


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.rpartition(".")[2] == "localhost"
