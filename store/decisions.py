"""A project's standing decisions, and commands between processes: a small log that is never pruned.

It is a JSON Lines file in the state folder, apart from the runs' log, so a log or bundle from somebody
else grants nothing. It only grows, so a host notices news by its size.
"""

import getpass
import os
import time
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds.gates import (
    ChoicesReset,
    Commanded,
    EntryDecided,
    SavedDecision,
    Switched,
    ToolDrifted,
    ToolsPinned,
    TrustDecided,
)
from mcpledger.store.files import make_private_folder

FORMAT = 1
_LOCK_SECONDS = 10
_Known = ChoicesReset | Commanded | EntryDecided | Switched | ToolDrifted | ToolsPinned | TrustDecided
_TAGS = {kind.__struct_config__.tag for kind in _Known.__args__}


class _Line(msgspec.Struct):
    format: int
    server: str
    event: msgspec.Raw


class _Tagged(msgspec.Struct):
    type: str


class Pin(NamedTuple):
    hash: str
    definition: str


@dataclass
class Decisions:
    """The log, folded up to `position`."""

    position: int = 0
    damaged: int = 0  # Lines that could not be read.
    trust: TrustDecided | None = None
    reset: ChoicesReset | None = None
    entries: dict[str, EntryDecided] = field(default_factory=dict)
    switches: dict[str, Switched] = field(default_factory=dict)
    pins: dict[str, dict[str, Pin]] = field(default_factory=dict)
    drifts: dict[str, dict[str, ToolDrifted]] = field(default_factory=dict)  # Seen, and not approved.
    accepted: dict[str, ToolsPinned] = field(default_factory=dict)  # The latest approval of changes.

    def in_force(self, servers: Container[str]) -> list[tuple[str, SavedDecision]]:
        """What people have decided about the project and these servers, oldest first."""
        found: list[tuple[str, SavedDecision]] = [("", one) for one in (self.trust, self.reset) if one]
        for decided in (self.entries, self.switches, self.accepted):
            found += [(server, one) for server, one in decided.items() if server in servers]
        return sorted(found, key=lambda pair: pair[1].at)

    def apply(self, server: str, decision: SavedDecision) -> None:
        match decision:
            case TrustDecided():
                self.trust = decision
            case ChoicesReset():
                self.reset, self.entries = decision, {}
            case EntryDecided(by_name=True):
                self.entries.setdefault(server, decision)  # It never overrides a person.
            case EntryDecided():
                self.entries[server] = decision
            case Switched():
                self.switches[server] = decision
            case ToolDrifted():
                drifts = self.drifts.setdefault(server, {})
                drifts[decision.tool] = decision
                if decision.hash == decision.pinned:
                    del drifts[decision.tool]
            case ToolsPinned():
                if decision.approved:
                    self.accepted[server] = decision
                pins = self.pins.setdefault(server, {})
                for tool, digest in decision.hashes.items():
                    # Two hosts can each see a tool first; the earlier one counts.
                    if decision.approved or tool not in pins:
                        pins[tool] = Pin(digest, decision.definitions.get(tool, ""))
                        self.drifts.get(server, {}).pop(tool, None)


class News(NamedTuple):
    decisions: list[tuple[str, SavedDecision]]
    position: int
    damaged: int


@dataclass(frozen=True)
class DecisionLog:
    """Every method blocks, and raises `LogUnavailable`."""

    path: Path

    def read(self) -> Decisions:
        news = self.after(0)
        folded = Decisions(news.position, news.damaged)
        for server, decision in news.decisions:
            folded.apply(server, decision)
        return folded

    def size(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError:
            return 0

    def after(self, position: int) -> News:
        try:
            with self.path.open("rb") as file:
                file.seek(position)
                data = file.read()
        except (FileNotFoundError, NotADirectoryError):
            data = b""
        except OSError as error:
            raise LogUnavailable(f"{self.path} cannot be read: {error.strerror}") from None
        whole = data[: data.rfind(b"\n") + 1]  # A writer may be in the middle of the rest.
        decisions: list[tuple[str, SavedDecision]] = []
        damaged = 0
        for text in whole.splitlines():
            try:
                line = msgspec.json.decode(text, type=_Line)
                if line.format > FORMAT:
                    raise LogUnavailable(
                        f"{self.path} has format {line.format}; upgrade mcpledger to read it"
                    )
                if msgspec.json.decode(line.event, type=_Tagged).type in _TAGS:
                    decisions.append((line.server, msgspec.json.decode(line.event, type=_Known)))
            except ValueError:
                damaged += 1
        return News(decisions, position + len(whole), damaged)

    def append(self, *decisions: tuple[str, SavedDecision]) -> None:
        """Each with its server, or "" for the project. The time and the user are filled in."""
        from filelock import FileLock

        data = b"".join(_encode(server, decision) for server, decision in decisions)
        try:
            make_private_folder(self.path.parent)
            with (
                FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_SECONDS, mode=0o600),
                open(self.path, "a+b", opener=lambda path, flags: os.open(path, flags, 0o600)) as file,
            ):
                file.seek(max(0, file.tell() - 1))
                is_torn = file.read(1) not in (b"", b"\n")  # By a writer that was killed.
                file.write(b"\n" * is_torn + data)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise LogUnavailable(f"{self.path} cannot be written: {error.strerror or error}") from None

    def post(self, command: str, server: str = "") -> None:
        """Tell the project's running hosts something about one server, or about all."""
        self.append((server, Commanded(command=command)))


def current_user() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):  # A container's user may have no name.
        return "unknown"


def stamped(decision: SavedDecision) -> SavedDecision:
    who, at = decision.who or current_user(), decision.at or time.time_ns() // 1_000_000
    return msgspec.structs.replace(decision, who=who, at=at)


def _encode(server: str, decision: SavedDecision) -> bytes:
    event = msgspec.Raw(msgspec.json.encode(stamped(decision)))
    return msgspec.json.encode(_Line(FORMAT, server, event)) + b"\n"
