"""A log as one self-contained web page: a lane for each server, with its states, calls and faults."""

import base64
import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Iterator
from importlib import resources
from string import Template
from typing import Any, NamedTuple

from mcpledger.audit.calls import CallRow, paired
from mcpledger.audit.reader import Run, Span, Walk
from mcpledger.events.kinds import StoredEvent, tag_of
from mcpledger.events.kinds.runs import Checkpointed, RunEnded
from mcpledger.events.kinds.traffic import CallEnded, CallStarted
from mcpledger.events.records import RecordEvents, event_fields

ITEMS_MAX = 300_000  # Of each kind. The newest are kept.

_UNMARKED = (CallStarted, CallEnded, Checkpointed, RunEnded)
_FAULTS = {"failed", "faulted", "invalid", "policy-rejected", "list-failed", "gap", "sign-in-failed"}
_WARNINGS = {
    *("reconnecting", "expired", "needs-auth", "needs-approval", "renewal-failed", "step-up-needed"),
    *("tool-drifted", "config-warning", "subscription-failed", "upkeep-failed", "leftover-found"),
}
_UNSHOWN_FIELDS = ("type", "reason", "text", "known", "servers", "listing", "limits", "anchors", "cuts", "at")
_FIELD_CHARS_MAX = 4_000


class Page(NamedTuple):
    """The web page, with the number of its lanes and of the items that did not fit."""

    html: str
    lanes: int
    left_out: int


def timeline_page(walk: Walk) -> Page:
    spans: deque[Span] = deque(maxlen=ITEMS_MAX)
    calls: deque[tuple[Run, int, CallRow]] = deque(maxlen=ITEMS_MAX)
    marks: deque[tuple[Run, str, int, int, StoredEvent]] = deque(maxlen=ITEMS_MAX)
    scope, seen = walk.scope, 0
    runs: list[Run] = []

    def marking() -> Iterator[tuple[int, Run, RecordEvents]]:
        nonlocal seen
        for seq, run, entry in walk.entries(spans.append):
            for event in entry.events:
                if isinstance(event, RunEnded):
                    runs.append(run)
                elif not isinstance(event, _UNMARKED) and scope.covers(entry.server, entry.time):
                    marks.append((run, entry.server, seq, entry.time, event))
                    seen += 1
            yield seq, run, entry

    for call_in_run in paired(marking(), scope):
        calls.append(call_in_run)
        seen += 1

    layout = _Layout()
    for run in runs:
        start, end = int(max(run.began, scope.since)), int(min(run.time, scope.until))
        if start <= end and scope.covers("", start):
            layout.add_span(run, "", start, end, "running", "")
            if end == run.time and not (run.is_live or run.is_cut or run.view.has_ended):
                layout.add_interruption(run)
    for run, server, state, start, end in spans:
        layout.add_span(run, server, start, end, state.state, state.reason)
    for run, time, call in calls:
        layout.add_call(run, time, call)
    for mark in marks:
        layout.add_mark(*mark)
    left_out, lanes = seen - len(calls) - len(marks), layout.lanes()
    notes = [f"The {left_out:,} oldest calls and events are left out."] if left_out else []
    notes += [f"It ends early: {walk.damage}"] if walk.damage else []
    data = {"lanes": lanes, "texts": list(layout.texts), "note": " ".join(notes)}
    return Page(_html(data), len(lanes), left_out)


class _Track:
    """One server in one run."""

    def __init__(self) -> None:
        self.items: dict[str, list[list[int]]] = {"spans": [], "calls": [], "marks": []}
        self.start, self.end = 2**62, 0

    def add(self, kind: str, start: int, length: int, *rest: int) -> None:
        self.items[kind].append([start, length, *rest])
        self.start, self.end = min(self.start, start), max(self.end, start + length)


class _Layout:
    """Rows of numbers, in which text is a place in `texts`. `timeline.js` reads them."""

    def __init__(self) -> None:
        self.texts: dict[str, int] = {}
        self._tracks: defaultdict[tuple[str, Run], _Track] = defaultdict(_Track)

    def add_span(self, run: Run, server: str, start: int, end: int, state: str, reason: str) -> None:
        track, rest = self._tracks[server, run], self._places(run, state, reason)
        last = next(reversed(track.items["spans"]), None)
        if last is not None and last[2:] == rest and last[0] + last[1] == start:
            start = track.items["spans"].pop()[0]
        track.add("spans", start, end - start, *rest)

    def add_call(self, run: Run, time: int, call: CallRow) -> None:
        length = max(0, run.time - time) if call.duration_ms is None else call.duration_ms
        outcome = "error" if call.is_error else call.outcome or "open"
        by = ", ".join(filter(None, (call.who, call.rule, call.file)))
        places = self._places(run, outcome, call.label, call.reason, by)
        self._tracks[call.server, run].add("calls", time, length, call.seq, *places)

    def add_mark(self, run: Run, server: str, seq: int, time: int, event: StoredEvent) -> None:
        tag = tag_of(event)
        level = 2 if tag in _FAULTS else 1 if tag in _WARNINGS else 0
        details = json.dumps(_details(event_fields(event)))
        places = self._places(run, tag, event.describe()[:_FIELD_CHARS_MAX], details)
        self._tracks[server, run].add("marks", time, 0, seq, level, *places)

    def add_interruption(self, run: Run) -> None:
        places = self._places(run, "interrupted", "its records stop here, and it did not close", "{}")
        self._tracks["", run].add("marks", run.time, 0, 0, 1, *places)

    def lanes(self) -> list[dict[str, Any]]:
        """A server's runs on one machine share a lane, unless they overlap."""
        groups: defaultdict[tuple[str, str], list[_Track]] = defaultdict(list)
        for (server, run), track in sorted(self._tracks.items(), key=lambda pair: pair[1].start):
            group = groups[server, run.host or self._any_host()]
            lane = next((lane for lane in group if lane.end <= track.start), None)
            if lane is None:
                group.append(track)
            else:
                lane.end = track.end
                for kind, items in track.items.items():
                    lane.items[kind] += items
        has_many_hosts = len({host for _, host in groups}) > 1
        return [
            {"server": server, "host": host if has_many_hosts else "", "beside": index > 0} | lane.items
            for (server, host), group in sorted(groups.items())
            for index, lane in enumerate(group)
        ]

    def _any_host(self) -> str:
        """For retention's records, which have none."""
        return next((run.host for _, run in self._tracks if run.host), "")

    def _places(self, run: Run, *texts: str) -> list[int]:
        named = f"{run.name} ({run.host})" if run.host else run.name
        return [self.texts.setdefault(text, len(self.texts)) for text in (named, *texts)]


def _details(fields: dict[str, Any]) -> dict[str, str]:
    inner = fields.pop("spec", None) or fields.pop("header", None) or {}
    return {
        name.replace("_", " "): (value if isinstance(value, str) else json.dumps(value))[:_FIELD_CHARS_MAX]
        for name, value in (inner | fields).items()
        if name not in _UNSHOWN_FIELDS and value not in (None, "", [], (), {})
    }


def _html(data: dict[str, Any]) -> str:
    page = resources.files(__package__) / "page"
    style = (page / "timeline.css").read_text("utf-8")
    script = "".join((page / name).read_text("utf-8") for name in ("axis.js", "lanes.js", "timeline.js"))
    return Template((page / "timeline.html").read_text("utf-8")).substitute(
        # The browser runs this script and no other, and fetches nothing.
        policy=f"default-src 'none'; script-src '{_source(script)}'; style-src '{_source(style)}'",
        style=style,
        script=script,
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _source(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
