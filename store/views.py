"""Status and registry: one fold over one run's events. The live host and offline commands share it."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from mcpledger.events import advice
from mcpledger.events.kinds import Event, auth, lifecycle, runs, tag_of, traffic
from mcpledger.events.pages import Item, PageSource, items_of
from mcpledger.events.specs import LIST_CAPABILITIES, Listing, ListKind, ServerCache, ServerState
from mcpledger.store.base import Log

ACTIVE_STATES = ("idle", "pending", "connected", "reconnecting")
OFFERING_STATES = ("idle", "connected")


class RunView:
    """The state of a run's servers, as far as its events have been applied."""

    def __init__(self) -> None:
        self.header: runs.RunHeader | None = None
        self.servers: dict[str, ServerState] = {}
        self.has_ended = False
        self._is_interrupted = False
        self.version = 0  # Rises with every change, so that readers can keep what they derive.

    @property
    def fate(self) -> str:
        return "ended" if self.has_ended else "interrupted" if self._is_interrupted else "live"

    def apply(self, time: int, server: str, events: Iterable[Event]) -> None:
        for event in events:
            fold = _FOLDS.get(type(event))
            if fold is not None and server in self.servers:
                self.servers[server] = fold(self.servers[server], event, time)
            elif isinstance(event, lifecycle.Configured):
                running = self.servers[server].processes if server in self.servers else {}
                self.servers[server] = ServerState(
                    event.spec, since=time, known=event.known, processes=running
                )
            elif isinstance(event, runs.SegmentOpened):
                self.header, self.servers = event.header, dict(event.servers)
            elif isinstance(event, lifecycle.Removed):
                self.servers.pop(server, None)
            elif isinstance(event, runs.RunEnded):
                self.has_ended = True
            else:
                continue
            self.version += 1

    def interrupt(self) -> None:
        """Mark every active server as closed, because the host died without closing."""
        self._is_interrupted = True
        reason = "interrupted: the host ended without closing"
        for name, server in self.servers.items():
            if server.state in ACTIVE_STATES:
                self.servers[name] = replace(server, state="closed", reason=reason, gate="", fix="")
        self.version += 1


def fold_run(log: Log, run: str, until: int | None = None) -> RunView:
    """The view after record `until`, or after the last one. It reads one segment, however long the run."""
    # Checked before reading: a host that closes in between has then written its last records.
    is_live = until is None and run in log.live_runs()
    view = RunView()
    for row in log.rows(run, after=log.segment_start(run, until) - 1):
        if until is not None and row.seq > until:
            break
        entry = row.entry()
        view.apply(entry.time, entry.server, entry.events)
    if until is None and not (is_live or view.has_ended):
        view.interrupt()
    return view


def known_items(server: ServerState, kind: ListKind, pages: PageSource) -> dict[str, Item]:
    """The items that the server last listed, by the name that callers use, whether or not it is connected."""
    listing = server.known.listings.get(kind, Listing())
    prefix = server.spec.prefix if kind == "tools" else ""
    return {
        listing.renamed.get(name, prefix + name): item
        for name, item in items_of(listing.pages, pages).items()
        if name not in listing.withheld
    }


def offered_items(server: ServerState, kind: ListKind, pages: PageSource) -> dict[str, Item]:
    """The registry: what can be used now, or after a start on demand."""
    items = known_items(server, kind, pages) if server.state in OFFERING_STATES else {}
    return {name: item for name, item in items.items() if kind != "tools" or name not in server.hidden}


def tool_count(server: ServerState) -> int:
    listing = server.known.listings.get("tools")
    return listing.count - len(server.hidden) if listing and server.state in OFFERING_STATES else 0


def _entered(server: ServerState, event: Any, time: int) -> ServerState:
    gate, fix = getattr(event, "gate", ""), getattr(event, "fix", "")
    return replace(server, state=tag_of(event), since=time, reason=event.reason, gate=gate, fix=fix)


def _failed(server: ServerState, event: lifecycle.Failed, time: int) -> ServerState:
    has_run = event.exit_code is not None or event.gate != "connection"
    fix = advice.failure_fix(server, event.stderr + event.reason, has_run=has_run)
    return replace(_entered(server, event, time), fix=fix)


def _stderr(server: ServerState, event: traffic.Stderr, _time: int) -> ServerState:
    return replace(server, lacks_roots=True) if advice.lacks_roots(server.spec, event.text) else server


def _connected(server: ServerState, event: lifecycle.Connected, time: int) -> ServerState:
    listings = server.known.listings
    declared = {kind: listings[kind] for kind in listings if LIST_CAPABILITIES[kind] in event.capabilities}
    known = replace(server.known, instructions=event.instructions, listings=declared)
    server = _entered(server, event, time)
    return replace(server, revision=event.revision, capabilities=event.capabilities, known=known)


def _listed(server: ServerState, event: lifecycle.Listed, _time: int) -> ServerState:
    known = replace(server.known, listings=server.known.listings | {event.kind: event.listing})
    has_recovered = event.kind == "tools" and server.state == "connected"
    return replace(server, known=known, reason="" if has_recovered else server.reason)


def _list_failed(server: ServerState, event: lifecycle.ListFailed, _time: int) -> ServerState:
    listings = {k: v for k, v in server.known.listings.items() if event.kept or k != event.kind}
    return replace(server, known=replace(server.known, listings=listings))


def _learned(server: ServerState, event: lifecycle.RevisionLearned, time: int) -> ServerState:
    return replace(server, known=replace(server.known, revision=event.revision, learned_at=time))


def _account_changed(server: ServerState, event: auth.SignedIn | auth.SignedOut, _time: int) -> ServerState:
    spec = replace(server.spec, account=event.account if isinstance(event, auth.SignedIn) else "")
    return replace(server, spec=spec, known=ServerCache(server.known.revision, server.known.learned_at))


def _process_started(server: ServerState, event: lifecycle.ProcessStarted, _time: int) -> ServerState:
    return replace(server, processes=server.processes | {event.pid: event.started})


def _process_ended(server: ServerState, event: lifecycle.ProcessEnded, _time: int) -> ServerState:
    return replace(server, processes={pid: at for pid, at in server.processes.items() if pid != event.pid})


_FOLDS: dict[type[Event], Callable[[ServerState, Any, int], ServerState]] = {
    lifecycle.Invalid: _entered,
    lifecycle.PolicyRejected: _entered,
    lifecycle.NeedsApproval: _entered,
    lifecycle.Declined: _entered,
    lifecycle.Disabled: _entered,
    lifecycle.Idle: _entered,
    lifecycle.Pending: _entered,
    lifecycle.Reconnecting: _entered,
    lifecycle.Failed: _failed,
    traffic.Stderr: _stderr,
    lifecycle.Closed: _entered,
    auth.NeedsAuth: _entered,
    lifecycle.Connected: _connected,
    lifecycle.Listed: _listed,
    lifecycle.ListFailed: _list_failed,
    lifecycle.ToolsHidden: lambda server, event, _time: replace(server, hidden=event.tools),
    lifecycle.RevisionLearned: _learned,
    auth.SignedIn: _account_changed,
    auth.SignedOut: _account_changed,
    lifecycle.ProcessStarted: _process_started,
    lifecycle.ProcessEnded: _process_ended,
}
STATES = tuple(
    str(kind.__struct_config__.tag)
    for kind, fold in _FOLDS.items()
    if fold in (_entered, _failed, _connected)
)
