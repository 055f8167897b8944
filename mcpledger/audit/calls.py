"""A row for each call, from the two events that begin and end it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import itemgetter

from msgspec import Struct

from mcpledger.audit.reader import Run, Scope, Walk
from mcpledger.events.kinds.runs import RunEnded
from mcpledger.events.kinds.traffic import CallDeferred, CallEnded, CallStarted
from mcpledger.events.records import RecordEvents
from mcpledger.events.specs import CALL_TOOL, Handle
from mcpledger.store.history import iso_ms


class CallRow(Struct, gc=False):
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


def paired(
    entries: Iterable[tuple[int, Run, RecordEvents]], scope: Scope
) -> Iterator[tuple[Run, int, CallRow]]:
    """In the order of their ends, each with the time at which it began."""
    # By number, with the time of its start. None stands for a call out of scope.
    open_calls: defaultdict[Run, dict[int, tuple[Run, int, CallRow] | None]] = defaultdict(dict)
    is_narrow = scope != Scope(run=scope.run)

    def begin(
        seq: int, run: Run, server: str, time: int, started: CallStarted
    ) -> tuple[Run, int, CallRow] | None:
        tool, method, by = started.name, started.method, started.verdict
        name = run.full_name(server, tool) if method == CALL_TOOL else tool
        if is_narrow and not (scope.covers(server, time) and scope.covers_tool(tool, name)):
            return None
        at = iso_ms(time)
        return (
            run,
            time,
            CallRow(seq, at, run.name, run.host, server, method, tool, name, by.rule, by.file, by.who),
        )

    for seq, run, entry in entries:
        for event in entry.events:
            if type(event) is CallStarted:
                open_calls[run][event.call] = begin(seq, run, entry.server, entry.time, event)
            elif type(event) is CallEnded:
                try:
                    found = open_calls[run].pop(event.call)
                except KeyError:
                    lost = CallStarted(event.call, event.name, Handle(0, ""))
                    if found := begin(seq, run, entry.server, entry.time - event.duration_ms, lost):
                        found[2].method = None
                if found:
                    call = found[2]
                    call.outcome, call.duration_ms = event.outcome, event.duration_ms
                    if event.is_error or event.reason:
                        call.is_error, call.reason = (
                            event.is_error or event.outcome == "answered",
                            event.reason,
                        )
                    yield found
            elif type(event) is CallDeferred:
                if found := open_calls[run].get(event.call):
                    found[2].deferrals += 1
            elif type(event) is RunEnded:
                for _, time, call in filter(None, open_calls.pop(run, {}).values()):
                    yield run, time, _unended(call, run)


def calls(walk: Walk) -> Iterator[CallRow]:
    return map(itemgetter(2), paired(walk.entries(), walk.scope))


def _unended(call: CallRow, run: Run) -> CallRow:
    if run.is_cut:
        call.outcome, call.reason = "unknown", "the log is damaged before its end"
    elif not run.is_live:
        call.outcome = "unknown"
        call.reason = "its end fell in a gap" if run.view.has_ended else "the host ended without closing"
    return call
