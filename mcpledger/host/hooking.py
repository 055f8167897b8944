"""Hooks at work around calls and forms."""

import secrets
from dataclasses import replace
from typing import Any

import msgspec
import trio

from mcpledger.actors.codec.facts import text_at
from mcpledger.config.documents import Notes, storable
from mcpledger.events.errors import HostError, PermissionDenied
from mcpledger.events.kinds.model import HookRan
from mcpledger.events.specs import Verdict
from mcpledger.gates import hooks
from mcpledger.gates.hook_runner import run_hooks
from mcpledger.gates.hooks import Handler, HookResult
from mcpledger.gates.planner import Plan
from mcpledger.host.answering import Answering
from mcpledger.host.calling import Invocation
from mcpledger.host.checking import Checking
from mcpledger.host.options import HostOptions
from mcpledger.tools.server_requests import ElicitRequest
from mcpledger.tools.values import Tool, ToolResult, text_block, text_result


class Hooking(Checking, Answering):
    def __init__(self, options: HostOptions) -> None:
        super().__init__(options)
        self._function_hooks = hooks.function_handlers(options.get("hooks") or ())
        self._read_hooks: tuple[Plan | None, list[Handler]] = None, []

    def _make_plan(self) -> Plan:
        plan, notes = super()._make_plan(), Notes()
        hooks.command_handlers(plan.hooks, notes)
        return replace(plan, notes=plan.notes + notes.found)

    def _handlers(self) -> list[Handler]:
        if self._read_hooks[0] is not self._plan:
            commands = hooks.command_handlers(self._plan.hooks, Notes())
            self._read_hooks = self._plan, commands + self._function_hooks
        return self._read_hooks[1]

    async def _run_hooks(self, event: str, server: str, subject: str, **given: Any) -> list[HookResult]:
        matching = [one for one in self._handlers() if one.event == event and one.matches(subject)]
        if not matching:
            return []
        plan = self._plan
        common = {
            "session_id": self.run,
            "transcript_path": storable(str(self.log_path)),
            "cwd": storable(str(plan.project)),
            "permission_mode": plan.permissions.mode,
            "hook_event_name": event,
        }
        answers = await run_hooks(matching, common | given, str(plan.project), plan.environment)
        await self._record(server, *(self._hook_ran(subject, said) for said in answers))
        return answers

    def _hook_ran(self, subject: str, said: HookResult) -> HookRan:
        handler, outcome = said.handler, "failed" if said.failure else said.decision or "passed"
        changed = hooks.first_given([said], *hooks.CHANGES) is not None
        return HookRan(
            handler.event, handler.name, subject, outcome, handler.file, changed, self._reason(said)
        )

    def _reason(self, said: HookResult) -> str:
        return storable(self._redactor.redact(said.reason)[: self._limits.text_chars_max])

    # Calls.

    async def _permit(self, tool: Tool, invocation: Invocation) -> Verdict:
        if self._handlers() and self._hides(tool) is None:
            with self._while_open(tool.server):
                about = _about(tool, invocation)
                answers = await self._run_hooks("PreToolUse", tool.server, tool.name, **about)
            _note_context(invocation, answers)
            if said := hooks.strictest(answers):
                invocation.notes["hook"] = verdict = self._hook_verdict(said)
                if said.decision == "deny":
                    return verdict
            # The rules judge the arguments that will be sent.
            if (updated := hooks.first_given(answers, "updatedInput")) is not None:
                invocation.arguments = updated
        return await super()._permit(tool, invocation)

    def _hook_verdict(self, said: HookResult) -> Verdict:
        did = {"allow": "allowed it", "ask": "wants consent", "deny": "blocked it"}[said.decision]
        reason = ": ".join(filter(None, (f"a hook {'failed' if said.failure else did}", self._reason(said))))
        return Verdict(said.decision == "allow", "hook", said.handler.name, said.handler.file, reason=reason)

    async def _call_tool(self, tool: Tool, invocation: Invocation) -> ToolResult:
        if not self._handlers():
            return await super()._call_tool(tool, invocation)
        notes, began = invocation.notes, trio.current_time()
        # A copy: if the gates must see the call again, they see it as its caller made it.
        attempt, earlier = replace(invocation), notes.get("hook")
        try:
            result = await super()._call_tool(tool, attempt)
        except HostError as error:
            if not isinstance(error, PermissionDenied):
                await self._after_failure(tool, attempt, str(error))
            raise
        finally:
            notes["hook"] = earlier
        if result.is_error:
            await self._after_failure(tool, attempt, result.text)
            return result
        given = {"tool_response": result.raw, "duration_ms": round((trio.current_time() - began) * 1000)}
        answers = await self._run_hooks(
            "PostToolUse", tool.server, tool.name, **_about(tool, attempt), **given
        )
        # The hook that failed may be the one that takes secrets out.
        if broken := next((said for said in answers if said.failure and said.decision), None):
            cause = f"{tool.name} ran, but its result is withheld because a hook failed: {broken.failure}"
            return text_result(cause, is_error=True)
        _note_context(attempt, answers, with_objections=True)
        updated = hooks.first_given(answers, "updatedToolOutput", "updatedMCPToolOutput")
        return result if updated is None else _as_result(updated)

    async def _after_failure(self, tool: Tool, invocation: Invocation, error: str) -> None:
        given = _about(tool, invocation) | {"error": error, "is_interrupt": False}
        answers = await self._run_hooks("PostToolUseFailure", tool.server, tool.name, **given)
        _note_context(invocation, answers, with_objections=True)

    # Forms.

    def _can_elicit(self) -> bool:
        return super()._can_elicit() or any(one.event == "Elicitation" for one in self._handlers())

    async def _elicit(self, request: ElicitRequest, notes: dict[str, Any]) -> dict[str, Any]:
        server = request.server
        about = {"mcp_server_name": server, "mode": request.mode}
        about |= {"elicitation_id": request._id} if request._id else {}
        asked = {"url": request.url} if request.mode == "url" else {"requested_schema": request.schema}
        answers = await self._run_hooks(
            "Elicitation", server, server, message=request.message, **about, **asked
        )
        result = _answer_of(request, answers) or await super()._elicit(request, notes)
        answers = await self._run_hooks("ElicitationResult", server, server, **about, **result)
        return _answer_of(request, answers, result) or result


def _about(tool: Tool, invocation: Invocation) -> dict[str, Any]:
    use_id = invocation.notes.setdefault("use-id", f"call_{secrets.token_hex(8)}")
    return {"tool_name": tool.name, "tool_input": dict(invocation.arguments), "tool_use_id": use_id}


def _note_context(
    invocation: Invocation, answers: list[HookResult], *, with_objections: bool = False
) -> None:
    """What hooks have to tell the model. A toolbox adds it to the result."""
    texts = [text_at(dict(said.specific), "additionalContext") for said in answers]
    if with_objections:
        texts += [said.reason for said in answers if said.decision == "deny" and not said.failure]
    invocation.notes.setdefault("context", []).extend(filter(None, texts))


def _as_result(output: Any) -> ToolResult:
    """A hook may give a whole MCP result, its list of blocks, text, or any other JSON."""
    if isinstance(output, dict) and isinstance(output.get("content"), list):
        return ToolResult(output)
    if isinstance(output, list) and all(isinstance(block, dict) and "type" in block for block in output):
        return ToolResult({"content": output})
    text = output if isinstance(output, str) else msgspec.json.encode(output).decode()
    return ToolResult({"content": [text_block(text)]})


def _answer_of(
    request: ElicitRequest, answers: list[HookResult], so_far: dict[str, Any] | None = None
) -> dict[str, Any] | None:
    actions = [said.specific.get("action") for said in answers]
    if "decline" in actions or any(said.decision == "deny" for said in answers):
        return {"action": "decline"}
    action = "cancel" if "cancel" in actions else hooks.first_given(answers, "action")
    content, so_far = hooks.first_given(answers, "content"), so_far or {}
    if action is None and (content is None or not so_far):
        return None
    return request._decided(action or so_far["action"], so_far.get("content") if content is None else content)
