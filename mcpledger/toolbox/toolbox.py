"""One conversation's tools, in the form that a model's API takes."""

import itertools
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from mcpledger.actors.codec.facts import object_at
from mcpledger.actors.concurrency import together
from mcpledger.events import errors
from mcpledger.events.kinds.model import CallBackgrounded
from mcpledger.host.call import BuiltIn, Call
from mcpledger.toolbox import builtin_handlers, outputs, server_notes
from mcpledger.toolbox.attachments import turns_for
from mcpledger.toolbox.background import Task
from mcpledger.toolbox.conversation import Conversation
from mcpledger.toolbox.formats import Format, Json, Use
from mcpledger.tools import builtins
from mcpledger.tools.values import Progress, ToolResult, marked, text_block, text_result

if TYPE_CHECKING:
    from mcpledger.host.components import Components

Report = Callable[[Progress], object] | None
_ERROR_CHARS_MAX = 4_000
_CUT_OFF = (
    "It was not run: the limit on your output cut off its arguments. Call it again, with less at a time."
)


class Toolbox:
    """`Host.toolbox` makes one. It remembers which definitions its model has loaded.

    Definitions and messages are dicts. They are typed `Any`, so that a client's own typed dicts accept them.
    """

    def __init__(self, host: "Components", form: Format, search: bool | None, context_tokens: int) -> None:
        self._host, self._form = host, form
        self._conversation = Conversation(host, form, search, context_tokens)
        self._tasks: dict[str, Task] = {}
        self._own_tools: dict[str, Callable[[Call], Awaitable[ToolResult]]] = {
            builtins.SEARCH: partial(builtin_handlers.search, self._conversation),
            builtins.WAIT_FOR_SERVERS: partial(builtin_handlers.wait_for_servers, self._conversation),
            builtins.LIST_RESOURCES: partial(builtin_handlers.list_resources, self._conversation),
            builtins.READ_RESOURCE: partial(builtin_handlers.read_resource, self._conversation),
            builtins.WAIT_FOR_TASK: self._wait_for_task,
            builtins.CANCEL_TASK: self._cancel_task,
        }

    def definitions(self) -> list[Any]:
        """The `tools` of the next request. Ask before each: new ones are added at the end."""
        self._conversation.update()
        return [msgspec.json.decode(shown.encoded) for shown in self._conversation.shelf.loaded.values()]

    def instructions(self) -> str:
        """For the system prompt: servers' instructions and deferred tools' names. It never changes."""
        return self._conversation.instructions()

    def withheld(self) -> dict[str, str]:
        """The tools that this API would refuse, each with the reason."""
        self._conversation.update()
        return dict(self._conversation.shelf.withheld)

    def notices(self) -> list[str]:
        """What the model has not been told yet: servers that came or went, and background results.

        `expand` and `respond` include these themselves.
        """
        return [block["text"] for block in self._news() if block["type"] == "text"]

    async def expand(self, text: str) -> list[Any]:
        """The messages for what a user typed, with `@server:uri` attached and `/mcp__server__prompt` run."""
        turns = await turns_for(self._host, text)
        if news := self._news():
            turns.insert(0, ("user", news))
        grouped = itertools.groupby(turns, key=lambda turn: turn[0])
        return [self._form.message(role, [b for _, blocks in run for b in blocks]) for role, run in grouped]

    async def respond(self, message: Any, *, progress: Report = None) -> list[Any]:
        """Run the calls in an assistant's message, and return the messages to append: none, at the end.

        Calls run in order, except that neighbours marked `readOnlyHint` run together.
        """
        uses = self._form.uses(message)
        if not uses and not self._finished():
            return []
        self._conversation.update()
        results: list[ToolResult] = []
        for are_read_only, neighbours in itertools.groupby(uses, self._reads):
            for batch in [list(neighbours)] if are_read_only else [[use] for use in neighbours]:
                results += await together(partial(self._use, progress=progress), batch)
        return self._form.answers(list(zip(uses, results, strict=True)), self._news())

    async def call(
        self, name: str, arguments: Mapping[str, Any] | None = None, *, progress: Report = None
    ) -> ToolResult:
        """One call on the model's behalf. A failure is an `is_error` result that says what to do."""
        return await self._use(Use("", name, arguments), progress)

    def tasks(self) -> list[str]:
        """The handles of the calls that are going on in the background."""
        return [handle for handle, task in self._tasks.items() if not task.done.is_set()]

    async def wait(self, task: str) -> ToolResult:
        """Wait for a background call. The model still gets its result, with the next messages."""
        found = self._task_named(task)
        await found.done.wait()
        return found.outcome

    def cancel(self, task: str) -> None:
        """Cancel a background call. Its server is told."""
        self._task_named(task).scope.cancel()

    # Calls.

    def _reads(self, use: Use) -> bool:
        shown = self._conversation.shelf.offered.get(str(use.name))
        return (
            shown is not None and object_at(shown.tool.definition, "annotations").get("readOnlyHint") is True
        )

    async def _use(self, use: Use, progress: Report) -> ToolResult:
        name, conversation = str(use.name), self._conversation
        arguments = {} if use.arguments is None else use.arguments
        if use.is_cut or not isinstance(arguments, Mapping):
            problem = (
                _CUT_OFF if use.is_cut else "The arguments must be one valid JSON object. Call it again."
            )
            with suppress(errors.HostError):
                await self._host.calls.refuse(Call(name), errors.ConfigError(problem))
            return text_result(problem, is_error=True)
        call = Call(name, arguments, progress=progress, tool_use_id=use.id)
        if name in self._own_tools or not self._host.runtime.is_open:
            return await self._perform(call)
        task = Task(call)
        self._host.runtime.spawn(task.run, partial(self._perform, call))
        try:
            if not await task.outlasts(self._host.runtime.plan.tuning.background_s):
                return task.outcome
        except BaseException:
            task.scope.cancel()
            raise
        handle = f"task-{len(self._tasks) + 1}"
        self._tasks[handle] = task
        conversation.offer_task_tools()
        server = self._host.view.owner(name)
        conversation.observe(server, CallBackgrounded(conversation.number, name, handle))
        return _still_running(handle, task)

    async def _perform(self, call: Call) -> ToolResult:
        name, conversation = call.name, self._conversation
        try:
            result = await self._reach(call)
        except errors.UnknownTool as error:
            advice = f"Find tools with {builtins.SEARCH}." * conversation.searches
            said = (error.cause, advice, conversation.troubles())
            result = text_result("\n".join(filter(None, said)), is_error=True)
        except errors.HostError as error:
            result = text_result(server_notes.explain(error)[:_ERROR_CHARS_MAX], is_error=True)
        if name == builtins.WAIT_FOR_TASK and any(result is one.result for one in self._tasks.values()):
            blocks = result.content  # Fitted already, perhaps to its own tool's limit.
        else:
            tool = self._host.view.find(name)
            server, own_limit = (tool.server, outputs.own_limit(tool.definition)) if tool else ("", None)
            blocks = await self._host.catalog.fit(outputs.blocks_for_model(result), server, name, own_limit)
        said_by_hooks = [text_block(text) for text in call.hook_context]
        blocks += await self._host.catalog.fit(said_by_hooks, "", name)
        return ToolResult({"content": blocks or [text_block("(no output)")], "isError": result.is_error})

    async def _reach(self, call: Call) -> ToolResult:
        name, shelf = call.name, self._conversation.shelf
        self._host.runtime.require_open()
        self._conversation.update()
        if name in self._own_tools:
            call.built_in = BuiltIn(builtins.BUILT_INS[name], self._own_tools[name])
        if name in shelf.withheld:
            absence = builtin_handlers.explain_absence(self._conversation, name)
            await self._host.calls.refuse(call, errors.UnknownTool(absence))
        if name in shelf.offered:
            shelf.load([name])  # A model may know a deferred tool well enough to call it unseen.
        if shown := shelf.loaded.get(name):
            call.arguments = {shown.aliases.get(key, key): v for key, v in call.arguments.items()}
        return await self._host.calls.call_tool(call)

    # Background calls.

    def _task_named(self, handle: str) -> Task:
        if handle not in self._tasks:
            raise errors.ConfigError(f"no background call has the handle {handle!r}")
        return self._tasks[handle]

    async def _wait_for_task(self, call: Call) -> ToolResult:
        task = self._task_named(handle := builtin_handlers.text_argument(call, "task"))
        if await task.outlasts(self._host.runtime.plan.tuning.background_s):
            return _still_running(handle, task)
        task.is_reported = True
        return task.outcome

    async def _cancel_task(self, call: Call) -> ToolResult:
        task = self._task_named(handle := builtin_handlers.text_argument(call, "task"))
        if task.done.is_set():
            return text_result(f"{handle} had already ended.")
        task.scope.cancel()
        await task.done.wait()
        task.is_reported = task.result is None
        return text_result(task.outcome.text if task.is_reported else f"{handle} had already ended.")

    def _finished(self) -> dict[str, Task]:
        return {
            handle: one for handle, one in self._tasks.items() if one.done.is_set() and not one.is_reported
        }

    def _news(self) -> list[Json]:
        blocks = [text_block(text) for text in self._conversation.news()]
        for handle, task in self._finished().items():
            task.is_reported, result = True, task.outcome
            about = {
                "task": handle,
                "tool": task.call.name,
                "status": "failed" if result.is_error else "completed",
            }
            blocks += marked("task-result", about, result.content)
        return blocks


def _still_running(handle: str, task: Task) -> ToolResult:
    return text_result(
        f"{task.call.name} is still running in the background as {handle}. Do not call it again: the result "
        f"comes in a later message. You can also use {builtins.WAIT_FOR_TASK} or {builtins.CANCEL_TASK}."
    )
