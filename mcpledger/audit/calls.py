"""A row for each call, from the two events that begin and end it."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from mcpledger.audit.walking import Run, Scope, Walk
from mcpledger.events.kinds.runs import RunEnded
from mcpledger.events.kinds.traffic import CallDeferred, CallEnded, CallStarted
from mcpledger.events.records import Entry
from mcpledger.events.specs import Verdict
from mcpledger.store.history import iso_ms
from mcpledger.store.reading import Row

_NO_VERDICT = Verdict()


class Call(Struct, gc=False):
    seq: int
    time: str
    run: str
    host: str
    server: str
    method: str | None  # None if the call's start is no longer in the log.
    tool: str  # The server's own name for it, or a prompt's name, or a resource's URI.
    name: str  # As a model sees it.
    rule: str
    file: str
    who: str
    outcome: str | None = None  # None while its host is still waiting.
    is_error: bool = False
    duration_ms: int | None = None
    deferrals: int = 0  # Times that it waited to be sent again.
    reason: str = ""


class Pairing:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        # By number, with the time of its start. None stands for a call out of scope.
        self._open: defaultdict[Run, dict[int, tuple[int, Call | None]]] = defaultdict(dict)

    def feed(self, row: Row, run: Run, entry: Entry) -> list[tuple[int, Call]]:
        """The calls that this record ends, each with the time at which it began."""
        ended = []
        for event in entry.events:
            if type(event) is CallStarted:
                call = self._begin(
                    row, run, entry.server, entry.time, event.method, event.name, event.verdict
                )
                self._open[run][event.call] = entry.time, call
            elif type(event) is CallEnded:
                try:
                    time, call = self._open[run].pop(event.call)
                except KeyError:
                    time = entry.time - event.duration_ms
                    call = self._begin(row, run, entry.server, time, None, event.name)
                if call is not None:
                    call.outcome, call.duration_ms = event.outcome, event.duration_ms
                    call.is_error = event.is_error or (event.outcome == "answered" and bool(event.reason))
                    call.reason = event.reason
                    ended.append((time, call))
            elif type(event) is CallDeferred:
                if call := self._open[run].get(event.call, (0, None))[1]:
                    call.deferrals += 1
            elif type(event) is RunEnded:
                ended += [
                    (time, _unended(call, run)) for time, call in self._open.pop(run, {}).values() if call
                ]
        return ended

    def _begin(
        self,
        row: Row,
        run: Run,
        server: str,
        time: int,
        method: str | None,
        tool: str,
        verdict: Verdict = _NO_VERDICT,
    ) -> Call | None:
        if not self._scope.covers(server, time):
            return None
        name = run.full_name(server, tool) if method in ("tools/call", None) else tool
        if self._scope.tools and not self._scope.covers_tool(tool, name):
            return None
        rule, file, who = verdict.rule, verdict.file, verdict.who
        return Call(row.seq, iso_ms(time), run.name, run.host, server, method, tool, name, rule, file, who)


def calls(walk: Walk) -> Iterator[Call]:
    """In the order of their ends."""
    feed = Pairing(walk.scope).feed
    for row, run, entry in walk.entries():
        for _, call in feed(row, run, entry):
            yield call


def _unended(call: Call, run: Run) -> Call:
    if not run.is_live:
        call.outcome = "unknown"
        call.reason = "its end fell in a gap" if run.view.has_ended else "the host ended without closing"
    return call
