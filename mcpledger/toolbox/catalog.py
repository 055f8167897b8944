"""What all of a host's conversations share: the tools in each API's format, and the search index."""

import itertools
from collections.abc import Container
from functools import partial

import trio

from mcpledger.events.kinds.model import OutputLarge
from mcpledger.host.registry import Registry
from mcpledger.host.runtime import Runtime
from mcpledger.store.clock import off_loop
from mcpledger.toolbox import outputs
from mcpledger.toolbox.formats import Format, Json
from mcpledger.toolbox.loaded_tools import AdaptedTool, show
from mcpledger.toolbox.search import ToolIndex


class Catalog:
    """Adapts and indexes a host's tools once for all its toolboxes, and fits results to a model's context."""

    def __init__(self, runtime: Runtime, registry: Registry, functions: Container[str]) -> None:
        self.toolbox_numbers = itertools.count(1)
        self._runtime, self._registry, self._functions = runtime, registry, functions
        self._saved_outputs = outputs.SavedOutputs(runtime.plan.locations.state)
        self._adapted: dict[Format, tuple[int, int, list[AdaptedTool]]] = {}
        self._index: ToolIndex | None = None
        self._indexed_version = -1
        self._index_lock = trio.Lock()

    def start(self) -> None:
        if self._saved_outputs.folder.is_dir():
            self._runtime.spawn(off_loop, self._saved_outputs.sweep)

    async def close(self) -> None:
        async with self._index_lock:
            if self._index is not None:
                self._index.close()
            self._index, self._indexed_version = None, -1

    def adapted(self, form: Format) -> list[AdaptedTool]:
        """The tools on offer. It is the same list object until something changes."""
        self._runtime.refresh_lists()
        version, limit = self._runtime.journal.view.version, self._runtime.plan.tuning.description_chars
        made_at, made_for, made = self._adapted.get(form, (-1, limit, []))
        if (made_at, made_for) != (version, limit):
            known = {(old.tool.name, old.tool.digest): old for old in made if made_for == limit}
            made = [
                known.get((tool.name, tool.digest))
                or show(tool, form, None if tool.name in self._functions else limit)
                for tool in self._registry.tools()
            ]
            self._adapted[form] = version, limit, made
        return made

    async def fit(
        self, blocks: list[Json], server: str, name: str, own_limit: int | None = None
    ) -> list[Json]:
        runtime, limit = self._runtime, self._runtime.plan.tuning.output_tokens
        fit = partial(outputs.fit, blocks, self._saved_outputs, limit, own_limit)
        fitted = fit() if outputs.is_short_text(blocks, limit, own_limit) else await off_loop(fit)
        if fitted.saved or fitted.tokens > outputs.WARNING_TOKENS:
            await runtime.record(server, OutputLarge(runtime.loggable(name), fitted.tokens, fitted.saved))
        return fitted.blocks

    async def search(self, query: str, limit: int, *, by_name: bool = False) -> list[str]:
        async with self._index_lock:
            index = self._index = self._index or ToolIndex()
            if self._indexed_version != self._runtime.journal.view.version:
                version, tools = self._runtime.journal.view.version, self._registry.tools()
                await off_loop(lambda: index.update(tools))
                self._indexed_version = version
            return index.named(query) if by_name else index.search(query, limit)
