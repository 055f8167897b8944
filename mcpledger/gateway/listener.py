"""An HTTP gateway's socket and token, which are checked before any server starts."""

import importlib.util
import ipaddress
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from mcpledger.config.locations import Locations
from mcpledger.events.errors import ConfigError
from mcpledger.store.files import key_file

PATH = "/mcp"
BACKLOG = 4096  # Connections that may wait to be accepted. The system may lower it.
TOKEN_VARIABLE = "MCPLEDGER_SERVE_TOKEN"
_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")


@dataclass(frozen=True)
class Listener:
    """A bound socket, with the host names and the token that requests must have."""

    socket: socket.socket
    address: tuple[str, int]
    names: Sequence[str]  # The host names allowed in the Host and Origin headers.
    token: str = field(repr=False)

    @property
    def url(self) -> str:
        return f"http://{bracketed(self.names[0])}:{self.address[1]}{PATH}"

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.address[0]).is_loopback


def bracketed(name: str) -> str:
    return f"[{name}]" if ":" in name else name


def take_token() -> str:
    """Return the bearer token, and remove its variable so that no server inherits it."""
    token = os.environ.pop(TOKEN_VARIABLE, None)
    if token is None:
        return key_file(Locations.from_environment().state / "serve.key").hex()
    if not re.fullmatch(r"[!-~]{16,}", token.strip()):
        raise ConfigError(f"{TOKEN_VARIABLE} must be 16 or more ASCII characters, without spaces")
    return token.strip()


def listen(where: str, further_names: Sequence[str]) -> Listener:
    """Bind `where`, which is `PORT` or `HOST:PORT`."""
    if importlib.util.find_spec("hypercorn") is None:
        raise ConfigError("--http needs Hypercorn: install mcpledger with its extra `http`")
    host, _, port = where.lower().rpartition(":")
    host = host.strip("[]") or _LOOPBACK_NAMES[0]
    if not re.fullmatch("[0-9]{1,5}", port) or int(port) > 65_535 or "/" in host:
        raise ConfigError(f"--http takes PORT or HOST:PORT, not {where!r}")
    names = [name.lower().strip("[]") for name in further_names]
    for name in names:
        if not re.fullmatch(r"[\w.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*", name):
            raise ConfigError(f"--allow-host takes a host's name without scheme or port, not {name!r}")
    if host not in ("0.0.0.0", "::"):
        names.insert(0, host)
    elif not names:
        raise ConfigError(f"to listen on {host}, say with --allow-host NAME which name clients will use")
    token = take_token()
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        bound = socket.create_server((host, int(port)), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigError(f"cannot listen on {bracketed(host)}:{port}: {cause}") from None
    return Listener(bound, bound.getsockname()[:2], [*names, *_LOOPBACK_NAMES], token)
