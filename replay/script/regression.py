"""Writes a script as the source of a regression test."""

import re
from dataclasses import replace
from textwrap import shorten

from msgspec.structs import asdict
from msgspec.structs import replace as changed

from mcpledger.events import inputs
from mcpledger.events.kinds import tag_of
from mcpledger.events.kinds.lifecycle import Faulted
from mcpledger.events.limits import Limits
from mcpledger.events.records import encode
from mcpledger.events.specs import Verdict
from mcpledger.replay import describe
from mcpledger.replay.failures import failing
from mcpledger.replay.script.literals import fields_of, item_fields
from mcpledger.replay.script.moves import Script
from mcpledger.replay.shrinker import Goal
from mcpledger.store.base import pages_named

_DRIFT_MS = 1_000
_WIDTH = 100


def regression_test(script: Script, goal: Goal, check: str = "") -> tuple[str, bool]:
    """Return the source, and whether it fails until the host is fixed. All recorded text is escaped."""
    script = _plainer(script, goal)
    played = list(script.play())
    last = played[-1][1]
    found = failing(last.input, last.events) or last.events
    is_host_bug = bool(check) or any(isinstance(event, Faulted) for event in found)
    lines = ["from mcpledger.testing import Recording", "", "INPUTS = ["]
    clock = None
    for move, step in played:
        if not move.observed:
            outcome = ", ".join(map(tag_of, step.events))
            comment = describe.describe_input(step.input, move.about) + (outcome and f" -> {outcome}")
            offset = move.time - move.mono
            has_jumped = clock is None or abs(offset - clock) >= _DRIFT_MS
            clock = offset if has_jumped else clock
            fields = fields_of(move) | ({"clock": offset} if has_jumped else {})
            lines += [
                f"    # {shorten(ascii(comment)[1:-1], _WIDTH - 6)}",
                f"    {_literal(fields, '    ')},",
            ]
    lines += ["]", f"LISTINGS = {_literal(_listings(script, goal), '')}"]
    defaults = asdict(Limits())
    limits = {name: value for name, value in asdict(script.limits).items() if value != defaults[name]}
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


def _plainer(script: Script, goal: Goal) -> Script:
    """Remove the details that the failure does not depend on."""
    for simplify in (_bare_handshake, _no_memory, _bare_entry, _bare_verdict):
        moves = [move._replace(input=simplify(move.input)) for move in script.moves]
        script = replace(script, moves=goal(replace(script, moves=moves)) or script.moves)
    return script


def _bare_handshake(incoming: inputs.Input) -> inputs.Input:
    if not isinstance(incoming, inputs.Reply) or incoming.handshake is None:
        return incoming
    tools = tuple(name for name in incoming.handshake.capabilities if name.startswith("tools"))
    return changed(
        incoming,
        handshake=inputs.Handshake(incoming.handshake.revisions, tools, session=incoming.handshake.session),
    )


def _no_memory(incoming: inputs.Input) -> inputs.Input:
    if not isinstance(incoming, inputs.Configure):
        return incoming
    return changed(incoming, memory=changed(incoming.memory, instructions="", listings={}))


def _bare_entry(incoming: inputs.Input) -> inputs.Input:
    """Reduce the server's entry, so that the test does not show its author's paths."""
    if not isinstance(incoming, inputs.Configure):
        return incoming
    spec = changed(incoming.spec, scope="", file="", command="", args=(), env={}, url="", headers={})
    return changed(incoming, spec=spec, seed=0)


def _bare_verdict(incoming: inputs.Input) -> inputs.Input:
    is_allowed = isinstance(incoming, inputs.StartCall | inputs.Configure) and incoming.verdict.allowed
    return changed(incoming, verdict=Verdict()) if is_allowed else incoming


def _listings(script: Script, goal: Goal) -> dict[str, list[dict[str, str]]]:
    """Return the listings, with only the tools that are called if the failure needs no others."""
    called = {move.input.name for move in script.moves if isinstance(move.input, inputs.StartCall)}
    named = pages_named(encode([move.input for move in script.moves]))
    whole = {digest: script.pages(digest) for digest in named}
    few = {digest: tuple(item for item in page if item.name in called) for digest, page in whole.items()}
    is_enough = goal(replace(script, pages=few.__getitem__)) is not None
    return {
        digest: [item_fields(item) for item in page] for digest, page in (few if is_enough else whole).items()
    }


def _literal(value: object, indent: str) -> str:
    """Format a value on one line if it fits, and otherwise on as few lines as possible."""
    if len(indent) + len(ascii(value)) <= _WIDTH or not isinstance(value, dict):
        return ascii(value)
    inner, lines = indent + "    ", [""]
    for key, member in value.items():
        text = f"{key!a}: {_literal(member, inner)},"
        if lines[-1] and ("\n" in lines[-1] + text or len(inner + lines[-1] + text) >= _WIDTH):
            lines.append("")
        lines[-1] = f"{lines[-1]} {text}".lstrip()
    return "{\n" + "".join(f"{inner}{line}\n" for line in lines) + indent + "}"
