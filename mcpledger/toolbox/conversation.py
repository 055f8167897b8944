"""One conversation's view of the host: the definitions that it has, and what it has been told."""

from collections import defaultdict
from typing import TYPE_CHECKING

from mcpledger.events.kinds import Event
from mcpledger.toolbox import server_notes
from mcpledger.toolbox.formats import Format
from mcpledger.toolbox.loaded_tools import AdaptedTool, LoadedTools, shortened, show
from mcpledger.toolbox.server_notes import ServerSummary
from mcpledger.tools import builtins

if TYPE_CHECKING:
    from mcpledger.host.components import Components


class Conversation:
    def __init__(self, host: "Components", form: Format, search: bool | None, context_tokens: int) -> None:
        self.host, self.form = host, form
        self.number = number = next(host.catalog.toolbox_numbers)
        self.shelf = LoadedTools(number, form, self.observe)
        self.searches = False
        self._search, self._context_tokens = search, context_tokens
        self._has_tasks = self._is_commit_due = False
        self._stocked: tuple[object, ...] = (None, None)
        self._instructions: str | None = None
        self._told: dict[str, ServerSummary] | None = None

    def observe(self, server: str, event: Event) -> None:
        if self.host.runtime.is_open:
            self.host.runtime.journal.observe(server, event)
            if not self._is_commit_due:
                self._is_commit_due = True
                self.host.runtime.spawn(self._commit)

    async def _commit(self) -> None:
        self._is_commit_due = False
        await self.host.runtime.journal.commit()

    def update(self) -> None:
        host, shelf = self.host, self.shelf
        tools = host.catalog.adapted(self.form)
        if self._stocked[0] is tools and self._stocked[1] is host.runtime.plan:
            return
        self._stocked = tools, host.runtime.plan
        # Only a gate takes a definition away. A server that is down or has dropped a tool does not.
        for name in [name for name, shown in shelf.loaded.items() if host.authorizer.hides(shown.tool)]:
            shelf.drop(name)
        self.searches = self._should_search(tools)
        eager = {"", *(name for name, one in host.runtime.servers.items() if one.spec.always_load)}
        shelf.stock([*self._built_ins(), *tools], self.searches, eager)

    def offer_task_tools(self) -> None:
        self._has_tasks, self._stocked = True, (None, None)

    def instructions(self) -> str:
        if self._instructions is None:
            self._told = self._sights()
            self._instructions = server_notes.introduce(self._told, self.shelf.loaded, self.searches)
        return self._instructions

    def news(self) -> list[str]:
        return (
            [] if self._told is None else server_notes.changes(self._told, self._sights(), self.shelf.loaded)
        )

    def troubles(self) -> str:
        down = [
            f"{server} ({trouble})"
            for server, standing in sorted(self.host.runtime.servers.items())
            if (trouble := server_notes.trouble_of(standing))
        ]
        return f"These servers are not available, so their tools are missing: {'; '.join(down)}." * bool(down)

    def _should_search(self, tools: list[AdaptedTool]) -> bool:
        if not self._has_servers or self.host.authorizer.hides(builtins.BUILT_INS[builtins.SEARCH]):
            return False
        if self._search is not None or self.searches:
            return self._search is not False
        share = 100 * sum(one.tokens for one in tools) / max(self._context_tokens, 1)
        return share >= self.host.runtime.plan.tuning.defer_from_percent

    @property
    def _has_servers(self) -> bool:
        return any(one.spec.prefix for one in self.host.runtime.plan.servers.values())

    def _built_ins(self) -> list[AdaptedTool]:
        """They do not depend on which servers are up, or the list would change when one connects."""
        first = builtins.SEARCH if self.searches else builtins.WAIT_FOR_SERVERS
        names = [first, builtins.LIST_RESOURCES, builtins.READ_RESOURCE] if self._has_servers else []
        names += [builtins.WAIT_FOR_TASK, builtins.CANCEL_TASK] if self._has_tasks else []
        tools = (builtins.BUILT_INS[name] for name in names)
        return [show(tool, self.form) for tool in tools if not self.host.authorizer.hides(tool)]

    def _sights(self) -> dict[str, ServerSummary]:
        self.update()
        names, limit = defaultdict(list), self.host.runtime.plan.tuning.description_chars
        for name, shown in self.shelf.offered.items():
            names[shown.tool.server].append(name)
        sights, restore = {}, self.host.runtime.redactor.restore
        for server, standing in sorted(self.host.runtime.servers.items()):
            trouble = server_notes.trouble_of(standing)
            said = (
                ""
                if trouble or self.host.authorizer.denies_server(server)
                else restore(standing.known.instructions)
            )
            sights[server] = ServerSummary(trouble, shortened(said.strip(), limit), frozenset(names[server]))
        return sights
