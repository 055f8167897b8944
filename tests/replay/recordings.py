"""Recordings for the tests: those that are kept, and simulated ones."""

import subprocess
from pathlib import Path

import msgspec
import pytest
import trio
from trio.testing import MockClock

from mcpledger.actors import machine
from mcpledger.events import inputs
from mcpledger.events.kinds import runs
from mcpledger.events.records import Record, encode
from mcpledger.replay.bundle import Bundle, save_bundle
from mcpledger.replay.script.moves import rows_of
from mcpledger.replay.simulation.world import SERVER, TURNS, World
from mcpledger.store.base import Row
from mcpledger.store.views import RunView
from mcpledger.testing import Recording
from mcpledger.testing.simulated import simulate_host

BUNDLES = Path(__file__).parents[1] / "bundles"
CRASH, EXPIRY, OUTAGE = (BUNDLES / f"{name}.jsonl" for name in ("crash", "expiry", "outage"))


@pytest.fixture(autouse=True)
def nothing_is_started(monkeypatch):
    """In the modules that import it."""
    monkeypatch.setattr(subprocess.Popen, "__init__", lambda *_args, **_options: pytest.fail("a process"))
    monkeypatch.setattr(trio, "open_tcp_stream", lambda *_args, **_options: pytest.fail("a connection"))


def simulated_server(seed):
    """A simulated server's world after its end, and its rows."""
    world = World(seed)
    world.run()
    return world, list(rows_of(world.history, f"run{seed}", SERVER, world.limits))


def checkpoint_before(world, row, kind=runs.Checkpointed, rules=machine.RULES):
    """What a host would have written in the place of the row before this one."""
    m, view = machine.Machine(limits=world.limits, pages=world.server.page), RunView()
    for step in world.history[: row.seq - 2]:
        view.apply(step.time, SERVER, machine.step(m, step.input, step.time, step.mono)[0])
    saved = machine.checkpoint(m) if rules == machine.RULES else b'"of another shape"'
    opened = kind(runs.RunHeader("0", rules, msgspec.structs.asdict(world.limits)), view.servers)
    record = Record(m.wall, m.now, "", inputs.Checkpoint({SERVER: msgspec.Raw(saved)}), (opened,))
    return Row(row.seq - 1, row.run, encode(record), b"")


def simulated_bundle(seeds, path=Path("simulated.jsonl")):
    rows, pages = [], {}
    for seed in seeds:
        world, more = simulated_server(seed)
        rows += [row._replace(seq=len(rows) + row.seq) for row in more]
        pages |= world.server._pages
    save_bundle(path, rows, pages.__getitem__)
    return path


def forged(source, old, new, path=Path("forged.jsonl")):
    """With right checksums, as somebody with ill will, or another release, would write it."""
    bundle = Bundle(source)
    assert any(old in row.body for row in bundle.rows())
    save_bundle(path, (row._replace(body=row.body.replace(old, new)) for row in bundle.rows()), bundle.page)
    return path


def events_in(recording, *types):
    return [event for step in recording.steps() for event in step.events if event.type in types]


def host_recording(seed):
    """A simulated whole host: two servers, segments and gaps."""
    log = simulate_host(seed, range(TURNS)).evidence()
    save_bundle(Path("host.jsonl"), log.rows(), log.page)
    return Recording("host.jsonl")


def played_again(recording, path="again.db"):
    async def play():
        async with recording.play(log=path):
            pass

    trio.run(play, clock=MockClock(autojump_threshold=0))
    return Recording(path)


def story(recording):
    """The events of its servers and calls, with the time."""
    events = (event for step in recording.steps() for event in step.events if event.server)
    return [
        (item.time, item.server, item.type, item.data) for item in events if item.type != "process-started"
    ]
