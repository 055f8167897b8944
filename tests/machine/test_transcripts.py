"""Stories told to the machine, with every decision that it makes.

In a transcript, a line at the margin is an input: a method of `Bench`, or a class of `events.inputs`. Under
it stand its events and, after `->`, its effects. `REGENERATE=1 pytest tests/machine` rewrites those; then
review the diff.
"""

import os
import re
from pathlib import Path

import pytest

from mcpledger.actors.machine.transitions import diagram
from mcpledger.events import inputs
from mcpledger.events.kinds import tag_of
from tests.machine.bench import Bench, show_effect

REGENERATES = bool(os.environ.get("REGENERATE"))
ROOT = Path(__file__).parents[2]


def perform(script):
    bench = Bench()
    names = vars(inputs) | {name: getattr(bench, name) for name in dir(bench)}
    for line in script.splitlines():
        if line.startswith(" "):
            continue
        yield line
        if line and not line.startswith("#"):
            events, effects = bench.give(eval(line, names))
            yield from (f"    {tag_of(event)} {event.describe()}".rstrip() for event in events)
            yield from (f"    -> {show_effect(effect)}" for effect in effects)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("transcripts").iterdir()), ids=lambda path: path.stem
)
def test_transcript(path):
    now = "\n".join(perform(path.read_text())) + "\n"
    if REGENERATES:
        path.write_text(now)
    assert now == path.read_text()


def test_the_diagram_in_the_docs_is_the_machines_own_table():
    page = ROOT / "docs" / "architecture.md"
    current = re.sub(r"(?s)(?<=```mermaid\n).*?(?=\n```)", diagram(), page.read_text())
    if REGENERATES:
        page.write_text(current)
    assert diagram() in page.read_text()
