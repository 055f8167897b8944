"""A server's way from its entry to a connection, and back."""

from typing import Literal

from mcpledger.events.kinds import Event
from mcpledger.events.specs import Listing, ListKind, ServerCache, ServerSpec, Verdict


class Configured(Event, frozen=True, tag="configured"):
    """The server's entry was read, or has changed."""

    spec: ServerSpec
    known: ServerCache = ServerCache()

    def describe(self) -> str:
        spec = self.spec
        return f"{spec.transport} ({spec.scope}) {' '.join((spec.url or spec.command, *spec.args))}".strip()


class Removed(Event, frozen=True, tag="removed"):
    """The server left the configuration."""


class Judged(Event, frozen=True):
    gate: str = ""
    reason: str = ""
    rule: str = ""
    file: str = ""
    who: str = ""
    fix: str = ""

    @classmethod
    def of(cls, verdict: Verdict) -> "Judged":
        return cls(verdict.gate, verdict.reason, verdict.rule, verdict.file, verdict.who, verdict.fix)


class Approved(Judged, frozen=True, tag="approved"):
    """A server that needs approval has it."""


class Invalid(Judged, frozen=True, tag="invalid"):
    """The entry cannot be used."""


class PolicyRejected(Judged, frozen=True, tag="policy-rejected"):
    """Policy forbids the server."""


class NeedsApproval(Judged, frozen=True, tag="needs-approval"):
    """Nobody has approved the entry as it stands."""


class Declined(Judged, frozen=True, tag="declined"):
    """Somebody declined the entry."""


class Disabled(Judged, frozen=True, tag="disabled"):
    """Somebody switched the server off."""


class Idle(Event, frozen=True, tag="idle"):
    """The server is not running, and starts when it is needed."""

    reason: str = ""


class Pending(Event, frozen=True, tag="pending"):
    """A first attempt to connect, or another try at it, is on its way."""

    reason: str = ""


class ProcessStarted(Event, frozen=True, tag="process-started"):
    """The server's process runs."""

    pid: int
    started: float = 0.0

    def describe(self) -> str:
        return f"pid {self.pid}"


class ProcessEnded(Event, frozen=True, tag="process-ended"):
    """The process and its group are gone. `step` is what it took."""

    pid: int
    step: Literal["exit", "stdin", "term", "kill"]

    def describe(self) -> str:
        how = {"exit": "by itself", "stdin": "on end of input", "term": "on SIGTERM", "kill": "on SIGKILL"}
        return f"pid {self.pid}, {how[self.step]}"


class Routed(Event, frozen=True, tag="routed"):
    """Traffic goes through a proxy."""

    route: str

    def describe(self) -> str:
        return f"through {self.route}"


class FellBack(Event, frozen=True, tag="fell-back"):
    """The host tries another protocol revision or transport."""

    to: str
    reason: str = ""

    def describe(self) -> str:
        return f"to {self.to}: {self.reason}"


class RevisionLearned(Event, frozen=True, tag="revision-learned"):
    """A probe showed which revision to begin with next time. An empty one forgets it."""

    revision: str = ""

    def describe(self) -> str:
        return self.revision or "forgotten"


class Listed(Event, frozen=True, tag="listed"):
    """A list was fetched. The names of the differences are cut at fifty each."""

    kind: ListKind
    listing: Listing
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    reason: str = ""  # Why paging stopped early.

    def describe(self) -> str:
        marked = [("+", self.added), ("-", self.removed), ("~", self.changed)]
        parts = [f"{self.listing.count} {self.kind}"]
        parts += [" ".join(sign + name for name in names) for sign, names in marked]
        parts += [f"withheld {name}: {why}" for name, why in self.listing.withheld.items()]
        return "; ".join(filter(None, [*parts, self.reason]))


class ToolsHidden(Event, frozen=True, tag="tools-hidden"):
    """These tools, and no others of the server, are kept out of the registry by a gate."""

    tools: dict[str, Verdict] = {}

    def describe(self) -> str:
        return "; ".join(f"{name}: {verdict.reason}" for name, verdict in self.tools.items()) or "none"


class ListFailed(Event, frozen=True, tag="list-failed"):
    """A list could not be fetched. If this connection had fetched it before, that one stays."""

    kind: ListKind
    reason: str
    kept: bool = False

    def describe(self) -> str:
        return f"{self.kind}: {self.reason}"


class Connected(Event, frozen=True, tag="connected"):
    """The handshake is done and the lists are in."""

    attempt: int
    revision: str
    capabilities: tuple[str, ...] = ()
    server_name: str = ""
    server_version: str = ""
    instructions: str = ""
    reason: str = ""  # Set if the tools could not be listed.

    def describe(self) -> str:
        software = f"{self.server_name} {self.server_version}".strip()
        return ", ".join(filter(None, [f"revision {self.revision}", software, self.reason]))


class Expired(Event, frozen=True, tag="expired"):
    """The session or the token has ended."""

    what: Literal["session", "token"]
    reason: str = ""

    def describe(self) -> str:
        return f"{self.what}: {self.reason}"


class Reconnecting(Event, frozen=True, tag="reconnecting"):
    """The connection is gone, and another attempt follows."""

    reason: str
    number: int = 1
    delay_ms: int = 0
    exit_code: int | None = None
    stderr: str = ""

    def describe(self) -> str:
        when = f"in {self.delay_ms / 1000:.1f} s" if self.delay_ms else "now"
        return f"{self.reason}; try {self.number} {when}"


class Failed(Event, frozen=True, tag="failed"):
    """The host has given up. `gate` is the phase: connection, negotiation or discovery."""

    reason: str
    gate: str
    exit_code: int | None = None
    stderr: str = ""


class Closed(Event, frozen=True, tag="closed"):
    """The host ended the connection for good."""

    reason: str = ""


class Probed(Event, frozen=True, tag="probed"):
    """The host checks whether the server is still there."""

    method: str
    reason: str

    def describe(self) -> str:
        return f"{self.method}: {self.reason}"


class StreamEnded(Event, frozen=True, tag="stream-ended"):
    """The stream of change notifications ended. Without `retry_ms` it is not opened again."""

    reason: str
    retry_ms: int | None = None

    def describe(self) -> str:
        return self.reason + ("" if self.retry_ms is None else f"; again in {self.retry_ms / 1000:.1f} s")


class Faulted(Event, frozen=True, tag="faulted"):
    """A bug in the host, caused by this record's input. It fails this server alone."""

    reason: str
