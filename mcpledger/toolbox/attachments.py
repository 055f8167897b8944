"""What a user typed, as the turns of a conversation: a prompt is run, and resources are attached."""

from typing import TYPE_CHECKING

from mcpledger.events import errors
from mcpledger.events.specs import Verdict
from mcpledger.host.call import Call
from mcpledger.toolbox import user_input
from mcpledger.toolbox.formats import Json
from mcpledger.tools.content import blocks_in
from mcpledger.tools.values import marked, text_block

if TYPE_CHECKING:
    from mcpledger.host.components import Components

Turn = tuple[str, list[Json]]  # A role, and its blocks.


async def turns_for(host: "Components", text: str) -> list[Turn]:
    if found := user_input.command(text):
        return await _run_prompt(host, *found)
    return [("user", [text_block(text), *await _attachments(host, text)])]


async def _run_prompt(host: "Components", name: str, words: list[str]) -> list[Turn]:
    prompt = await host.resources.find_prompt(name)
    verdict = host.authorizer.denies_server(prompt.server) or Verdict()
    result = await host.resources.get_prompt(Call(name, user_input.bind(prompt, words), verdict=verdict))
    turns = []
    for message in result.messages:
        if blocks := await host.catalog.fit(blocks_in(message), prompt.server, name):
            # Model APIs take images only from the user.
            is_text = all(block["type"] == "text" for block in blocks)
            turns.append(("assistant" if message.get("role") == "assistant" and is_text else "user", blocks))
    if not turns:
        raise errors.ServerError(f"the prompt {prompt.own_name} is empty", server=prompt.server)
    return turns


async def _attachments(host: "Components", text: str) -> list[Json]:
    blocks = []
    listed = {(one.server, one.uri) for one in host.resources.listed("resources")} if "@" in text else set()
    for server, uri in user_input.mentions(text, host.runtime.servers, listed):
        call = Call(uri, verdict=host.authorizer.denies_server(server) or Verdict())
        try:
            parts = blocks_in(await host.resources.read(server, call))
        except errors.HostError as error:
            parts = [text_block(f"It could not be read: {error}")]
        blocks += marked(
            "attachment", {"server": server, "uri": uri}, await host.catalog.fit(parts, server, uri)
        )
    return blocks
