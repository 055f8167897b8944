"""The transports. Each is imported when first used, since their libraries are slow to load."""

from mcpledger.actors.transports.base import Transport, Unusable, Wiring
from mcpledger.events.specs import Wire


def make_transport(wire: Wire, wiring: Wiring) -> Transport:
    if wire == "stdio":
        from mcpledger.actors.transports.stdio import StdioTransport

        return StdioTransport(wiring)
    if wire == "http":
        from mcpledger.actors.transports.streamable import StreamableHttpTransport

        return StreamableHttpTransport(wiring)
    raise Unusable(f"the {wiring.spec.transport} transport is not supported", permanent=True)
