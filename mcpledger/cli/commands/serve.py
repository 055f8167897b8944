"""`serve`: the host as an MCP server."""

import importlib
import json
import logging
import sys
from functools import partial
from io import BufferedReader
from typing import Annotated

import typer

from mcpledger.cli import completion, flags, output
from mcpledger.cli.runner import WarningPrinter, on_host
from mcpledger.config.options import several
from mcpledger.events.errors import ConfigError
from mcpledger.gateway.host import GatewayHost
from mcpledger.gateway.listener import Listener, listen, take_token
from mcpledger.gateway.recursion import Identity
from mcpledger.gateway.stdin import may_have_roots, open_stdin
from mcpledger.host.options import HostOptions
from mcpledger.host.runtime import Runtime
from mcpledger.store.clock import off_loop

_WRAPPED = "server"  # The name of a server that is given after `--` without `--server`.
_HEALTHY_STATES = ("idle", "pending", "connected", "disabled", "closed")


def serve(
    options: HostOptions,
    target: Annotated[
        list[str] | None,
        typer.Argument(help="Front a server that has no entry: its URL, or -- and its command."),
    ] = None,
    server: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Front only this server, under its own tool names.",
            autocompletion=completion.servers,
        ),
    ] = None,
    inherit_env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A variable with a credential that the command after -- needs."),
    ] = None,
    http: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Listen for HTTP, by default on loopback.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A further name that HTTP clients may use.")
    ] = None,
    print_token: Annotated[
        bool, typer.Option("--print-token", help="Print the bearer token that HTTP clients need, and stop.")
    ] = False,
    search: Annotated[
        bool, typer.Option("--search", help="List a tool that finds the others, and one that calls them.")
    ] = False,
    embed: Annotated[
        bool, typer.Option("--embed", help="As --search, by meaning too. It needs the extra `search`.")
    ] = False,
    embed_model: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="As --embed, with the ONNX model in this folder.")
    ] = None,
    capture_full: flags.Capture = False,
) -> None:
    """Offer all servers' tools, resources and prompts to an MCP client, over stdio or HTTP.

    Example: mcpledger serve --server db

    Example: mcpledger serve -- npx -y @modelcontextprotocol/server-memory
    """
    if print_token:
        print(take_token())
        return
    if allow_host and http is None:
        raise ConfigError("--allow-host needs --http")
    if inherit_env and not target:
        raise ConfigError('--inherit-env needs a command after --. In an entry, write "inheritEnv"')
    if target:
        server = server or _WRAPPED
        wrapped = json.dumps({"mcpServers": {server: _entry(target, inherit_env or [])}})
        options["mcp_config"] = [*several(options["mcp_config"]), wrapped]
    options.update({"connect": True, "capture": "full" if capture_full else "facts"})
    options["embed"] = embed_model or embed
    listener = None if http is None else listen(http, allow_host or ())
    arguments = sys.argv[sys.argv.index("serve") + 1 :]
    identity = Identity(arguments, listener.address, listener.names) if listener else Identity(arguments)
    logging.getLogger().addHandler(WarningPrinter(logging.WARNING))
    source = listener or open_stdin()
    passes_roots = not isinstance(source, Listener) and may_have_roots(source)
    defers = search or bool(options["embed"])
    gateway_host = GatewayHost(identity, server, passes_roots=passes_roots, defers=defers)
    on_host(options, lambda _host: _serve(source, gateway_host), gateway_host.open)


def _entry(target: list[str], inherit_env: list[str]) -> dict[str, object]:
    if len(target) == 1 and target[0].startswith(("http://", "https://")):
        return {"type": "http", "url": target[0]}
    return {"command": target[0], "args": target[1:], "inheritEnv": inherit_env}


async def _serve(source: Listener | BufferedReader, host: GatewayHost) -> None:
    runtime = host.components.runtime
    runtime.spawn(_report_failures, runtime)
    await off_loop(partial(importlib.import_module, "mcp"))  # The servers start meanwhile.
    from mcpledger.gateway.server import Gateway

    gateway = Gateway(host)
    if not isinstance(source, Listener):
        from mcpledger.gateway.stdio import serve_stdio

        if sys.stdin.isatty():
            output.say(
                "Waiting for an MCP client on standard input. --http PORT listens instead.", stderr=True
            )
        await serve_stdio(gateway, source)
    else:
        from mcpledger.gateway.http import serve_http

        if not source.is_loopback:
            output.warn("the token and all calls cross the network unencrypted; put a TLS proxy in front")
        print(source.url, flush=True)
        await serve_http(gateway, source, runtime.limits.message_bytes_max)


async def _report_failures(runtime: Runtime) -> None:
    """Write each server's failure to stderr, which clients keep in their own logs."""
    reported: set[str] = set()
    while True:
        lines = {
            f"{name} is {server.state}: {server.reason}{server.fix and f'. To fix: {server.fix}'}"
            for name, server in runtime.servers.items()
            if server.state not in _HEALTHY_STATES
        }
        for line in sorted(lines - reported):
            output.warn(line)
        reported = lines
        await runtime.journal.changed.park()
