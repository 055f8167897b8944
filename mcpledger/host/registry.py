"""The registry's items as `Tool`s, made once for each listing."""

from collections.abc import Callable

from mcpledger.actors.catalogue import definition_of
from mcpledger.actors.facts import text_at
from mcpledger.events.pages import Item, PageSource
from mcpledger.events.specs import Listing, Standing
from mcpledger.store.views import OFFERING_STATES, RunView, known_items
from mcpledger.tools.values import Tool


class Registry:
    def __init__(self, view: RunView, pages: PageSource, restore: Callable[[str], str] = str) -> None:
        self._view, self._pages, self._restore = view, pages, restore
        self._made: dict[str, tuple[Listing | None, str, dict[str, Tool]]] = {}
        self._by_name: dict[str, Tool] = {}
        self._version = -1

    def offered(self) -> list[Tool]:
        """By name, so the order does not depend on who connected first."""
        tools = [
            tool
            for server, standing in self._view.servers.items()
            if standing.state in OFFERING_STATES
            for tool in self.known(server).values()
            if tool.name not in standing.hidden
        ]
        return sorted(tools, key=lambda tool: tool.name)

    def known(self, server: str) -> dict[str, Tool]:
        """What the server last listed, even if it is down or a gate hides some."""
        standing = self._view.servers[server]
        listing, prefix = standing.known.listings.get("tools"), standing.spec.prefix
        made = self._made.get(server)
        if made is None or made[0] is not listing or made[1] != prefix:
            made = self._made[server] = listing, prefix, self._make(server, standing)
        return made[2]

    def find(self, name: str) -> Tool | None:
        if self._version != self._view.version:
            self._version, self._by_name = self._view.version, {}
        tool = self._by_name.get(name)
        if tool is None:
            tool = next(filter(None, (self.known(server).get(name) for server in self.owners(name))), None)
            if tool is not None:
                self._by_name[name] = tool
        return tool

    def owners(self, name: str) -> list[str]:
        """The servers that could have a tool of this name, the longest prefix first."""
        prefixes = {server: standing.spec.prefix for server, standing in self._view.servers.items()}
        owners = [server for server, prefix in prefixes.items() if name.startswith(prefix)]
        return sorted(owners, key=lambda server: -len(prefixes[server]))

    def _make(self, server: str, standing: Standing) -> dict[str, Tool]:
        items = known_items(standing, "tools", self._pages)
        return {name: self._tool(name, server, item) for name, item in items.items()}

    def _tool(self, name: str, server: str, item: Item) -> Tool:
        definition = definition_of(item, self._restore)
        schema = definition.get("inputSchema")
        schema = {"type": "object"} if schema is None else schema
        return Tool(
            name, server, text_at(definition, "description"), schema, item.name, definition, item.hash
        )
