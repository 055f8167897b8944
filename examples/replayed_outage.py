"""Record a server's crash in plain code, then go through it again with no server.

python replayed_outage.py
"""

import tempfile
from pathlib import Path

import trio
import trio.testing

import mcpledger.sync
from mcpledger.testing import Fault, FaultyServer, Recording


def record(log: Path) -> None:
    crash = Fault("tools/call", skip=1, stderr="out of memory\n", exit=137)
    with FaultyServer(crash) as server:
        servers = {"shop": server.entry | {"restart": True}}
        with mcpledger.sync.open_host(servers=servers, allow=["mcp__shop"], log=log) as host:
            for _ in range(3):
                try:
                    print("live:", host.call("mcp__shop__count").text)
                except mcpledger.OutcomeUnknown as error:
                    print("live:", error)


async def play_back(recording: Recording) -> None:
    """A real host plays the recording back. The clock is virtual, so the backoff takes no time."""
    async with recording.play() as host:
        async for event in host.events():
            if event.type in ("connected", "reconnecting", "call-ended"):
                print("replayed:", event.type, event.summary)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder, "outage.db"))
        recording = Recording(Path(folder, "outage.db"))
        trio.run(play_back, recording, clock=trio.testing.MockClock(autojump_threshold=0))
