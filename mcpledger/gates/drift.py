"""Tool definitions are pinned when first seen. This finds what differs from the pins, and shows how."""

import difflib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import structs

from mcpledger.config.documents import storable
from mcpledger.events.kinds.gates import EntryDecided, SavedDecision, ToolDrifted, ToolsPinned
from mcpledger.events.pages import Item
from mcpledger.events.specs import Verdict
from mcpledger.gates.approval import command_for
from mcpledger.gates.summaries import visible
from mcpledger.store.decisions import Decisions

_DEFINITION_BYTES_MAX = 64 * 1024  # The decisions log is never pruned, so larger ones keep only their hash.
_DIFF_CHARS_MAX = 4_000
_DIFF_LINES_MAX = 2_000


def compare(
    server: str, tools: Mapping[str, Item], decisions: Decisions, *, hold: bool
) -> list[SavedDecision]:
    """What a listing adds to the decisions: pins for new tools, and each change that is not yet known."""
    pins, drifts = decisions.pins.get(server, {}), decisions.drifts.get(server, {})
    found: list[SavedDecision] = []
    if new := [item for item in tools.values() if item.name not in pins]:
        hashes, definitions = {one.name: one.hash for one in new}, {one.name: _kept(one) for one in new}
        found.append(ToolsPinned(hashes=hashes, definitions=definitions))
    for name in sorted(tools.keys() & pins.keys()):
        item, pin = tools[name], pins[name]
        last = drifts.get(name, pin)
        if item.hash != last.hash:
            is_back = item.hash == pin.hash
            found.append(
                ToolDrifted(
                    tool=name,
                    pinned=pin.hash,
                    hash=item.hash,
                    diff=diff((last if is_back else pin).definition, _kept(item)),
                    held=hold and not is_back,
                    definition="" if is_back else _kept(item),
                )
            )
    return found


def acceptance(drifts: Mapping[str, ToolDrifted]) -> ToolsPinned:
    """Approves exactly the changes that were seen, and not whatever the server offers next."""
    return ToolsPinned(
        hashes={tool: drift.hash for tool, drift in drifts.items()},
        definitions={tool: drift.definition for tool, drift in drifts.items()},
        approved=True,
    )


def held(server: str, tool: str, digest: str, decisions: Decisions) -> Verdict | None:
    pin = decisions.pins.get(server, {}).get(tool)
    if pin is None or pin.hash == digest:
        return None
    reason = "its definition has changed since it was pinned"
    return Verdict(False, "permission", "mcpToolDrift", reason=reason, fix=command_for("approve", server))


def for_run_log(decision: SavedDecision) -> SavedDecision:
    """Without what only the decisions log needs."""
    match decision:
        case EntryDecided():
            return structs.replace(decision, entry="")
        case ToolsPinned():
            return structs.replace(decision, definitions={})
        case ToolDrifted():
            return structs.replace(decision, definition="")
    return decision


def diff(old: str, new: str) -> str:
    """A line for each value that left (-) or came (+), under its path in the definition."""
    if not old or not new:
        return "+ (the definition is too large to compare)"
    before, after = (list(_lines(json.loads(text), ""))[:_DIFF_LINES_MAX] for text in (old, new))
    changes = list(difflib.unified_diff(before, after, n=0, lineterm=""))[2:]
    text = "\n".join(f"{line[0]} {line[1:]}" for line in changes if not line.startswith("@@"))
    text = storable(text) or "+ (a change that does not show here: in a secret, in order, or far down)"
    return text if len(text) <= _DIFF_CHARS_MAX else _shortened(text)


def _shortened(text: str) -> str:
    """Each line gives up its middle, so that a long old value cannot push the new one out of sight."""
    lines = text.split("\n")
    half = max(_DIFF_CHARS_MAX // len(lines), 200) // 2
    cut = [line if len(line) <= 2 * half else f"{line[:half]} [...] {line[-half:]}" for line in lines]
    shown = _DIFF_CHARS_MAX // (2 * half)
    return "\n".join(cut[:shown] + [f"+ (and {len(cut) - shown} more lines)"] * (len(cut) > shown))


def _kept(item: Item) -> str:
    return (
        bytes(item.definition).decode(errors="replace")
        if len(item.definition) <= _DEFINITION_BYTES_MAX
        else ""
    )


def _lines(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for key in sorted(value):
            yield from _lines(value[key], f"{path}.{key}" if path else key)
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _lines(item, f"{path}[{index}]")
    else:
        for line in value.split("\n") if isinstance(value, str) else [json.dumps(value, ensure_ascii=False)]:
            yield visible(f"{path}: {line}")
