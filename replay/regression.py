"""A script as plain Python values, and as the source of a test."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from mcpledger.events import inputs
from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds import tag_of
from mcpledger.events.kinds.lifecycle import Faulted
from mcpledger.events.limits import Limits
from mcpledger.events.pages import Item, Page
from mcpledger.events.records import encode
from mcpledger.events.specs import ServerSpec
from mcpledger.replay import wording
from mcpledger.replay.bundle import pages_named
from mcpledger.replay.failures import failing
from mcpledger.replay.script import Move, Script
from mcpledger.replay.shrinking import Goal

Fields = Mapping[str, Any]

# A written input may leave these out. The machine decides nothing by a body's digest.
_IMPLIED: dict[str, Any] = {"attempt": 0, "round": 0, "request": 0, "body": [0, ""], "params": [0, ""]}
_ANY_SPEC = {"transport": ""}  # An opening's is filled in when it is played.
_DRIFT_MS = 1_000
_WIDTH = 100


def script_from(
    server: str,
    written: Iterable[Fields],
    listings: Mapping[str, Sequence[Fields]],
    limits: Mapping[str, int],
) -> Script:
    """Raises `ValueError`, which names the input that is wrong."""
    moves: list[Move] = []
    at = clock = 0
    for number, fields in enumerate(written, 1):
        at, clock = fields.get("at", at), fields.get("clock", clock)
        implied = _IMPLIED | ({"spec": _ANY_SPEC} if fields.get("type") == "begin" else {})
        if "to" not in fields:
            implied["request"] = None if fields.get("type") not in ("accepted", "broken") else 0
        try:
            given = msgspec.json.decode(encode(implied | dict(fields)), type=inputs.AnyInput)
        except msgspec.ValidationError as error:
            raise ValueError(f"input {number}: {error}") from None
        if unknown := fields.keys() - {"type", "at", "clock", "to", *given.__struct_encode_fields__}:
            raise ValueError(f"input {number}: {tag_of(given)} has no field `{min(unknown)}`")
        moves.append(Move(clock + at, at, given, fields.get("to", "")))
    pages = {digest: tuple(map(_item_from, items)) for digest, items in listings.items()}
    return Script(server, Limits(**limits), pages.__getitem__, moves)


def regression_test(script: Script, goal: Goal, check: str = "") -> tuple[str, bool]:
    """Its source, and whether it fails until the host is mended. All recorded text goes through `ascii`."""
    played = list(script.play())
    last = played[-1][1]
    found = failing(last.input, last.events) or last.events
    is_host_bug = bool(check) or any(isinstance(event, Faulted) for event in found)
    lines = ["from mcpledger.testing import Recording", "", "INPUTS = ["]
    clock = None
    for move, step in played:
        if not move.observed:
            outcome = ", ".join(map(tag_of, step.events))
            comment = wording.describe_input(step.input, move.about) + (outcome and f" -> {outcome}")
            offset = move.time - move.mono
            has_jumped = clock is None or abs(offset - clock) >= _DRIFT_MS
            clock = offset if has_jumped else clock
            fields = _written(move) | ({"clock": offset} if has_jumped else {})
            lines += [f"    # {ascii(comment)[1:-1][: _WIDTH - 6]}", f"    {_literal(fields, '    ')},"]
    lines += ["]", f"LISTINGS = {_literal(_listings(script, goal), '')}"]
    defaults = msgspec.structs.asdict(Limits())
    limits = {
        name: value
        for name, value in msgspec.structs.asdict(script.limits).items()
        if value != defaults[name]
    }
    name = re.sub(
        r"[^a-z0-9]+", "_", f"{script.server} {check or (tag_of(found[0]) if found else 'replay')}".lower()
    )
    arguments = f"{script.server!a}, INPUTS, listings=LISTINGS" + (f", limits={limits!a}" if limits else "")
    lines += ["", "", f"def test_{name.strip('_')}():", f"    recording = Recording.from_inputs({arguments})"]
    if is_host_bug:
        lines.append("    recording.check()")
    else:
        expected = [(tag_of(event), getattr(event, "reason", None)) for event in last.events]
        lines += [
            "    *_, last = recording.steps()",
            "    # This is what the host decides today. If it should decide otherwise, say so here.",
            f"    assert last.state == {last.state!a}",
            "    assert [(event.type, event.data.get('reason')) for event in last.events] == [",
            *(f"        {pair!a}," for pair in expected),
            "    ]",
        ]
    return "\n".join(lines) + "\n", is_host_bug


def _written(move: Move) -> dict[str, Any]:
    given = move.input
    if isinstance(given, inputs.Begin):
        given = inputs.Begin(given.attempt, ServerSpec(""))
    fields: dict[str, Any] = msgspec.json.decode(encode(given))
    for unread in ("pid", "started"):
        fields.pop(unread, None)
    if "body" in fields and not fields.get("ttl_ms"):
        del fields["body"]
    if fields.get("method") != "resources/read":
        fields.pop("params", None)
    stated = {key: value for key, value in fields.items() if value not in (_IMPLIED.get(key, _ANY_SPEC), {})}
    return {"at": move.mono, "type": fields["type"]} | ({"to": move.about} if move.about else {}) | stated


def _listings(script: Script, goal: Goal) -> dict[str, list[dict[str, str]]]:
    """Only the tools that are called, if that is enough."""
    called = {move.input.name for move in script.moves if isinstance(move.input, inputs.Call)}
    whole: dict[str, Page] = {}
    for digest in (digest for move in script.moves for digest in pages_named(encode(move.input))):
        try:
            whole[digest] = script.pages(digest)
        except LogUnavailable:
            continue
    few = {digest: tuple(item for item in page if item.name in called) for digest, page in whole.items()}
    is_enough = goal(replace(script, pages=few.__getitem__)) is not None
    fields = ("name", "hash", "flaw", "header_flaw")
    return {
        digest: [{name: getattr(item, name) for name in fields if getattr(item, name)} for item in page]
        for digest, page in (few if is_enough else whole).items()
    }


def _item_from(fields: Fields) -> Item:
    definition = msgspec.Raw(encode({"name": fields["name"], "inputSchema": {"type": "object"}}))
    return Item(
        fields["name"],
        fields.get("hash", ""),
        definition,
        fields.get("flaw", ""),
        fields.get("header_flaw", ""),
    )


def _literal(value: object, indent: str) -> str:
    """On one line if it fits. Otherwise its members fill as few lines as they can."""
    if len(indent) + len(ascii(value)) <= _WIDTH or not isinstance(value, dict):
        return ascii(value)
    inner, lines = indent + "    ", [""]
    for key, member in value.items():
        text = f"{key!a}: {_literal(member, inner)},"
        if lines[-1] and ("\n" in lines[-1] + text or len(inner + lines[-1] + text) >= _WIDTH):
            lines.append("")
        lines[-1] = f"{lines[-1]} {text}".lstrip()
    return "{\n" + "".join(f"{inner}{line}\n" for line in lines) + indent + "}"
