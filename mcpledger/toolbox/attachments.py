"""What a user typed, as the turns of a conversation: a prompt is run, and resources are attached."""

from mcpledger.events import errors
from mcpledger.events.specs import Verdict
from mcpledger.host.calling import Invocation
from mcpledger.host.offering import Offering
from mcpledger.toolbox import user_input
from mcpledger.toolbox.formats import Json
from mcpledger.tools.content import blocks_in
from mcpledger.tools.values import marked, text_block

Turn = tuple[str, list[Json]]  # A role, and its blocks.


async def turns_for(host: Offering, text: str) -> list[Turn]:
    if found := user_input.command(text):
        return await _run_prompt(host, *found)
    return [("user", [text_block(text), *await _attachments(host, text)])]


async def _run_prompt(host: Offering, name: str, words: list[str]) -> list[Turn]:
    prompt = await host._find_prompt(name)
    if barred := host._bars(prompt.server):
        raise errors.PermissionDenied(f"{prompt.own_name}: {barred.reason}", server=prompt.server)
    result = await host.get_prompt(name, user_input.bind(prompt, words))
    turns = []
    for message in result.messages:
        if blocks := await host._fit(blocks_in(message), prompt.server, name):
            # Model APIs take images only from the user.
            is_text = all(block["type"] == "text" for block in blocks)
            turns.append(("assistant" if message.get("role") == "assistant" and is_text else "user", blocks))
    if not turns:
        raise errors.ServerError(f"the prompt {prompt.own_name} is empty", server=prompt.server)
    return turns


async def _attachments(host: Offering, text: str) -> list[Json]:
    blocks = []
    listed = {(one.server, one.uri) for one in host.resources()} if "@" in text else set()
    for server, uri in user_input.mentions(text, host._standings, listed):
        try:
            parts = blocks_in(await host._read(server, Invocation(uri, {}), host._bars(server) or Verdict()))
        except errors.HostError as error:
            parts = [text_block(f"It could not be read: {error}")]
        blocks += marked("attachment", {"server": server, "uri": uri}, await host._fit(parts, server, uri))
    return blocks
