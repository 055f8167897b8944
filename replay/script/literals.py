"""Moves as plain Python values, which a person can read and write in a test."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from mcpledger.events import inputs
from mcpledger.events.kinds import tag_of
from mcpledger.events.limits import Limits
from mcpledger.events.pages import Item, content_digest, encode_page
from mcpledger.events.records import ANY_INPUT, encode
from mcpledger.events.specs import ServerSpec
from mcpledger.replay.script.moves import Move, Script

Fields = Mapping[str, Any]

# A written input may leave these out. The machine decides nothing by a body's digest.
_IMPLIED: dict[str, Any] = {"attempt": 0, "round": 0, "request": 0, "body": [0, ""], "params": [0, ""]}
_ERRORS = ("flaw", "header_flaw")  # As the log names them.
_ANY_SPEC = {"transport": ""}  # An opening's is filled in when it is played.


def script_from(
    server: str,
    written: Iterable[Fields],
    listings: Mapping[str, Sequence[Fields]],
    limits: Mapping[str, int],
) -> Script:
    """Build a script from written inputs. Raises `ValueError`, which names the input that is wrong."""
    moves: list[Move] = []
    at = clock = 0
    pages = {name: tuple(map(_item_from, items)) for name, items in listings.items()}
    digests = {name: content_digest(encode_page(page)) for name, page in pages.items()}
    for number, fields in enumerate(written, 1):
        at, clock = fields.get("at", at), fields.get("clock", clock)
        implied = _IMPLIED | ({"spec": _ANY_SPEC} if fields.get("type") == "begin" else {})
        if "to" not in fields:
            implied["request"] = None if fields.get("type") not in ("accepted", "broken") else 0
        try:
            stated = msgspec.json.decode(encode(implied | dict(fields)), type=ANY_INPUT)
            incoming = _with_digests(stated, digests)
        except KeyError as error:
            raise ValueError(f"input {number}: there is no listing named {error}") from None
        except msgspec.ValidationError as error:
            raise ValueError(f"input {number}: {error}") from None
        if unknown := fields.keys() - {"type", "at", "clock", "to", *incoming.__struct_encode_fields__}:
            raise ValueError(f"input {number}: {tag_of(incoming)} has no field `{min(unknown)}`")
        moves.append(Move(clock + at, at, incoming, fields.get("to", "")))
    stored = {digests[name]: page for name, page in pages.items()}
    return Script(server, Limits(**limits), stored.__getitem__, moves)


def fields_of(move: Move) -> dict[str, Any]:
    incoming = move.input
    if isinstance(incoming, inputs.Begin):
        incoming = inputs.Begin(incoming.attempt, ServerSpec(""))
    fields: dict[str, Any] = msgspec.json.decode(encode(incoming))
    for unread in ("pid", "started"):
        fields.pop(unread, None)
    if "body" in fields and not fields.get("ttl_ms"):
        del fields["body"]
    if fields.get("method") != "resources/read":
        fields.pop("params", None)
    stated = {key: value for key, value in fields.items() if value not in (_IMPLIED.get(key, _ANY_SPEC), {})}
    return {"at": move.mono, "type": fields["type"]} | ({"to": move.about} if move.about else {}) | stated


def item_fields(item: Item) -> dict[str, str]:
    fields = zip(
        ("name", "hash", *_ERRORS), (item.name, item.hash, item.error, item.header_error), strict=True
    )
    return {key: value for key, value in fields if value}


def _with_digests(incoming: inputs.Input, digests: Mapping[str, str]) -> inputs.Input:
    """Replace the names of written listings with the digests under which a log keeps them."""
    if isinstance(incoming, inputs.Reply) and incoming.page:
        return replace(incoming, page=digests[incoming.page])
    if isinstance(incoming, inputs.Configure):
        listings = {
            kind: replace(listing, pages=tuple(digests[page] for page in listing.pages))
            for kind, listing in incoming.memory.listings.items()
        }
        return replace(incoming, memory=replace(incoming.memory, listings=listings))
    return incoming


def _item_from(fields: Fields) -> Item:
    definition = msgspec.Raw(encode({"name": fields["name"], "inputSchema": {"type": "object"}}))
    return Item(fields["name"], fields.get("hash", ""), definition, *(fields.get(key, "") for key in _ERRORS))
