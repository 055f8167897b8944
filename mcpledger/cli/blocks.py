"""The content of a result, for a person."""

from collections.abc import Iterable
from typing import Any

from mcpledger.actors.codec.facts import object_at, text_at
from mcpledger.cli import output
from mcpledger.config.locations import Locations
from mcpledger.events.tokens import estimate_tokens
from mcpledger.toolbox import outputs


def show_blocks(blocks: Iterable[dict[str, Any]]) -> None:
    """Text is printed whole. Binary parts are saved, and their paths go to stderr."""
    saved, tokens = outputs.SavedOutputs(Locations.from_environment().state), 0
    for block in blocks:
        if outputs.is_binary(block):
            output.say(saved.describe_saved(block), stderr=True)
        elif text := text_at(object_at(block, "resource"), "text") or outputs.text_of(block):
            output.say(text.removesuffix("\n"))
            tokens += estimate_tokens(text)
    if tokens > outputs.WARNING_TOKENS:
        output.warn(f"this output would take about {tokens:,} tokens of a model's context")
