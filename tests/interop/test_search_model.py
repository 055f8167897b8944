"""Search by meaning with the real model, which is downloaded once into the interop folder."""

import json
import os
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters

import mcpledger
from mcpledger.toolbox.onnx_model import OnnxModel
from tests.support import events

# The hub's client reads its settings on import, so each use of it gets a process.
HUB_SETTINGS = {name: value for name, value in os.environ.items() if name.startswith(("HF_", "SSL_CERT_"))}
SEARCH = """
import mcpledger.sync
def create_directory(path: str): "Create a directory."
with mcpledger.sync.open_host(functions=[create_directory], embed=True) as host:
    host.wait_ready()
    print([tool.name for query in ("folder", "directory") for tool in host.search(query)])
"""
DOWNLOAD = "from mcpledger.toolbox.onnx_model import model_files; print(model_files(None)[1].parent)"


def run(program, cache, **variables):
    hub = HUB_SETTINGS | {"HF_HUB_CACHE": str(cache), "HF_HUB_DISABLE_TELEMETRY": "1"} | variables
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | hub, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def folder(interop_dir):
    return run(DOWNLOAD, interop_dir / "models").stdout.strip()


def test_the_hub_model_works_offline_once_it_is_cached(folder, interop_dir, tmp_path):
    """Without it, the warning says what to do, and keywords still answer."""
    assert run(SEARCH, interop_dir / "models", HF_HUB_OFFLINE="1").stdout.count("create_directory") == 2
    missing = run(SEARCH, tmp_path, HF_HUB_OFFLINE="1")
    assert missing.stdout.count("create_directory") == 1
    assert "could not be downloaded from huggingface.co" in missing.stderr and "To fix" in missing.stderr


async def test_meaning_finds_real_tools_and_a_later_run_embeds_none(folder, tmp_path, monkeypatch):
    """A query that nothing fits finds nothing."""
    servers = {
        "files": {"command": "mcp-server-filesystem", "args": [str(tmp_path)]},
        "memory": {"command": "mcp-server-memory"},
    }
    embedded, embed_one = [], OnnxModel._embed_one
    monkeypatch.setattr(
        OnnxModel, "_embed_one", lambda self, text: embedded.append(text) or embed_one(self, text)
    )
    for _ in range(2):
        embedded.clear()
        async with mcpledger.open_host(servers=servers, embed=folder) as host:
            await host.wait_ready()
            assert (await host.search("make a folder"))[0].own_name == "create_directory"
            assert await host.search("create a spotify playlist") == []
    assert embedded == ["make a folder", "create a spotify playlist"]


@pytest.mark.parametrize("flag", ["--embed", "--embed-model"])
async def test_a_gateway_searches_by_meaning(flag, folder, interop_dir, tmp_path):
    """The query shares no word with the tool. With `--embed-model`, the hub's cache is empty."""
    flags, cache = ([flag], interop_dir / "models") if flag == "--embed" else ([flag, folder], tmp_path)
    command = ["-m", "mcpledger", "serve", *flags, "--", "mcp-server-filesystem", str(tmp_path)]
    environment = os.environ | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
    async with Client(StdioServerParameters(command=sys.executable, args=command, env=environment)) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["ToolSearch", "CallMcpTool"]
        found = await client.call_tool("ToolSearch", {"query": "make a folder", "max_results": 1})
        _, definition = found.content[0].text.splitlines()
        call = {"name": json.loads(definition)["name"], "arguments": {"path": str(tmp_path / "made")}}
        assert not (await client.call_tool("CallMcpTool", call)).is_error
    assert (tmp_path / "made").is_dir()


async def test_a_damaged_model_is_reported(tmp_path):
    """The host stays up."""
    for name in ("model.onnx", "tokenizer.json"):
        (tmp_path / name).write_text("damaged")
    async with mcpledger.open_host(embed=tmp_path) as host:
        assert await host.search("anything") == []
        assert f"the model in {tmp_path} cannot be loaded" in events(host, "config-warning")[0].reason
