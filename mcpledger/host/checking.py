"""The innermost step of a call: the host's own tools, and the check of a structured result."""

from functools import lru_cache

import msgspec

from mcpledger.events.errors import PermissionDenied, ServerError
from mcpledger.events.kinds.model import BuiltInCalled, OutputMismatched
from mcpledger.host.calling import Invocation
from mcpledger.host.gating import Gating
from mcpledger.tools.validation import Checker
from mcpledger.tools.values import Tool, ToolResult

_SHOWN_MAX = 5


class Checking(Gating):
    async def _call_tool(self, tool: Tool, invocation: Invocation) -> ToolResult:
        if "built-in" in invocation.notes:
            return await self._call_built_in(tool, invocation)
        result = await super()._call_tool(tool, invocation)
        schema, value = tool.definition.get("outputSchema"), result.structured_content
        if value is None or not isinstance(schema, dict) or result.is_error:
            return result
        if found := _checker(msgspec.json.encode(schema)).mismatches(value):
            await self._record(tool.server, OutputMismatched(tool.name))
            listed = "; ".join(map(str, found[:_SHOWN_MAX]))
            cause = f"{tool.own_name} ran, but its result does not fit its outputSchema: {listed}"
            raise ServerError(cause, server=tool.server, data=result.raw)
        return result

    async def _call_built_in(self, tool: Tool, invocation: Invocation) -> ToolResult:
        verdict = await self._permit(tool, invocation)
        await self._record("", BuiltInCalled(tool.name, verdict))
        if not verdict.allowed:
            raise PermissionDenied(f"{tool.name}: {verdict.reason}")
        result: ToolResult = await invocation.notes["built-in"](invocation, verdict)
        return result


@lru_cache(maxsize=256)
def _checker(schema: bytes) -> Checker:
    return Checker(msgspec.json.decode(schema))
