"""The gates at work in a running host."""

from mcpledger.events.specs import Verdict
from mcpledger.host.calling import Calling, Invocation
from mcpledger.host.values import Tool


class Gating(Calling):
    def _hides(self, tool: Tool) -> Verdict | None:
        return self._plan.permissions.hides(tool.server, tool.own_name, tool.name)

    async def _permit(self, tool: Tool, invocation: Invocation) -> Verdict:
        ruling = self._plan.permissions.check(tool.server, tool.own_name, tool.name, invocation.arguments)
        if ruling.action == "ask" and self._options.get("ask"):
            return Verdict(gate="permission", who="ask")
        return ruling.verdict
