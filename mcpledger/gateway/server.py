"""The MCP server in front of a host. The SDK speaks the protocol, in every revision."""

import socket
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import trio
from mcp import MCPError, types
from mcp.server.context import CallNext, HandlerResult
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.models import InitializationOptions

from mcpledger.actors.codec.encoder import quoted, unquoted
from mcpledger.actors.codec.facts import object_at
from mcpledger.events import errors
from mcpledger.events.names import suggestion
from mcpledger.events.specs import LIST_METHODS, ListKind, Verdict
from mcpledger.events.version import __version__
from mcpledger.gateway import codec, wire
from mcpledger.gateway.catalogue import Catalogue
from mcpledger.gateway.deferral import Deferral
from mcpledger.gateway.exchange import Context, Exchanges, Result, Work, is_modern
from mcpledger.gateway.host import GatewayHost
from mcpledger.gateway.notifications import Notifications
from mcpledger.gateway.roots import Roots
from mcpledger.host.call import Call
from mcpledger.toolbox import server_notes
from mcpledger.tools.content import Prompt, Resource
from mcpledger.tools.values import ToolResult, text_block, text_result

_PROBE_WAIT_S = 2  # A client that gets no answer soon falls back to the legacy handshake.
# In `_meta`: the HTTP gateways that a definition or a request has passed, to detect loops.
_VIA = "mcpledger/via"
_LOOP = "This request has come back to a gateway that it passed"
_LOGGED_METHODS = ("tools/call", "prompts/get", "resources/read")
# A relayed result as its handler returned it, for the middleware, which otherwise sees only the SDK's copy.
_relayed: ContextVar[Result | None] = ContextVar("relayed", default=None)


class Gateway(Server[Any]):
    """Handles a client's requests by passing them to the host."""

    def __init__(self, host: GatewayHost) -> None:
        super().__init__(host.fronted or "mcpledger", version=__version__, get_tool_input_schema=self._schema)
        self._host, self._catalogue = host, Catalogue(host)
        self._components, runtime = host.components, host.components.runtime
        self._deferral = Deferral(host, self._catalogue)
        self._exchanges = Exchanges(runtime.spawn, names_servers=host.fronted is None)
        self._roots = Roots(runtime, self._exchanges)
        host.ask_any_client, host.ask_roots = self._exchanges.ask_any, self._roots.answer
        host.has_gateway.set()
        self.requests_open = 0
        address = host.identity.address
        self._mark = address and runtime.digester.digest(f"{socket.gethostname()} {address}".encode())
        self.middleware = [self._middleware]
        notifications = Notifications(host, self._catalogue)
        runtime.spawn(notifications.run)
        handlers: dict[str, tuple[Any, Any]] = {
            "tools/call": (types.CallToolRequestParams, self._call_tool),
            "prompts/get": (types.GetPromptRequestParams, self._get_prompt),
            "resources/read": (types.ReadResourceRequestParams, self._read_resource),
            "completion/complete": (types.CompleteRequestParams, self._complete),
            "resources/subscribe": (types.SubscribeRequestParams, notifications.subscribe),
            "resources/unsubscribe": (types.UnsubscribeRequestParams, notifications.unsubscribe),
            "subscriptions/listen": (types.SubscriptionsListenRequestParams, notifications.listen),
        }
        for kind, method in LIST_METHODS.items():
            handlers[method] = types.PaginatedRequestParams, partial(self._list, kind)
        for method, (params_type, handler) in handlers.items():
            self.add_request_handler(method, params_type, handler)
        self.add_notification_handler(
            "notifications/initialized", types.NotificationParams, notifications.serve_session
        )
        self.add_notification_handler(
            "notifications/roots/list_changed", types.NotificationParams, self._roots.changed
        )

    def create_initialization_options(self, *_args: Any, **_kwargs: Any) -> InitializationOptions:
        return super().create_initialization_options(NotificationOptions(True, True, True))

    async def _middleware(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        if is_modern(ctx) and ctx.method != "server/discover":  # After that, it may still shake hands.
            self._roots.client_arrived(None)
        elif ctx.method == "notifications/initialized":
            self._roots.client_arrived(ctx)
        if ctx.request_id is None or ctx.method == "subscriptions/listen":
            return await call_next(ctx)
        self.requests_open += 1
        try:
            if ctx.method in ("initialize", "server/discover"):
                return await self._handshake(ctx, call_next)
            is_new_call = ctx.method in _LOGGED_METHODS and "requestState" not in (ctx.params or {})
            if not is_new_call and (refusal := codec.refusal(ctx.params)):
                raise refusal
            _relayed.set(None)
            rebuilt = await call_next(replace(ctx, params=unquoted(ctx.params)))
            own = {key: value for key, value in (_relayed.get() or {}).items() if key not in wire.UNCACHED}
            result: HandlerResult = quoted(codec.restored(rebuilt, own)) if own else rebuilt
            return result
        except errors.HostError as failure:
            raise wire.error(ctx, failure) from None
        finally:
            self.requests_open -= 1

    async def _handshake(self, context: Context, call_next: CallNext) -> HandlerResult:
        can_wait = self._host.fronted and context.method == "initialize"
        with trio.move_on_after(float("inf") if can_wait else _PROBE_WAIT_S):
            await self._catalogue.settle()
        result = await call_next(context)
        assert isinstance(result, dict)
        instructions = self._catalogue.instructions()
        if self._deferral.is_on:
            instructions = f"{instructions}\n\n{self._deferral.instructions()}".strip()
        return result | {"instructions": instructions} if instructions else result

    async def _list(self, kind: ListKind, context: Context, params: types.PaginatedRequestParams) -> Result:
        if params.cursor:
            raise MCPError(types.INVALID_PARAMS, "Invalid cursor: every list has one page")
        await self._catalogue.settle()
        definitions = self._catalogue.definitions(kind)
        if kind == "tools" and self._deferral.is_on:
            definitions = self._deferral.listed(definitions)
        if self._mark:
            fresh = (item for item in definitions if self._mark not in _gateways_passed(item))
            definitions = [item | {"_meta": object_at(item, "_meta") | self._via(item)} for item in fresh]
        return wire.listing(context, "resourceTemplates" if kind == "templates" else kind, definitions)

    async def _call_tool(self, context: Context, params: types.CallToolRequestParams) -> Result:
        host = self._host
        if host.fronted:
            await self._catalogue.settle()
        name, arguments = params.name, params.arguments or {}
        is_indirect = self._deferral.handles(name)
        call, problem = (
            self._deferral.unwrap(name, arguments)
            if is_indirect
            else (Call(host.full_name(name), arguments), None)
        )
        call.server = self._components.view.owner(call.name)

        async def call_tool(call: Call) -> Result:
            if problem:
                raise problem
            result = await self._components.calls.call_tool(call)
            self._catalogue.note_links(call.server, result.content)
            from_hooks = [text_block(text) for text in call.hook_context]
            return result.raw | {"content": result.content + from_hooks} if from_hooks else result.raw

        try:
            return await self._relay(context, call, call_tool)
        except errors.UnknownTool:
            if not is_indirect:
                near = suggestion(name, self._catalogue.tools())
                raise errors.UnknownTool(f"no tool is named {name!r}{near}") from None
            # A protocol error would say that the tool which the client called is missing.
            text = self._deferral.explain_absence(str(arguments.get("name")))
        except errors.HostError as failure:
            if isinstance(failure, errors.ServerError) and failure.code is not None:
                raise
            text = server_notes.explain(failure)
        return wire.result(context, text_result(text, is_error=True).raw, call)

    async def _get_prompt(self, context: Context, params: types.GetPromptRequestParams) -> Result:
        async def get(call: Call) -> Result:
            call.name = (await self._prompt(params.name)).name
            return (await self._components.resources.get_prompt(call)).raw

        return await self._relay(context, Call(params.name, params.arguments or {}), get)

    async def _read_resource(self, context: Context, params: types.ReadResourceRequestParams) -> Result:
        async def read(call: Call) -> Result:
            await self._catalogue.settle()
            server, uri = self._catalogue.locate(context, params.uri)
            call.verdict = self._components.authorizer.denies_server(server) or Verdict(who="client")
            found = await self._components.resources.read_for(call, server, uri)
            contents = [
                part | {"uri": params.uri} if part.get("uri") == uri else part for part in found.contents
            ]
            return found.raw | {"contents": contents}

        return await self._relay(context, Call(params.uri), read)

    async def _complete(self, context: Context, params: types.CompleteRequestParams) -> Result:
        target: Prompt | Resource
        if isinstance(params.ref, types.PromptReference):
            target = await self._prompt(params.ref.name)
        else:
            await self._catalogue.settle()
            target = Resource(*self._catalogue.locate(context, params.ref.uri), "", "", "", {})
        if self._components.authorizer.denies_server(target.server):
            return wire.completion({"values": []})
        chosen = params.context.arguments if params.context else None
        argument = params.argument
        return wire.completion(
            await self._components.resources.complete(target, argument.name, argument.value, chosen)
        )

    async def _prompt(self, name: str) -> Prompt:
        await self._catalogue.settle()
        prompts = self._catalogue.prompts()
        if name not in prompts:
            raise errors.UnknownTool(f"no prompt is named {name!r}{suggestion(name, prompts)}")
        return prompts[name]

    async def _relay(self, context: Context, call: Call, work: Work) -> Result:
        """Serve a request as one logged call, which covers the gateway's own refusals too."""
        params = dict(context.params or {})
        call.method, call.meta = context.method, wire.forwarded_meta(object_at(params, "_meta"))
        call.meta |= self._via(params) if self._mark else {}

        async def convert(call: Call) -> ToolResult:
            if refusal := codec.refusal(params):
                call.failure = "its parameters cannot be passed on exactly"
                raise refusal
            try:
                if self._mark and self._mark in _gateways_passed(params):
                    raise MCPError(types.INVALID_REQUEST, _LOOP)
                return ToolResult(wire.result(context, await work(call), call))
            except MCPError as error:
                call.failure = error.message
                raise

        async def logged(call: Call) -> Result:
            return (await self._components.calls.logged(call, convert)).raw

        result = await self._exchanges.serve(context, call, logged)
        _relayed.set(result)
        return result

    def _via(self, message: Result) -> Result:
        return {_VIA: [*_gateways_passed(message), self._mark]}

    def _schema(self, name: str) -> dict[str, Any] | None:
        tool = self._components.view.find(self._host.full_name(name))
        return tool.input_schema if tool else None


def _gateways_passed(message: Result) -> list[Any]:
    marks = object_at(message, "_meta").get(_VIA)
    return marks if isinstance(marks, list) else []
