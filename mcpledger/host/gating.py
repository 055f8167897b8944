"""The gates at work in a running host: which tools are hidden, and each call's verdict."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import trio
from msgspec import structs

from mcpledger.actors.codec.facts import object_at
from mcpledger.config.options import PermissionRequest
from mcpledger.events.kinds.gates import ConfigWarning
from mcpledger.events.kinds.lifecycle import Listed
from mcpledger.events.pages import items_of
from mcpledger.events.records import Record, encode
from mcpledger.events.specs import Verdict
from mcpledger.gates import drift
from mcpledger.gates.approval import command_for
from mcpledger.gates.explainer import Explainer, Explanation
from mcpledger.gates.permissions import Ruling, needs_person
from mcpledger.host.callbacks import consult
from mcpledger.host.calling import Invocation
from mcpledger.host.deciding import Deciding
from mcpledger.host.options import HostOptions
from mcpledger.store.decisions import current_user, stamped
from mcpledger.tools.values import Tool

# The decisions log is never pruned, so a server that changes its tools without end must not fill it.
_PINNED_BYTES_MAX = 32 * 1024 * 1024


class Gating(Deciding):
    def __init__(self, options: HostOptions) -> None:
        super().__init__(options)
        self._pinned_bytes: Counter[str] = Counter()
        self._user = current_user()

    def why(self, name: str) -> Explanation:
        """Which gate stops this server or tool, and what mends it. `gate` is empty if none does."""
        can_ask = self._options.get("ask") is not None
        return Explainer(self._plan, self._standings, self._journal.page, can_ask).explain(name)

    def _drift_warnings(self) -> list[str]:
        """A line for each server whose changed tools nobody has approved."""
        state = "held" if self._plan.holds_drift else "still offered"
        return [
            f"{server}: {', '.join(sorted(drifts)[:5])}{' and more' * (len(drifts) > 5)} changed since first "
            f"seen ({state}); review with: {command_for('approve', server)}"
            for server, drifts in self._decisions.drifts.items()
            if drifts and server in self._plan.servers
        ]

    async def _start(self) -> None:
        self._journal.observers.append(self._pin_if_listed)
        for server, drifts in self._plan.decisions.drifts.items() if self._plan.holds_drift else ():
            # So that this run's log alone says why a tool is held.
            for earlier in drifts.values() if server in self._plan.servers else ():
                self._journal.observe(server, drift.for_run_log(structs.replace(earlier, held=True)))
        await super()._start()

    def _hides(self, tool: Tool) -> Verdict | None:
        return self._plan.permissions.hides(tool.server, tool.own_name, tool.name) or self._holds(tool)

    def _holds(self, tool: Tool) -> Verdict | None:
        if not self._plan.holds_drift:
            return None
        return drift.held(tool.server, tool.own_name, tool._hash, self._decisions)

    async def _permit(self, tool: Tool, invocation: Invocation) -> Verdict:
        """In `invocation.notes`, "hook" is a hook's allow or ask."""
        ruling = self._rule(tool, invocation.arguments)
        if hook := invocation.notes.get("hook"):
            ruling = self._plan.permissions.with_hook(ruling, hook)
        return await self._settle(ruling, tool, invocation)

    def _rule(self, tool: Tool, arguments: Mapping[str, Any]) -> Ruling:
        """What the rules, the mode and the pins say, before anybody is asked."""
        ruling = self._plan.permissions.check(
            tool.server, tool.own_name, tool.name, arguments, needs_person=needs_person(tool.definition)
        )
        held = self._holds(tool)
        return Ruling("deny", held) if held and (ruling.action != "deny" or ruling.by_mode) else ruling

    async def _settle(self, ruling: Ruling, tool: Tool, invocation: Invocation) -> Verdict:
        """Put a ruling that is still open to the classifier, and then to `ask`."""
        if ruling.action in ("allow", "deny"):
            return ruling.verdict
        # A copy, so that what is sent is what was judged, whatever the caller does while somebody decides.
        invocation.arguments = deepcopy(dict(invocation.arguments))
        with self._while_open(tool.server):
            verdict = await self._put_question(ruling, tool, invocation)
        # The rules may have been reloaded meanwhile.
        now = self._rule(tool, invocation.arguments)
        return now.verdict if verdict.allowed and now.action == "deny" else verdict

    @contextmanager
    def _while_open(self, server: str) -> Iterator[None]:
        """For a wait at a gate. It is in the caller's task, which would otherwise outlast the host."""
        self._require_open(server)
        with trio.CancelScope() as scope:
            self._background.add(scope)
            try:
                yield
            finally:
                self._background.discard(scope)
        self._require_open(server)

    async def _put_question(self, ruling: Ruling, tool: Tool, invocation: Invocation) -> Verdict:
        open_, annotations = ruling.verdict, object_at(tool.definition, "annotations")
        request = PermissionRequest(
            tool.name,
            tool.server,
            tool.own_name,
            deepcopy(invocation.arguments),
            open_.reason,
            open_.rule,
            tool.description,
            annotations,
        )
        classifier, ask = self._options.get("classifier"), self._options.get("ask")
        who = "classifier"
        try:
            answer = (
                await consult(classifier, request) if classifier and ruling.action == "classify" else None
            )
            if answer is None:
                if ask is None:
                    return structs.replace(open_, reason=f"{open_.reason}, and there is nobody to ask")
                who = self._user
                answer = await consult(ask, request)
        except (Exception, SystemExit) as error:
            # Only its type: the text could hold the call's arguments, which stay out of the log.
            return structs.replace(open_, reason=f"{open_.reason}, and asking raised {type(error).__name__}")
        if answer is True:
            return Verdict(True, "permission", open_.rule, open_.file, who, "asked, and allowed")
        return Verdict(False, "permission", open_.rule, open_.file, who, f"{who} was asked, and refused it")

    def _pin_if_listed(self, record: Record) -> None:
        """Only a list that the server has just sent counts, not one remembered from an earlier run."""
        for event in record.events:
            if type(event) is Listed and event.kind == "tools":
                self._pin(record.server, event)

    def _pin(self, server: str, listed: Listed) -> None:
        planned = self._plan.servers.get(server)
        if not (planned and planned.resolved) or self._pinned_bytes[server] > _PINNED_BYTES_MAX:
            return
        tools = items_of(listed.listing.pages, self._journal.page)
        found = drift.compare(server, tools, self._decisions, hold=self._plan.holds_drift)
        self._note([(server, stamped(decision)) for decision in found])
        self._pinned_bytes[server] += len(encode(found))
        if self._pinned_bytes[server] > _PINNED_BYTES_MAX:
            self._journal.observe(
                server, ConfigWarning("its tools keep changing; this run notes no more changes")
            )
