"""The permission gate in a running host: which tools are hidden, and each call's verdict."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from msgspec import structs

from mcpledger.actors.codec.facts import object_at
from mcpledger.actors.embedder import callers_loop
from mcpledger.config.options import PermissionRequest
from mcpledger.events.errors import HostError, LogUnavailable
from mcpledger.events.kinds.lifecycle import ToolsHidden
from mcpledger.events.kinds.traffic import CallWaiting
from mcpledger.events.records import Record
from mcpledger.events.specs import Listing, ServerSpec, Verdict
from mcpledger.gates.explainer import Explainer, Explanation
from mcpledger.gates.permissions import Ruling, needs_person
from mcpledger.host.call import Call, Client
from mcpledger.host.call_log import CallLog
from mcpledger.host.options import HostConfig
from mcpledger.host.pins import Pins
from mcpledger.host.runtime import Runtime
from mcpledger.host.tool_view import ToolView
from mcpledger.store.decisions import current_user
from mcpledger.tools.values import BUILT_IN, Tool

_BUILT_IN_ALLOWED = Ruling("allow", Verdict(True, "permission", "built-in"), by_mode=True)
_CLIENT_CONFIRMS = Verdict(
    True, "permission", who="client", reason="no rule concerns it; the client confirms"
)


class Authorizer:
    """Applies the rules, the mode and the pins, and asks somebody where they leave the answer open."""

    def __init__(
        self, runtime: Runtime, config: HostConfig, view: ToolView, pins: Pins, log: CallLog
    ) -> None:
        self._runtime, self._view, self._pins, self._log = runtime, view, pins, log
        self._functions, self._user = config.functions, current_user()
        self._ask, self._classifier = config.sources.get("ask"), config.sources.get("classifier")
        self._reviewed: dict[str, tuple[Listing | None, ServerSpec]] = {}
        self._reviewed_version = -1

    def start(self) -> None:
        if not self._runtime.environment.is_playback:  # A recording says what the gates hid.
            self._runtime.journal.observers.append(self._review_if_listed)

    def why(self, name: str) -> Explanation:
        runtime = self._runtime
        return Explainer(runtime.plan, runtime.servers, runtime.journal.page, bool(self._ask)).explain(name)

    # Hidden tools.

    def hides(self, tool: Tool) -> Verdict | None:
        """Why this tool is kept out of the registry."""
        permissions = self._runtime.plan.permissions
        return permissions.hides(tool.server, tool.own_name, tool.name) or self._pins.holds(tool)

    def denies_server(self, server: str) -> Verdict | None:
        """A rule that denies a whole server keeps its resources and instructions from the model too."""
        plan = self._runtime.plan
        planned = plan.servers.get(server)
        # No tool has this name, so only a rule for every tool can match it.
        verdict = planned and plan.permissions.hides(server, "\0", planned.spec.prefix + "\0")
        return verdict if verdict and verdict.rule.startswith(("mcp_", "*")) else None

    def review(self, server: str) -> None:
        """Judge a server's tools: when its listing has changed, and whenever the rules have."""
        verdicts = {name: self.hides(tool) for name, tool in self._view.known(server).items()}
        hidden = {name: verdict for name, verdict in verdicts.items() if verdict is not None}
        if hidden != self._runtime.servers[server].hidden:
            self._runtime.observe(server, ToolsHidden(hidden))

    def _review_if_listed(self, record: Record) -> None:
        """Runs as a record is appended, so that no reader sees a listing before the gates have."""
        view = self._runtime.journal.view
        if view.version == self._reviewed_version:
            return
        self._reviewed_version, server = view.version, view.servers.get(record.server)
        if server is not None:
            listing, reviewed = server.known.listings.get("tools"), self._reviewed.get(record.server)
            if reviewed is None or reviewed[0] is not listing or reviewed[1] is not server.spec:
                self._reviewed[record.server] = listing, server.spec
                self.review(record.server)

    # Calls.

    async def check(self, tool: Tool, call: Call) -> Verdict:
        hook = call.hook_verdict
        if call.is_blocked_by_hook and hook is not None:
            return hook
        ruling = self._rule(tool, call.arguments)
        if hook is not None:
            ruling = self._runtime.plan.permissions.with_hook(ruling, hook)
        if ruling.action in ("allow", "deny"):
            return ruling.verdict
        with self._runtime.while_open(tool.server), call.asking_person():
            if call.client:
                verdict = await self._ask_client(call.client, ruling.verdict, tool, call)
            else:
                verdict = await self._ask_embedder(ruling, tool, call)
        now = self._rule(tool, call.arguments)  # The rules may have been reloaded meanwhile.
        return now.verdict if verdict.allowed and now.action == "deny" else verdict

    def _rule(self, tool: Tool, arguments: Mapping[str, Any]) -> Ruling:
        """What the rules, the mode and the pins say, before anybody is asked."""
        ruling = self._apply_rules(tool, arguments)
        held = self._pins.holds(tool)
        if held and (ruling.action != "deny" or ruling.by_mode):
            return Ruling("deny", held)
        if tool.digest == BUILT_IN and ruling.by_mode:
            return _BUILT_IN_ALLOWED
        if ruling.action != "deny" and (function := self._functions.get(tool.name)):
            # "yes" becomes True on its way to a function, and must meet a rule against true.
            converted = self._apply_rules(tool, function.converted(arguments))
            if converted.action == "deny" or (converted.action == "ask" and not converted.by_mode):
                return converted
        return ruling

    def _apply_rules(self, tool: Tool, arguments: Mapping[str, Any]) -> Ruling:
        return self._runtime.plan.permissions.check(
            tool.server, tool.own_name, tool.name, arguments, needs_person=needs_person(tool.definition)
        )

    async def _ask_embedder(self, ruling: Ruling, tool: Tool, call: Call) -> Verdict:
        """Put the question to the classifier, and then to `ask`."""
        question = ruling.verdict
        request = PermissionRequest(
            tool.name,
            tool.server,
            tool.own_name,
            deepcopy(call.arguments),
            question.reason,
            question.rule,
            tool.description,
            deepcopy(object_at(tool.definition, "annotations")),
        )
        answer, who = None, "classifier"
        try:
            if self._classifier and ruling.action == "classify":
                await self._log.write_ahead(call, CallWaiting(call.id, tool.own_name, "classifier"))
                answer = await callers_loop().consult(self._classifier, request)
            if answer is None:
                if self._ask is None:
                    return structs.replace(question, reason=f"{question.reason}, and there is nobody to ask")
                await self._log.write_ahead(call, CallWaiting(call.id, tool.own_name, "person"))
                answer, who = await callers_loop().consult(self._ask, request), self._user
        except LogUnavailable:
            raise
        except (Exception, SystemExit) as error:
            # Only its type: the text could hold the call's arguments, which stay out of the log.
            reason = f"{question.reason}, and asking raised {type(error).__name__}"
            return structs.replace(question, reason=reason)
        return _answered(question, answer is True, who, who)

    async def _ask_client(self, client: Client, question: Verdict, tool: Tool, call: Call) -> Verdict:
        if not question.rule:
            return _CLIENT_CONFIRMS
        await self._log.write_ahead(call, CallWaiting(call.id, tool.own_name, "person"))
        try:
            is_allowed = await client.confirm(tool.name, call.arguments, question.reason)
        except HostError as error:
            return structs.replace(question, reason=f"{question.reason}, and {error.cause}")
        return _answered(question, is_allowed, "client", "the client's user")


def _answered(question: Verdict, is_allowed: bool, who: str, described: str) -> Verdict:
    reason = "asked, and allowed" if is_allowed else f"{described} was asked, and refused it"
    return Verdict(is_allowed, "permission", question.rule, question.file, who, reason)
