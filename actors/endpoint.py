"""How to reach a server, with every variable expanded. It holds secrets, so it is never logged."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
PROXY_VARIABLE = re.compile(r"(HTTPS?|ALL|NO)_PROXY", re.IGNORECASE)
CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS")


@dataclass(frozen=True, repr=False)
class HeadersHelper:
    """A command that prints the headers for a remote server."""

    command: str  # For a shell.
    cwd: str
    env: Mapping[str, str]  # Its whole environment.


@dataclass(frozen=True, repr=False)
class Endpoint:
    """The command, URL or in-process object of one server."""

    command: str = ""
    args: tuple[str, ...] = ()
    # For a process, its whole environment. For a URL, the proxy and certificate variables.
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None
    url: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    headers_helper: HeadersHelper | None = None  # Only if its folder is trusted.
    oauth: Mapping[str, Any] = field(default_factory=dict)  # The entry's `oauth` object.
    peer: Any = None  # An SDK server, a bridge or a custom transport's factory.
    peer_name: str = ""  # The server's name on a bridge.
    secrets: tuple[str, ...] = ()  # Values to keep out of the log.
