"""A model's toolbox, and the commands for resources and prompts, on the reference servers from npm."""

import json
import re
from pathlib import Path

from jsonschema import Draft202012Validator

import mcpledger


async def test_a_conversation_with_the_reference_servers(scratch):
    """Every real schema converts, and search, forms, sampling, mentions and prompts work end to end."""
    servers = {
        "ev": {"command": "mcp-server-everything"},
        "files": {"command": "mcp-server-filesystem", "args": [str(scratch.project)]},
    }
    (scratch.project / "large.txt").write_text("line\n" * 50_000)
    callbacks = {"elicit": lambda _request: {"name": "Ada"}, "sample": lambda _request: "A haiku."}
    async with mcpledger.open_host(servers=servers, allow=["mcp__ev", "mcp__files"], **callbacks) as host:
        await host.wait_ready()
        upfront, box = host.toolbox(search=False), host.toolbox()
        assert upfront.withheld() == {} and len(upfront.definitions()) > 25
        for definition in upfront.definitions():
            Draft202012Validator.check_schema(definition["input_schema"])

        assert "mcp__ev__get-sum" in (await box.call("ToolSearch", {"query": "sum numbers"})).text
        assert (
            "temperature" in (await box.call("mcp__ev__get-structured-content", {"location": "Chicago"})).text
        )
        assert "image" in [block["type"] for block in (await box.call("mcp__ev__get-tiny-image")).content]
        filled = (await box.call("mcp__ev__trigger-elicitation-request")).text
        assert "Name: Ada" in filled and "Favorite Integer: 42" in filled
        assert "A haiku." in (await box.call("mcp__ev__trigger-sampling-request", {"prompt": "Write."})).text
        large = await box.call("mcp__files__read_text_file", {"path": str(scratch.project / "large.txt")})
        assert "too large to show" in large.text and "It begins:\nline\nline\n" in large.text

        (message,) = await box.expand("Explain @ev:demo://resource/dynamic/text/7.")
        assert "Resource 7" in message["content"][-1]["text"]
        (message,) = await box.expand('/mcp__ev__args-prompt "New York"')
        assert "New York" in message["content"][-1]["text"]
        prompt = next(item for item in host.prompts() if item.own_name == "completable-prompt")
        assert await host.complete(prompt, "department", "Eng") == ["Engineering"]


def test_the_commands_for_resources_and_prompts(cli):
    """Each one's main path, binary content, and wrong use."""
    config = "--mcp-config", json.dumps({"mcpServers": {"ev": {"command": "mcp-server-everything"}}})
    listed = {
        item["uri"]: item["template"] for item in json.loads(cli("resources", "--json", *config).stdout)
    }
    assert listed["demo://resource/static/document/features.md"] is False
    assert listed["demo://resource/dynamic/text/{resourceId}"] is True
    assert cli("read", "@ev:demo://resource/dynamic/text/7", *config).stdout.startswith("Resource 7")
    blob = ("read", "ev", "demo://resource/dynamic/blob/1", *config)
    assert Path(re.search(r"saved to (.*)\]", cli(*blob).stderr)[1]).read_text().startswith("Resource 1")
    assert cli(*blob, "--raw").stdout.startswith("Resource 1")
    assert re.search(r"mcp__ev__args-prompt +<city> \[state\]", cli("prompts", *config).stdout)
    assert "Paris, TX" in cli("prompt", "mcp__ev__args-prompt", "state=TX", "Paris", *config).stdout
    assert "city is missing" in cli("prompt", "mcp__ev__args-prompt", *config, status=2).stderr
