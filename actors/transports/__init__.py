"""The transports. Each is imported when first used, since their libraries are slow to load."""

from functools import partial

from mcpledger.actors.transports.base import Transport, Wiring
from mcpledger.actors.transports.channel import ChannelTransport
from mcpledger.events.specs import Wire


def make_transport(wire: Wire, wiring: Wiring) -> Transport:
    """Make the transport for an entry. That of an `sdk` entry is made by the host's bridge instead."""
    if wire == "stdio":
        from mcpledger.actors.transports.stdio import StdioTransport

        return StdioTransport(wiring)
    if wire == "http":
        from mcpledger.actors.transports.streamable import StreamableHttpTransport

        return StreamableHttpTransport(wiring)
    if wire == "sse":
        from mcpledger.actors.transports.sse import SseTransport

        return SseTransport(wiring)
    if wire == "ws":
        from mcpledger.actors.transports.websocket import WebSocketTransport

        return WebSocketTransport(wiring)
    if wiring.spec.transport == "in-process":
        from mcpledger.actors.transports.inprocess import serve_in_memory

        return ChannelTransport(wiring, partial(serve_in_memory, wiring.endpoint.peer))
    return ChannelTransport(wiring, wiring.endpoint.peer)
