"""The simulator's smaller sibling: whole hosts on a virtual clock, with a log that fails now and then."""

import itertools
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from random import Random
from typing import Any

import trio
import trio.testing
from msgspec.structs import replace

from mcpledger.events import inputs
from mcpledger.events.errors import HostError, LogUnavailable
from mcpledger.events.kinds.gates import ToolsPinned
from mcpledger.events.kinds.lifecycle import Faulted
from mcpledger.events.kinds.runs import Gap
from mcpledger.events.kinds.traffic import CallEnded, CallStarted
from mcpledger.events.records import Record
from mcpledger.host.host import Host
from mcpledger.host.options import HostOptions
from mcpledger.host.runtime import Runtime
from mcpledger.replay.memory import MemoryLog, copy_pages
from mcpledger.replay.replayer import replay_rows
from mcpledger.replay.simulation.invariants import Violation
from mcpledger.replay.simulation.runner import Outcome
from mcpledger.replay.simulation.server import TOOLS, ModelServer
from mcpledger.replay.simulation.world import (
    CALM_MS,
    EPOCH_MS,
    PAUSES_MS,
    TURNS,
    random_spec,
    server_faults,
)
from mcpledger.store.base import Log
from mcpledger.store.sqlite import SqliteLog
from mcpledger.store.views import fold_run
from mcpledger.store.writer import SqliteWriter
from mcpledger.testing.played import PlayedEnvironment, in_scratch

_SERVERS = ("a", "b")


class _FailingWriter(SqliteWriter):
    """A log's writer whose disk can be made to seem full."""

    is_failing = False

    def write(self, *records: Any, **options: Any) -> None:
        if self.is_failing:
            raise LogUnavailable("the disk is full")
        super().write(*records, **options)


class _Simulation(PlayedEnvironment):
    """The model servers of one simulated host, its users, and the checks on what it does."""

    host: Host

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._dice = dice = Random(seed)
        specs = {name: replace(random_spec(dice), prefix=f"mcp__{name}__") for name in _SERVERS}
        self._models = {name: ModelServer(dice, spec) for name, spec in specs.items()}
        entries = {name: inputs.Configure(spec, seed=seed) for name, spec in specs.items()}
        super().__init__(self._models, entries, EPOCH_MS)
        self._holds_drift = bool(seed % 2)
        self._approving: Counter[str] = Counter()
        self._accepted: dict[tuple[str, str], set[str]] = {}  # By server and tool: its definitions.
        self._labels = itertools.count(1)
        self._users = 0  # Calls and commands that have not returned.
        self._violations: list[Violation] = []

    def options(self, options: HostOptions) -> HostOptions:
        options = {**options, "elicit": self._fill_form, "drift": "hold" if self._holds_drift else "warn"}
        return super().options(options)

    def log_writer(self, path: Path, run: str, *, fsync: bool) -> SqliteWriter:
        self._writer = _FailingWriter(path, run, fsync=fsync)
        return self._writer

    def attach(self, runtime: Runtime) -> None:
        self._runtime = runtime
        runtime.journal.observers.append(self._check_drift)
        super().attach(runtime)

    async def live(self, host: Host, turns: Iterable[int]) -> None:
        self.host, dice = host, self._dice
        async with trio.open_nursery() as users:
            troubles: list[Callable[[], object]] = [
                *(one for model in self._models.values() for one in server_faults(model, self.agenda, dice)),
                *[self._fail_log] * 3,
                *[lambda: users.start_soon(self._use, self._call_one)] * 12,
                *[lambda: users.start_soon(self._use, self._command)] * 4,
            ]
            for turn in turns:
                dice.seed(self._seed * TURNS + turn)
                pause_ms, trouble = dice.choice(PAUSES_MS), dice.choice(troubles)
                await trio.sleep(pause_ms / 1000)
                trouble()
            self._writer.is_failing = False
            for model in self._models.values():
                model.calm_down()
            await trio.sleep(CALM_MS / 1000)
            stuck = self._users
            users.cancel_scope.cancel()
        if self._violations:
            raise self._violations[0]
        if stuck:
            raise Violation("recovers", f"{stuck} calls or commands never return")
        for name in _SERVERS:
            await self._check_recovery(name)

    def _fail_log(self) -> None:
        self._writer.is_failing = True
        self.agenda.later(self._dice.choice((5, 700, 20_000)), setattr, self._writer, "is_failing", False)

    async def _use(self, use: Callable[[], Any]) -> None:
        self._users += 1
        try:
            with suppress(HostError):
                await use()
        except Exception as error:
            self._violations.append(Violation("no-fault", f"a caller got {error!r}"))
        self._users -= 1

    async def _call_one(self) -> None:
        dice = self._dice
        name, label = f"mcp__{dice.choice(_SERVERS)}__{dice.choice(TOOLS)}", str(next(self._labels))
        with trio.move_on_after(dice.choice((0.01, 3, 1e6, 1e6))):
            await self.host.call(name, {"call": f"{name} {label}"}, timeout=dice.choice((None, 2)))

    async def _command(self) -> None:
        commands = (
            self.host.reconnect,
            self.host.disable,
            self.host.enable,
            self._approve_changes,
            self._change_account,
        )
        await self._dice.choice(commands)(self._dice.choice(_SERVERS))

    async def _approve_changes(self, server: str) -> None:
        self._approving[server] += 1
        try:
            await self.host.approve(server)
        finally:
            self._approving[server] -= 1

    async def _change_account(self, server: str) -> None:
        if self.entries[server].spec.auth == "oauth":
            self._models[server].accepts_token = True
            self._runtime.post(server, inputs.AccountChanged(self._dice.choice(("", "ada", "bo"))))

    async def _fill_form(self, _request: object) -> Any:
        await trio.sleep(self._dice.choice((0, 0.5, 100)))
        return self._dice.choice(("accept", "decline", "cancel"))

    def _check_drift(self, record: Record) -> None:
        """A tool's first definition is accepted, and a later one only when somebody approves it."""
        server, given = record.server, record.input
        for event in record.events:
            for tool, definition in event.hashes.items() if isinstance(event, ToolsPinned) else ():
                accepted = self._accepted.setdefault((server, tool), set())
                if self._approving[server] or not accepted:
                    accepted.add(definition)
        if self._holds_drift and isinstance(given, inputs.Call) and given.verdict.allowed:
            accepted = self._accepted.get((server, given.name), set())
            if given.definition and given.definition not in accepted:
                detail = f"call {given.call} is allowed, and nobody has approved the change of its tool"
                self._violations.append(Violation("gates", detail))

    async def _check_recovery(self, name: str) -> None:
        try:
            with trio.fail_after(CALM_MS / 1000):
                await self.host.enable(name)
                if self.host.status()[name].state in ("failed", "needs-auth"):
                    await self.host.reconnect(name)
                with suppress(HostError):  # A session that died unnoticed shows at the first call.
                    await self.host.call(f"mcp__{name}__read", {"call": "read"})
                await self.host.call(f"mcp__{name}__read", {"call": "read"})
        except (HostError, trio.TooSlowError) as error:
            raise Violation(
                "recovers", f"{name} is {self.host.status()[name].state}, and a call gets {error!r}"
            ) from None

    def check_log(self, log: Log) -> None:
        for name, model in self._models.items():
            for label, count in model.runs.items():
                if count > 1 and "read" not in label:
                    raise Violation("runs-once", f"{name} ran {label} {count} times")
        for divergence in replay_rows(log.rows(), log.page).divergences[:1]:
            raise Violation("checkpoint", f"record {divergence.seq} replays differently")
        if fold_run(log, self.host.run).servers != self._runtime.servers:
            raise Violation("registry", "the live view and the one folded from the log differ")
        self._check_calls(log)

    def _check_calls(self, log: Log) -> None:
        """Nothing runs off the record. A gap may hold a call's start, but then also its end without a run."""
        started, ended, has_gap = {}, set(), False
        for event in (event for row in log.rows() for event in row.entry().events):
            has_gap |= isinstance(event, Gap)
            if isinstance(event, Faulted):
                raise Violation("no-fault", f"the host raised {event.reason}")
            if isinstance(event, CallStarted):
                started[event.call] = event.params.digest
            elif isinstance(event, CallEnded):
                if event.call in ended:
                    raise Violation("ends-once", f"call {event.call} ended again")
                ended.add(event.call)
        if not has_gap and started.keys() != ended:
            raise Violation("ends-once", f"calls {sorted(started.keys() ^ ended)} lack a start or an end")
        on_record = set(started.values())
        for label in (label for model in self._models.values() for label in model.runs if " " in label):
            tool = label.split()[0].rpartition("__")[2]
            params = f'{{"name":"{tool}","arguments":{{"call":"{label}"}}}}'
            if self._runtime.digester.digest(params.encode()) not in on_record:
                raise Violation("on-record", f"{label} ran, and the log does not have it")


def live_as_host(seed: int, turns: Iterable[int]) -> Outcome:
    with _seeded_scheduler(seed):
        return trio.run(_live, seed, turns, clock=trio.testing.MockClock(autojump_threshold=0))


async def _live(seed: int, turns: Iterable[int]) -> Outcome:
    violation = None
    with tempfile.TemporaryDirectory(prefix="mcpledger-simulated-") as folder:
        options: HostOptions = {"log": Path(folder, "log.db"), "limits": {"segment_bytes": 8_000}}
        simulation = _Simulation(seed)
        async with in_scratch(simulation.options(options), simulation) as host:
            try:
                await simulation.live(host, turns)
            except Violation as found:
                violation = found
        with closing(SqliteLog(host.log_path)) as log:
            kept = MemoryLog(log.rows(), copy_pages(log.page_digests(), log.page))
    try:
        simulation.check_log(kept)
    except Violation as found:
        violation = violation or found
    return Outcome(violation, sum(1 for _ in kept.rows()), lambda: kept)


@contextmanager
def _seeded_scheduler(seed: int) -> Iterator[None]:
    """Trio shuffles its tasks. These are the switches that it keeps for test tools."""
    scheduler: Any = trio._core._run
    state, was_allowed = scheduler._r.getstate(), scheduler._ALLOW_DETERMINISTIC_SCHEDULING
    scheduler._r.seed(seed)
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    try:
        yield
    finally:
        scheduler._r.setstate(state)
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING = was_allowed
