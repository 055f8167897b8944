"""The way to a URL: the proxy, the certificate authorities and the headers that every request carries."""

import base64
import functools
import ipaddress
import os
import socket
import ssl
from contextlib import suppress
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import certifi

from mcpledger.actors.platforms import KEEPALIVE as KEEPALIVE
from mcpledger.actors.transports.base import Unusable, Wiring
from mcpledger.events.version import __version__

CONNECT_S = 10
_FRAMING = ("content-length", "transfer-encoding")  # Pasted from some request, they fit no other.


def request_headers(wiring: Wiring) -> dict[str, str]:
    """By lower-case name, so that a later source replaces an earlier one however it spells the name."""
    headers = {"user-agent": f"mcpledger/{__version__}"}
    if "@" in wiring.endpoint.url and (url := urlsplit(wiring.endpoint.url)).username is not None:
        login = f"{unquote(url.username)}:{unquote(url.password or '')}"
        headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    for source in (wiring.endpoint.headers, wiring.credentials.headers()):
        headers.update(
            (name.lower(), value) for name, value in source.items() if name.lower() not in _FRAMING
        )
    return headers


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return f".{host.lower().rstrip('.')}".endswith(".localhost")


def proxy_for(url: str) -> str | None:
    """From HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY, in either case. Raises `Unusable`."""
    parts, proxies = urlsplit(url), getproxies_environment()
    if is_loopback(parts.hostname or "") or _is_exempt(parts, proxies.get("no", "")):
        return None
    own = "https" if parts.scheme in ("https", "wss") else "http"
    kind = own if own in proxies else "all"
    proxy = proxies.get(kind, "").strip()
    if not proxy:
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    with suppress(ValueError):
        route = urlsplit(proxy)
        if route.hostname and route.port != 0 and "@" not in route.path + route.query + route.fragment:
            return proxy
    # Not its value, since nothing says which part of that is a password.
    cause = (
        f"{kind.upper()}_PROXY is no proxy's URL; a `/`, `?` or `#` in its password needs percent-encoding"
    )
    raise Unusable(cause, permanent=True)


def without_secrets(url: str) -> str:
    """For messages: a URL's login and query are where tokens hide."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def tls_context() -> ssl.SSLContext:
    """The public authorities, and beside them those that the environment names."""
    files = tuple(filter(None, map(os.environ.get, ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"))))
    return _tls_context(files, os.environ.get("SSL_CERT_DIR") or None)


def tls_to_proxy(proxy: str) -> ssl.SSLContext | None:
    """Unless it is told otherwise, httpx checks an https proxy against authorities of its own."""
    return tls_context() if urlsplit(proxy).scheme == "https" else None


def describe(error: BaseException) -> str:
    """The innermost cause, which libraries wrap in several layers that say less."""
    while inner := error.exceptions[0] if isinstance(error, BaseExceptionGroup) else _cause_of(error):
        error = inner
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate was refused: {error.verify_message}"
    if isinstance(error, OSError) and not isinstance(error, ssl.SSLError | socket.gaierror) and error.errno:
        return os.strerror(error.errno).lower()
    return str(error) or type(error).__name__


def _is_exempt(url: SplitResult, no_proxy: str) -> bool:
    """urllib knows only names and commas. People also write `*.name`, address ranges and spaces."""
    entries = no_proxy.replace(",", " ").split()
    for entry in entries:
        with suppress(ValueError):
            if ipaddress.ip_address(url.hostname or "") in ipaddress.ip_network(entry, strict=False):
                return True
    names = ",".join(entry.removeprefix("*.") for entry in entries)
    return "*" in entries or proxy_bypass_environment(url.netloc.rpartition("@")[2], {"no": names})


def _cause_of(error: BaseException) -> BaseException | None:
    cause = error.__cause__ or error.__context__
    return cause if isinstance(cause, Exception) and not isinstance(cause, BlockingIOError) else None


@functools.cache
def _tls_context(files: tuple[str, ...], folder: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where(), folder)
    for file in files:
        try:
            context.load_verify_locations(file)
        except OSError as error:
            raise Unusable(
                f"cannot load the certificates in {file}: {error.strerror}", permanent=True
            ) from None
    return context
