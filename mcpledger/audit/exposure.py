"""Which tools were on offer, what their definitions cost, and which of them nobody used."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from msgspec import Struct

from mcpledger.audit.reader import Span, Walk
from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds.model import ToolsLoaded, ToolsOffered
from mcpledger.events.kinds.traffic import CallStarted
from mcpledger.events.specs import ServerState
from mcpledger.events.tokens import estimate_tokens
from mcpledger.store.history import iso_ms
from mcpledger.store.views import OFFERING_STATES, offered_items


class Exposure(Struct, gc=False):
    server: str
    tool: str
    name: str
    first_offered: str
    last_offered: str
    loaded: int  # Conversations in which a model was given its definition.
    calls: int
    tokens: int  # Of its latest definition, estimated.
    deny: str  # If it was never called, the rule that drops it.


@dataclass
class _Offer:
    server: str
    standing: ServerState
    first: int
    last: int


def exposure(walk: Walk) -> list[Exposure]:
    scope = walk.scope
    offers: dict[Hashable, _Offer] = {}  # One for each distinct set of tools, however often it was offered.
    loads: Counter[tuple[str, str]] = Counter()
    calls: Counter[tuple[str, str]] = Counter()

    def add_span(span: Span) -> None:
        standing = span.server_state
        listing = standing.known.listings.get("tools")
        if listing and standing.state in OFFERING_STATES:
            key = (span.server, standing.spec.prefix, listing.pages, frozenset(standing.hidden))
            offer = offers.setdefault(key, _Offer(span.server, standing, span.start, span.end))
            offer.first, offer.last = min(offer.first, span.start), max(offer.last, span.end)

    for _, _, entry in walk.entries(add_span):
        for event in entry.events:
            if type(event) is CallStarted:
                is_allowed = event.method == "tools/call" and event.verdict.allowed
                if is_allowed and scope.covers(entry.server, entry.time):
                    calls[entry.server, event.name] += 1
            elif (type(event) is ToolsOffered or type(event) is ToolsLoaded) and scope.covers(
                entry.server, entry.time
            ):
                names = event.loaded if isinstance(event, ToolsOffered) else event.tools
                loads.update((entry.server, name) for name in names)

    used_servers = {server for server, _ in calls}
    rows: dict[tuple[str, str], Exposure] = {}
    for offer in sorted(offers.values(), key=lambda offer: offer.last):
        server, first, last = offer.server, iso_ms(offer.first), iso_ms(offer.last)
        try:
            items = offered_items(offer.standing, "tools", walk.log.page)
        except LogUnavailable as error:
            walk.damage = walk.damage or error
            continue
        for name, item in items.items():
            key, called = (server, name), calls[server, item.name]
            rule = name if server in used_servers else offer.standing.spec.prefix.removesuffix("__") or name
            since = min(first, rows[key].first_offered) if key in rows else first
            tokens, deny = estimate_tokens(bytes(item.definition)), "" if called else rule
            rows[key] = Exposure(server, item.name, name, since, last, loads[key], called, tokens, deny)
    return [row for _, row in sorted(rows.items()) if scope.covers_tool(row.tool, row.name)]
