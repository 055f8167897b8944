"""What all of a host's conversations share: its own functions, the converted tools and the search index."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import trio

from mcpledger.actors.endpoint import Endpoint
from mcpledger.actors.transports.base import Transport, Wiring
from mcpledger.events import inputs
from mcpledger.events.kinds.model import OutputLarge
from mcpledger.events.specs import ServerSpec, Verdict, Wire
from mcpledger.gates.permissions import Ruling
from mcpledger.gates.planner import Plan, PlannedServer
from mcpledger.host.browsing import Browsing
from mcpledger.host.calling import Invocation
from mcpledger.host.hooking import Hooking
from mcpledger.host.options import HostOptions
from mcpledger.store.clock import off_loop
from mcpledger.toolbox import outputs
from mcpledger.toolbox.background import asking
from mcpledger.toolbox.formats import Format, Json
from mcpledger.toolbox.loaded_tools import AdaptedTool, show
from mcpledger.toolbox.search import ToolIndex
from mcpledger.tools.function_server import FunctionTransport
from mcpledger.tools.functions import read_functions
from mcpledger.tools.values import Tool


class Offering(Hooking, Browsing):
    def __init__(self, options: HostOptions) -> None:
        super().__init__(options)
        self._functions = read_functions(options.get("functions") or ())
        self._shown: dict[Format, tuple[int, int, list[AdaptedTool]]] = {}
        self._index: ToolIndex | None = None
        self._indexed = -1
        self._index_lock = trio.Lock()

    # The embedder's functions are the tools of a server that has no prefix.

    def _make_plan(self) -> Plan:
        plan, name = super()._make_plan(), "functions"
        if not self._functions:
            return plan
        while name in plan.servers:
            name += "_"
        definitions = msgspec.json.encode([function.definition for function in self._functions.values()])
        identity = self._digester.digest(definitions)
        spec = ServerSpec("in-process", "program", identity=identity, probe=False, always_load=True)
        return replace(plan, servers=plan.servers | {name: PlannedServer(spec, Endpoint())})

    def _transport(self, wire: Wire, wiring: Wiring) -> Transport:
        if wiring.spec.prefix:
            return super()._transport(wire, wiring)
        return FunctionTransport(wiring, self._functions)

    async def _start(self) -> None:
        await super()._start()
        for name in [name for name, one in self._plan.servers.items() if not one.spec.prefix]:
            self._post(name, inputs.Start())
            await self._wait_until_settled([name])
        if self._saved_outputs.folder.is_dir():
            self._spawn(off_loop, self._saved_outputs.sweep)

    def _rule(self, tool: Tool, arguments: Mapping[str, Any]) -> Ruling:
        """The host's own tools need no rule to allow them, but a deny or ask rule holds."""
        ruling = super()._rule(tool, arguments)
        if not tool.server and ruling.by_mode:
            return Ruling("allow", Verdict(True, "permission", "built-in"), by_mode=True)
        if ruling.action != "deny" and (function := self._functions.get(tool.name)):
            # "yes" becomes True on its way to a function, and must meet a rule against true.
            as_converted = super()._rule(tool, function.converted(arguments))
            if as_converted.action == "deny" or (as_converted.action == "ask" and not as_converted.by_mode):
                return as_converted
        return ruling

    def _bars(self, server: str) -> Verdict | None:
        """A rule that denies a whole server keeps its resources and instructions from the model too."""
        planned = self._plan.servers.get(server)
        # No tool has this name, so only a rule for every tool can match it.
        verdict = planned and self._plan.permissions.hides(server, "\0", planned.spec.prefix + "\0")
        return verdict if verdict and verdict.rule.startswith(("mcp_", "*")) else None

    async def _put_question(self, ruling: Ruling, tool: Tool, invocation: Invocation) -> Verdict:
        with asking(invocation.notes):
            return await super()._put_question(ruling, tool, invocation)

    @property
    def _saved_outputs(self) -> outputs.SavedOutputs:
        return outputs.SavedOutputs(self._plan.locations.state)

    def _shown_as(self, form: Format) -> list[AdaptedTool]:
        """The same list object until something changes."""
        self._refresh_lists()
        version, limit = self._journal.view.version, self._plan.tuning.description_chars
        made_at, made_for, made = self._shown.get(form, (-1, limit, []))
        if (made_at, made_for) != (version, limit):
            known = {(one.tool.name, one.tool._hash): one for one in made if made_for == limit}
            made = [
                known.get((tool.name, tool._hash))
                or show(tool, form, None if tool.name in self._functions else limit)
                for tool in self.tools()
            ]
            self._shown[form] = version, limit, made
        return made

    async def _fit(
        self, blocks: list[Json], server: str, name: str, own_limit: int | None = None
    ) -> list[Json]:
        limit = self._plan.tuning.output_tokens
        fit = partial(outputs.fit, blocks, self._saved_outputs, limit, own_limit)
        fitted = fit() if outputs.is_short_text(blocks, limit, own_limit) else await off_loop(fit)
        if fitted.saved or fitted.tokens > outputs.WARNING_TOKENS:
            await self._record(server, OutputLarge(self._redactor.redact(name), fitted.tokens, fitted.saved))
        return fitted.blocks

    async def _search(self, query: str, limit: int, *, by_name: bool = False) -> list[str]:
        async with self._index_lock:
            index = self._index = self._index or ToolIndex()
            if self._indexed != self._journal.view.version:
                version, tools = self._journal.view.version, self.tools()
                await off_loop(lambda: index.update(tools))
                self._indexed = version
            return index.named(query) if by_name else index.search(query, limit)

    async def _stop(self) -> None:
        try:
            await super()._stop()
        finally:
            async with self._index_lock:
                if self._index is not None:
                    self._index.close()
                self._index, self._indexed = None, -1
