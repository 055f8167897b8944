"""Runs the user's hooks around calls and forms."""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from mcpledger.actors.codec.facts import text_at
from mcpledger.config.documents import Notes, storable
from mcpledger.events.errors import HostError, LogUnavailable, PermissionDenied, ServerUnavailable
from mcpledger.events.kinds.model import HookRan
from mcpledger.events.kinds.traffic import CallWaiting
from mcpledger.events.specs import Verdict
from mcpledger.gates import hooks
from mcpledger.gates.hook_runner import run_hooks
from mcpledger.gates.hooks import Handler, HookResult
from mcpledger.gates.planner import Plan
from mcpledger.host.authorizer import Authorizer
from mcpledger.host.call import Call
from mcpledger.host.call_log import CallLog
from mcpledger.host.runtime import Runtime
from mcpledger.tools.server_requests import ElicitRequest, elicit_decision
from mcpledger.tools.values import Tool, ToolResult, text_block, text_result


class Hooks:
    """The command hooks of the settings files, and the Python hooks of `hooks=`."""

    def __init__(
        self, runtime: Runtime, functions: Sequence[Handler], authorizer: Authorizer, log: CallLog
    ) -> None:
        self._runtime, self._functions, self._authorizer, self._log = runtime, functions, authorizer, log
        self._read_from: Plan | None = None
        self._handlers: list[Handler] = []

    def matching(self, event: str, subject: str | None = None) -> list[Handler]:
        """The hooks for this event and this tool or server, or for any."""
        if self._read_from is not self._runtime.plan:
            self._read_from = self._runtime.plan
            self._handlers = [*hooks.command_handlers(self._read_from.hooks, Notes()), *self._functions]
        return [
            handler
            for handler in self._handlers
            if handler.event == event and (subject is None or handler.matches(subject))
        ]

    # Calls.

    async def before(self, tool: Tool, call: Call) -> None:
        """Run the PreToolUse hooks, which may give the call a verdict and other arguments."""
        call.hook_verdict, call.is_blocked_by_hook = None, False
        if not self.matching("PreToolUse", tool.name) or self._authorizer.hides(tool):
            return
        await self._log.write_ahead(call, CallWaiting(call.id, tool.own_name, "hook"))
        results = await self._run_for_call("PreToolUse", tool, call)
        if result := hooks.strictest(results):
            call.hook_verdict, call.is_blocked_by_hook = self._verdict(result), result.decision == "deny"
        if (updated := hooks.first_given(results, "updatedInput")) is not None:
            call.arguments = updated  # The rules then judge the arguments that will be sent.

    def runs_after(self, tool: Tool) -> bool:
        """Whether a hook can put something else in the place of this tool's result."""
        return bool(self.matching("PostToolUse", tool.name))

    async def after(self, tool: Tool, result: ToolResult, call: Call) -> ToolResult:
        """Run the PostToolUse hooks, and return what the caller gets."""
        if result.is_error:
            await self._after_failure(tool, result.text, call)
            return result
        if not self.runs_after(tool):
            return result
        took_ms = self._runtime.journal.clock.mono_ms() - call.began_ms
        try:
            results = await self._run_for_call(
                "PostToolUse", tool, call, tool_response=result.raw, duration_ms=took_ms
            )
        except (ServerUnavailable, LogUnavailable) as error:
            return _withheld(tool, call, "its hooks could not run", error.cause)
        # The hook that failed may be the one that takes secrets out.
        if failed := next((ran for ran in results if ran.failure and ran.decision), None):
            return _withheld(tool, call, "a hook failed", failed.failure)
        updated = hooks.first_given(results, "updatedToolOutput", "updatedMCPToolOutput")
        return result if updated is None else _as_result(updated)

    async def after_error(self, tool: Tool, error: HostError, call: Call) -> None:
        if not isinstance(error, PermissionDenied):
            await self._after_failure(tool, str(error), call)

    async def _after_failure(self, tool: Tool, error: str, call: Call) -> None:
        if self.matching("PostToolUseFailure", tool.name):
            with suppress(ServerUnavailable, LogUnavailable):  # The caller gets the call's own failure.
                await self._run_for_call("PostToolUseFailure", tool, call, error=error, is_interrupt=False)

    async def _run_for_call(self, event: str, tool: Tool, call: Call, **details: Any) -> list[HookResult]:
        call.tool_use_id = call.tool_use_id or f"call_{secrets.token_hex(8)}"
        about = {"tool_name": tool.name, "tool_input": dict(call.arguments), "tool_use_id": call.tool_use_id}
        with self._runtime.while_open(tool.server):
            results = await self._run(event, tool.server, tool.name, about | details)
        texts = [text_at(dict(result.specific), "additionalContext") for result in results]
        if event != "PreToolUse":  # After a call, an objection can only be passed on to the model.
            texts += [result.reason for result in results if result.decision == "deny" and not result.failure]
        call.hook_context += filter(None, texts)
        return results

    def _verdict(self, result: HookResult) -> Verdict:
        did = {"allow": "allowed it", "ask": "wants consent", "deny": "blocked it"}[result.decision]
        parts = (f"a hook {'failed' if result.failure else did}", self._runtime.loggable(result.reason))
        handler, reason = result.handler, ": ".join(filter(None, parts))
        return Verdict(result.decision == "allow", "hook", handler.name, handler.file, reason=reason)

    # Forms.

    async def around_form(
        self, request: ElicitRequest, ask: Callable[[], Awaitable[dict[str, Any]]]
    ) -> dict[str, Any]:
        """The answer to a form. Elicitation hooks may give it, and ElicitationResult hooks may change it."""
        server = request.server
        about = {"mcp_server_name": server, "mode": request.mode}
        about |= {"elicitation_id": request.elicitation_id} if request.elicitation_id else {}
        form = {"url": request.url} if request.mode == "url" else {"requested_schema": request.schema}
        results = await self._run(
            "Elicitation", server, server, {"message": request.message, **about, **form}
        )
        answer = _form_answer(request, results) or await ask()
        results = await self._run("ElicitationResult", server, server, about | answer)
        return _form_answer(request, results, answer) or answer

    async def _run(self, event: str, server: str, subject: str, details: dict[str, Any]) -> list[HookResult]:
        runtime, plan = self._runtime, self._runtime.plan
        if not (handlers := self.matching(event, subject)):
            return []
        await runtime.journal.require_writable()
        common = {
            "session_id": runtime.journal.run,
            "transcript_path": storable(str(runtime.journal.log.path)),
            "cwd": storable(str(plan.project)),
            "permission_mode": plan.permissions.mode,
            "hook_event_name": event,
        }
        results = await run_hooks(handlers, common | details, str(plan.project), plan.environment)
        await runtime.record(server, *(self._hook_ran(subject, result) for result in results))
        return results

    def _hook_ran(self, subject: str, result: HookResult) -> HookRan:
        handler, outcome = result.handler, "failed" if result.failure else result.decision or "passed"
        changed = hooks.first_given([result], *hooks.CHANGES) is not None
        reason = self._runtime.loggable(result.reason)
        return HookRan(handler.event, handler.name, subject, outcome, handler.file, changed, reason)


def _withheld(tool: Tool, call: Call, reason: str, detail: str) -> ToolResult:
    call.failure = f"its result is withheld because {reason}"
    return text_result(f"{tool.name} ran, but {call.failure}: {detail}", is_error=True)


def _as_result(output: Any) -> ToolResult:
    """A hook may give a whole MCP result, its list of blocks, text, or any other JSON."""
    if isinstance(output, dict) and isinstance(output.get("content"), list):
        return ToolResult(output)
    if isinstance(output, list) and all(isinstance(block, dict) and "type" in block for block in output):
        return ToolResult({"content": output})
    text = output if isinstance(output, str) else msgspec.json.encode(output).decode()
    return ToolResult({"content": [text_block(text)]})


def _form_answer(
    request: ElicitRequest, results: list[HookResult], so_far: dict[str, Any] | None = None
) -> dict[str, Any] | None:
    actions = [result.specific.get("action") for result in results]
    if "decline" in actions or any(result.decision == "deny" for result in results):
        return {"action": "decline"}
    action = "cancel" if "cancel" in actions else hooks.first_given(results, "action")
    content, so_far = hooks.first_given(results, "content"), so_far or {}
    if action is None and (content is None or not so_far):
        return None
    content = so_far.get("content") if content is None else content
    return elicit_decision(request, action or so_far["action"], content)
