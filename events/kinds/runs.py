"""The life of a run and of the log itself. These events belong to no server."""

from mcpledger.events.kinds import Event
from mcpledger.events.specs import Standing, Value


class RunHeader(Value, frozen=True):
    version: str
    rules: int
    limits: dict[str, int]
    project: str = ""
    managed_dir: str = ""
    user: str = ""
    hostname: str = ""
    pid: int = 0
    capture: str = "facts"


class SegmentOpened(Event, frozen=True):
    """Restates the run, so that replay and folds can start here when all before it is gone."""

    header: RunHeader
    servers: dict[str, Standing] = {}


class RunStarted(SegmentOpened, frozen=True, tag="run-started"):
    """A host was opened."""

    def describe(self) -> str:
        return f"mcpledger {self.header.version}, pid {self.header.pid}"


class Checkpointed(SegmentOpened, frozen=True, tag="checkpoint"):
    """A new segment begins."""

    def describe(self) -> str:
        return f"{len(self.servers)} servers"


class Gap(SegmentOpened, frozen=True, tag="gap"):
    """The log could not be written for a time, and now can."""

    lost: int = 0
    reason: str = ""

    def describe(self) -> str:
        return f"{self.lost} records lost: {self.reason}"


class RunEnded(Event, frozen=True, tag="run-ended"):
    """The host was closed in good order."""
