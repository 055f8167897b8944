"""`why`: which gate stops a server or a tool. It reads a plan and a run's view, and starts nothing."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from mcpledger.events import advice
from mcpledger.events.kinds.gates import ConfigWarning, Shadowed
from mcpledger.events.pages import Item, PageSource
from mcpledger.events.specs import Listing, ServerState, Verdict
from mcpledger.gates.approval import command_for
from mcpledger.gates.drift import held
from mcpledger.gates.permissions import needs_person
from mcpledger.gates.planner import Plan
from mcpledger.store.views import known_items

_UNHINDERED = ("connected", "idle", "closed")


@dataclass(frozen=True)
class Explanation:
    gate: str  # Empty if nothing is in the way.
    reason: str
    fix: str = ""
    rule: str = ""
    file: str = ""
    server: str = ""
    tool: str = ""  # Its full name.
    notes: tuple[str, ...] = ()  # What else is known of the server: warnings, shadowed entries, changes.


@dataclass(frozen=True)
class Explainer:
    plan: Plan
    standings: Mapping[str, ServerState]
    pages: PageSource
    can_ask: bool = True

    def explain(self, name: str) -> Explanation:
        server, tool = self.subject(name)
        if server is None:
            return self._unknown(name)
        found = self._server_gate(server)
        if tool and not found.gate:
            found = self._tool_gate(server, tool)
        return replace(found, server=server, tool=tool, notes=self._notes(server))

    def subject(self, name: str) -> tuple[str | None, str]:
        """The server that a name concerns, and the tool's full name if it is a tool's."""
        prefixes = self._prefixes()
        if name in prefixes:
            return name, ""
        for server, prefix in sorted(prefixes.items(), key=lambda pair: -len(pair[1])):
            if prefix and name in (prefix[:-2], prefix, prefix + "*"):
                return server, ""
            if name.startswith(prefix) and (prefix or name in self._tools(server)):
                return server, name
        owners = [
            (server, full)
            for server in prefixes
            for full, item in self._tools(server).items()
            if item.name == name
        ]
        return owners[0] if len(owners) == 1 else (None, "")

    def _prefixes(self) -> dict[str, str]:
        planned = {name: server.spec.prefix for name, server in self.plan.servers.items()}
        return planned | {name: standing.spec.prefix for name, standing in self.standings.items()}

    def _tools(self, server: str) -> dict[str, Item]:
        return known_items(self.standings[server], "tools", self.pages) if server in self.standings else {}

    def _server_gate(self, server: str) -> Explanation:
        planned, standing = self.plan.servers.get(server), self.standings.get(server)
        if planned and planned.blocked:
            return _stopped_by(planned.verdict)
        if standing is None:
            return Explanation(
                "", "nothing stops it from starting", file=planned.spec.file if planned else ""
            )
        file, again = standing.spec.file, command_for("reconnect", server)
        reason = ": ".join(filter(None, (standing.state, standing.reason)))
        if standing.state == "needs-auth":
            return Explanation(
                "connection", reason, standing.fix or self.plan.sign_in_advice(server), file=file
            )
        if standing.state in ("pending", "reconnecting"):
            return Explanation("connection", reason, f"wait, or try at once with: {again}", file=file)
        if standing.state not in _UNHINDERED:
            fix = standing.fix or f"mend the server or its entry, then: {again}"
            return Explanation(standing.gate or "connection", reason, fix, file=file)
        if standing.lacks_roots:
            return Explanation(
                "config", "it asks for roots, and none are offered", advice.ROOTS_FIX, file=file
            )
        if standing.state == "connected" and standing.reason:
            return Explanation("discovery", standing.reason, again, file=file)
        if standing.state != "connected" and "tools" not in standing.known.listings:
            return Explanation("", "nothing stops it from starting", file=file)
        count, hidden = len(self._tools(server)), standing.hidden
        if count and len(hidden) >= count:
            first = _stopped_by(next(iter(hidden.values())))
            return replace(first, reason=f"all its tools are hidden; for the first, {first.reason}")
        offers = f"{count - len(hidden)} of {count}" if hidden else str(count)
        how = "it is connected" if standing.state == "connected" else "it is not running now"
        return Explanation("", f"{how}; tools offered: {offers}", file=file)

    def _tool_gate(self, server: str, name: str) -> Explanation:
        standing, tools = self.standings.get(server), self._tools(server)
        own_name = name.removeprefix(self._prefixes()[server])
        name = next((full for full, item in tools.items() if item.name == own_name), name)
        item = tools.get(name)
        own_name = item.name if item else own_name
        if standing and name in standing.hidden:
            return _stopped_by(standing.hidden[name])
        if (
            item
            and self.plan.holds_drift
            and (hold := held(server, own_name, item.hash, self.plan.decisions))
        ):
            return _stopped_by(hold)
        if (
            item is None
            and standing
            and (standing.state == "connected" or "tools" in standing.known.listings)
        ):
            if flaw := standing.known.listings.get("tools", Listing()).withheld.get(own_name):
                return Explanation(
                    "adaptation", f"it is withheld: {flaw}", "the server must mend its definition"
                )
            near = difflib.get_close_matches(own_name, [one.name for one in tools.values()], n=1)
            meant = next((full for full, one in tools.items() if [one.name] == near), "")
            reason = f"the server lists no such tool{meant and f'; did you mean {meant}?'}"
            return Explanation("discovery", reason, command_for("why", meant) if meant else "mcpledger tools")
        if server not in self.plan.servers:
            return Explanation("", "it is offered" if item else "its server has not been started")
        personal = item is not None and needs_person(json.loads(bytes(item.definition)))
        action, verdict, _ = self.plan.permissions.check(server, own_name, name, {}, needs_person=personal)
        if action == "deny":
            return _stopped_by(verdict)
        offered = "it is offered" if item else "its server has not been started"
        if action == "allow":
            return Explanation("", f"{offered}, and {verdict.rule} allows it", "", verdict.rule, verdict.file)
        if action == "ask" and not self.can_ask:
            return replace(_stopped_by(verdict), reason=f"{verdict.reason}, and there is nobody to ask")
        reason = f"{offered}; each call asks first, as {verdict.reason}"
        return Explanation("", reason, verdict.fix, verdict.rule, verdict.file)

    def _unknown(self, name: str) -> Explanation:
        for server, note in self.plan.notes:
            if server == name and isinstance(note, Shadowed):
                fix = command_for("why", note.by)
                return Explanation("config", note.describe(), fix, file=note.file, server=name)
        prefixes = self._prefixes()
        spellings = {server: server for server in prefixes}
        head, _, tail = name.rpartition("__")
        for server, prefix in prefixes.items():
            tools = self._tools(server)
            spellings |= {item.name: full for full, item in tools.items()} | {full: full for full in tools}
            if head and not tools and difflib.get_close_matches(_label(head), [_label(prefix)]):
                spellings[prefix + tail] = prefix + tail
        by_case = {spelling.casefold(): meant for spelling, meant in spellings.items()}
        reason = f"no server or tool is named {name!r}"
        near = difflib.get_close_matches(name.casefold(), by_case, n=1, cutoff=0.8 if tail != name else 0.6)
        hint = f"; did you mean {by_case[near[0]]}?" if near else ""
        if not near and (servers := sorted(server for server, prefix in prefixes.items() if prefix)):
            hint = f"; the servers are {', '.join(servers[:10])}{' and more' * (len(servers) > 10)}"
            if tail == name:
                hint += f"; a tool's full name is mcp__SERVER__{name}"
        for error in self.plan.skipped:
            cause = f"{reason}, but {error.file} cannot be read: {error.problem}{hint}"
            return Explanation("config", cause, f"correct {error.file}", file=error.file)
        fix = command_for("why", by_case[near[0]]) if near else "to add a server: mcpledger add, or import"
        return Explanation("config", reason + hint, fix, notes=self._notes(""))

    def _notes(self, server: str) -> tuple[str, ...]:
        notes = [
            note.describe()
            for about, note in self.plan.notes
            if about == server and isinstance(note, ConfigWarning | Shadowed)
        ]
        planned, standing = self.plan.servers.get(server), self.standings.get(server)
        if (source := standing or planned) and not (standing and standing.state == "failed" and standing.fix):
            notes += filter(None, [advice.withheld_fix(source.spec)])
        if standing:
            withheld = standing.known.listings.get("tools", Listing()).withheld
            notes += [f"{tool} is withheld: {flaw}" for tool, flaw in withheld.items()]
        return (*notes, *(drift.describe() for drift in self.plan.decisions.drifts.get(server, {}).values()))


def _label(prefix: str) -> str:
    """Without what all prefixes share, which would make any two look alike."""
    return prefix.casefold().removeprefix("mcp").strip("_")


def _stopped_by(verdict: Verdict) -> Explanation:
    return Explanation(verdict.gate, verdict.reason, verdict.fix, verdict.rule, verdict.file)
