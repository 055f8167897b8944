"""Matches a URL against a policy's pattern, part by part, so that no `*` reaches from one into the next."""

import contextlib
import ipaddress
import posixpath
import re
import socket
from typing import NamedTuple
from urllib.parse import unquote

from mcpledger.gates.globs import glob

_PARTS = re.compile(
    r"(?:(?P<scheme>[^:/?#]*)://)?(?:[^/?#]*@)?(?P<host>\[[^/?#]*\]|[^:/?#]*)(?::(?P<port>[^/?#]*))?"
    r"(?P<path>[^?#]*)(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.DOTALL,
)
_DEFAULT_PORTS = {"http": "80", "ws": "80", "https": "443", "wss": "443"}


class Url(NamedTuple):
    """The parts of a URL, or of a pattern for URLs."""

    scheme: str
    host: str
    port: str
    path: str
    query: str | None


def split_url(text: str) -> Url:
    found = _PARTS.fullmatch(text.strip())
    assert found is not None  # Every part is optional.
    port = found["port"] or ""
    scheme = (found["scheme"] or "*").lower()
    return Url(scheme, _host(found["host"]), port.lstrip("0") or port, found["path"], found["query"])


def url_matches(pattern: Url, url: Url, *, denying: bool) -> bool:
    """Match a URL. If its path can be read in two ways, a denial needs one and an allowance both."""
    default_port = _DEFAULT_PORTS.get(url.scheme, "")
    any_port = pattern.host.endswith("*") or denying
    port = pattern.port or ("*" if any_port else default_port)
    pairs = ((pattern.scheme, url.scheme), (pattern.host, url.host), (port, url.port or default_port))
    if not all(glob(wanted)(found) for wanted, found in pairs):
        return False
    if pattern.query is not None and not glob(pattern.query)(url.query or ""):
        return False
    if not pattern.path:
        return True
    sent, served = url.path or "/", _normalized_path(url.path)
    if denying:
        matches_normalized = glob(_normalized_path(pattern.path).rstrip("/"))
        return glob(pattern.path)(sent) or any(
            matches_normalized(served.rstrip("/") + end) for end in ("", "/")
        )
    return glob(pattern.path)(sent) and glob(_normalized_path(pattern.path))(served)


def _host(host: str) -> str:
    """Normalize a host: its case, a final dot, Unicode, and the many ways to write an IP address."""
    host = unquote(host)
    with contextlib.suppress(UnicodeError):
        host = host if host.isascii() else host.encode("idna").decode()
    host = host.lower().rstrip(".")
    with contextlib.suppress(ValueError, OSError):
        if host.startswith("["):
            address = ipaddress.IPv6Address(host[1:-1])
            return str(address.ipv4_mapped or f"[{address}]")
        return socket.inet_ntoa(socket.inet_aton(host))
    return host


def _normalized_path(path: str) -> str:
    normalized = posixpath.normpath("/" + unquote(path).replace("\\", "/").lstrip("/"))
    return normalized + "/" if path.endswith("/") and normalized != "/" else normalized
