"""The Python in the README and in the guides to embedding and hooks."""

import json
import re
from pathlib import Path

import pytest

from tests.support import FaultyServer
from tests.test_examples import model_api

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs"
LISTED = f"{[f'mcp__notes__{name}' for name in ('add_tool', 'count', 'echo', 'environment', 'sleep')]}\n"


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("embedding.md", 'The tool said 42.\n{"euros":9.0}\n'),
        ("hooks.md", "Ada, [card]\n"),
        ("../README.md", LISTED + "hello\n"),
    ],
)
def test_the_examples_run(scratch, monkeypatch, capsys, page, printed):
    """As they are written, with a stand-in for the model."""
    with FaultyServer() as server, model_api() as url:
        (scratch.claude / ".claude.json").write_text(json.dumps({"mcpServers": {"notes": server.entry}}))
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
        for code in re.findall(r"(?s)```python\n(.*?)```", (DOCS / page).read_text()):
            exec(code, {"__name__": "__main__"})
    assert capsys.readouterr().out == printed
