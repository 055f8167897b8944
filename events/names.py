"""Names for tools that every model API accepts. They depend on no order and are never parsed back."""

import difflib
import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterable

from mcpledger.events.text import clean_text

NAME_CHARS_MAX = 64
_LABEL_CHARS_MAX = 48  # Leaves room for the start of a tool's name and a hash.
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")


def safe(name: str) -> str:
    return _UNSAFE.sub("_", name)


def server_prefixes(servers: Collection[str], unapproved: Collection[str] = ()) -> dict[str, str]:
    """Give each server a prefix that starts no other server's, so that their tools cannot collide.

    The `unapproved` ones get theirs last, so a repository cannot rename the tools of any other server.
    """
    prefixes = _prefixes([server for server in servers if server not in unapproved])
    taken = tuple(prefixes.values())
    for server, prefix in _prefixes(unapproved).items():
        salt = ""
        while prefix.startswith(taken) or any(other.startswith(prefix) for other in taken):
            prefix, salt = _hashed_prefix(server, salt), salt + "+"
        prefixes[server] = prefix
    return prefixes


def _prefixes(servers: Collection[str]) -> dict[str, str]:
    plain = {server: f"mcp__{safe(server)}__" for server in servers}
    uses = Counter(plain.values())

    def is_usable(server: str) -> bool:
        prefix = plain[server]
        if len(server) > _LABEL_CHARS_MAX or (uses[prefix] > 1 and safe(server) != server):
            return False
        return not any(prefix[:end] in uses for end in range(len(prefix)))

    return {server: plain[server] if is_usable(server) else _hashed_prefix(server) for server in servers}


def _hashed_prefix(server: str, salt: str = "") -> str:
    label = re.sub("_+", "_", safe(server)).strip("_")
    return f"mcp__{label[:24]}-{_short_hash(server + salt)}__"


def renamed_tools(prefix: str, tools: Collection[str]) -> dict[str, str]:
    """The full names of the tools for which `prefix + tool` is too long or has other characters."""
    room = NAME_CHARS_MAX - len(prefix)
    unusable = sorted(tool for tool in tools if len(tool) > room or _UNSAFE.search(tool))
    taken = set(tools).difference(unusable)
    uses = Counter(map(safe, unusable))
    renamed = {}
    for tool in unusable:
        alias, salt = safe(tool), ""
        is_free = len(alias) <= room and uses[alias] == 1
        while not is_free or alias in taken:
            alias, is_free = f"{safe(tool)[: room - 7]}_{_short_hash(tool + salt)}", True
            salt += "+"
        taken.add(alias)
        renamed[tool] = prefix + alias
    return renamed


def is_within(uri: str, whole: str) -> bool:
    """Whether `uri` is the resource `whole` or a part of it, as a change notification may name."""
    return uri == whole or uri.startswith((f"{whole.removesuffix('/')}/", f"{whole}#"))


def _short_hash(name: str) -> str:
    return hashlib.sha256(clean_text(name).encode()).hexdigest()[:6]


def suggestion(name: str, names: Iterable[str]) -> str:
    """The end of an error message about a misspelled name, or nothing if no name is close."""
    near = difflib.get_close_matches(name, list(names), n=1, cutoff=0.7)
    return f"; did you mean {near[0]}?" if near else ""
