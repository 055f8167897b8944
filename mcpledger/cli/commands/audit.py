"""`audit`: reports on calls, decisions, health and exposure, and on what other settings would do."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from mcpledger.audit.calls import CallRow, calls
from mcpledger.audit.decisions import DecisionRow, decisions
from mcpledger.audit.exposure import Exposure, exposure
from mcpledger.audit.health import Health, health
from mcpledger.audit.reader import Scope, Walk
from mcpledger.audit.whatif import Finding, Proposal, what_if
from mcpledger.cli import completion, flags, output, reports
from mcpledger.cli.logs import find_run, open_log
from mcpledger.cli.output import Styled
from mcpledger.cli.reports import AnyRow, duration, local_time
from mcpledger.config.locations import Locations, decision_store
from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds import counted
from mcpledger.store.base import EmptyLog
from mcpledger.store.decisions import Decisions
from mcpledger.store.history import iso_ms
from mcpledger.store.moments import whole_since

Tools = Annotated[
    list[str] | None,
    typer.Option(
        "--tool", metavar="NAME", help="Only this tool; * is any text.", autocompletion=completion.tools
    ),
]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
JsonLines = Annotated[bool, typer.Option("--json", help="Print a line of JSON for each row.")]

_EFFECT_STYLES = {"refused": "red", "asked": "yellow", "undecided": "cyan"}


@dataclass(frozen=True)
class _Query:
    """The part of a log that a report covers, and the format to print it in."""

    walk: Walk
    is_own_log: bool
    as_json: bool
    as_csv: bool

    def print_rows(
        self,
        rows: Iterable[AnyRow],
        kind: type[AnyRow],
        headings: str,
        cells: Callable[[AnyRow], Sequence[Styled]],
    ) -> bool:
        """Print the rows, and return whether they were printed as a table."""
        if self.as_json:
            reports.print_json_lines(rows)
        elif self.as_csv:
            reports.print_csv(rows, kind)
        elif not (
            reports.print_table(rows, headings.split(","), cells) or kind is Finding or self.walk.damage
        ):
            output.say("Nothing in the log matches.", stderr=True)
        return not (self.as_json or self.as_csv)


def register(app: typer.Typer) -> None:
    about = "Report what was allowed, what was called and what failed.\n\nExample: mcpledger audit health"
    audit = typer.Typer(no_args_is_help=True, help=about)
    app.add_typer(audit, name="audit", rich_help_panel="Read the log")
    for name, show in (
        ("calls", _show_calls),
        ("decisions", _show_decisions),
        ("health", _show_health),
        ("exposure", _show_exposure),
    ):
        audit.command(name, help=show.__doc__)(_command(show))
    audit.command("what-if")(_what_if)


@contextmanager
def open_walk(
    log: str | None,
    run: str | None,
    servers: list[str] | None,
    since: float | None,
    until: float | None,
    tools: list[str] | None = None,
    *,
    is_empty: bool = False,
) -> Iterator[Walk]:
    """Open a log for a report. Damage is raised at the end, after the rows before it have been printed."""
    if since is not None and until is not None and since > until:
        raise typer.BadParameter("--since is later than --until")
    with nullcontext(EmptyLog()) if is_empty else open_log(log) as opened:
        times = -math.inf if since is None else since * 1000, math.inf if until is None else until * 1000
        walk = Walk(
            opened, Scope(tuple(servers or ()), tuple(tools or ()), *times, run and find_run(opened, run))
        )
        # Without this warning, removed records would look like a time in which nothing happened.
        with suppress(LogUnavailable):  # The walk says where the damage is.
            if (start := whole_since(opened, walk.scope.run)) and walk.scope.since < start:
                output.warn(f"retention has removed records from before {local_time(iso_ms(start))}")
        yield walk
    if walk.damage is not None:
        raise walk.damage


def _command(show: Callable[[_Query], None]) -> Callable[..., None]:
    def command(
        servers: flags.Servers = None,
        tools: Tools = None,
        since: flags.Since = None,
        until: flags.Until = None,
        run: flags.Run = None,
        log: flags.Log = None,
        as_json: JsonLines = False,
        as_csv: Csv = False,
    ) -> None:
        if as_json and as_csv:
            raise typer.BadParameter("choose row of --json and --csv")
        is_empty = False
        if show is _show_decisions and log is None:
            # Reading migrates old decisions into the log. Hosts with logs of their own leave none here.
            store = decision_store(Locations.from_environment(), Path.cwd())
            is_empty = store.read().version > 0 and not store.log.exists()
        with open_walk(log, run, servers, since, until, tools, is_empty=is_empty) as walk:
            show(_Query(walk, log is None, as_json, as_csv))

    return command


def _show_calls(query: _Query) -> None:
    """Show each call, how it ended, and the rule or person that let it through.

    Example: mcpledger audit calls --server db --since 2h
    """

    def cells(call: CallRow) -> Sequence[Styled]:
        tool = call.tool if call.method in ("tools/call", None) else f"{call.method} {call.tool}"
        outcome: Styled = ("answered", "green")
        if call.is_error or call.outcome != "answered":
            outcome = (call.outcome, "red") if call.outcome else ("open", "cyan")
        reason = call.reason or ("the tool reported an error" if call.is_error else "")
        time, by = local_time(call.time), call.who or call.rule or "-"
        return time, call.server, tool, outcome, duration(call.duration_ms), by, reason

    query.print_rows(calls(query.walk), CallRow, "TIME,SERVER,TOOL,OUTCOME,TOOK,DECIDED BY,REASON", cells)


def _show_decisions(query: _Query) -> None:
    """Show changes of configuration, policy, approvals, sign-ins and drift, with who and when.

    Example: mcpledger audit decisions --since 2026-03-01 --csv
    """

    def cells(row: DecisionRow) -> Sequence[Styled]:
        return local_time(row.time), row.server or "-", output.coloured(row.type), row.who or "-", row.detail

    # A decision stays in force after retention has removed its record, or when another log has it.
    own = decision_store(Locations.from_environment(), Path.cwd()).read() if query.is_own_log else Decisions()
    if own.damage:
        output.warn(own.problem)
    found = decisions(query.walk, own.in_force())
    query.print_rows(found, DecisionRow, "TIME,SERVER,WHAT,WHO,DETAIL", cells)


def _show_health(query: _Query) -> None:
    """Show each server's uptime, reconnects, time to recover, error rate and latency.

    Example: mcpledger audit health --since 7d
    """

    def cells(row: Health) -> Sequence[Styled]:
        recovered = (*map(str, (row.outages, row.reconnects, row.expiries)), duration(row.recover_p50_ms))
        called = (
            str(row.calls),
            _percent(row.error_rate),
            *map(duration, (row.p50_ms, row.p95_ms, row.p99_ms)),
        )
        return (row.server, "bold"), _percent(row.uptime), *recovered, *called

    headings = "SERVER,UPTIME,OUTAGES,RECONNECTS,EXPIRIES,RECOVERY,CALLS,ERRORS,P50,P95,P99"
    query.print_rows(health(query.walk), Health, headings, cells)


def _show_exposure(query: _Query) -> None:
    """Show which tools were offered, loaded and called, their cost in tokens, and rules to drop the unused.

    Example: mcpledger audit exposure --since 2026-03-03 --until 2026-03-04
    """

    def cells(row: Exposure) -> Sequence[Styled]:
        offered, counts = (row.first_offered, row.last_offered), (row.loaded, row.calls, row.tokens)
        return (row.name, "" if row.calls else "dim"), *map(str, counts), *map(local_time, offered)

    rows = exposure(query.walk)
    if query.print_rows(rows, Exposure, "TOOL,LOADED,CALLS,TOKENS,OFFERED FROM,UNTIL", cells) and rows:
        unused = [row for row in rows if row.deny]
        cost = f"about {sum(row.tokens for row in unused):,} of {sum(row.tokens for row in rows):,} tokens"
        output.say(f"\n{len(unused)} of {len(rows)} tools were never called, and cost {cost}.")
        if unused:
            rules = {"permissions": {"deny": sorted({row.deny for row in unused})}}
            output.say("These settings drop them:\n", json.dumps(rules))


def _what_if(
    settings: Annotated[str, typer.Argument(metavar="SETTINGS", help="A settings file, or JSON text.")],
    servers: flags.Servers = None,
    tools: Tools = None,
    since: flags.Since = None,
    until: flags.Until = None,
    run: flags.Run = None,
    log: flags.Log = None,
    as_json: JsonLines = False,
    as_csv: Csv = False,
) -> None:
    """Show which recorded servers and calls the proposed settings would have refused.

    Example: mcpledger audit what-if managed-settings.json --since 30d
    """
    proposal = Proposal(settings)
    for _, note in proposal.notes.found:
        output.warn(note.describe())
    if proposal.is_empty:
        output.warn("these settings have no permission rule, allowedMcpServers or deniedMcpServers")
    counts: Counter[tuple[str, str]] = Counter()

    def cells(row: Finding) -> Sequence[Styled]:
        counts[row.kind, row.effect] += 1
        effect = (row.effect, _EFFECT_STYLES[row.effect])
        return local_time(row.time), row.kind, row.server, row.tool or "-", effect, row.reason

    def show(query: _Query) -> None:
        if query.print_rows(
            what_if(query.walk, proposal), Finding, "TIME,KIND,SERVER,TOOL,EFFECT,WHY", cells
        ):
            parts = [f"{counted(n, kind)} {effect}" for (kind, effect), n in sorted(counts.items())]
            output.say(f"\n{', '.join(parts)}." if parts else "These settings would have refused nothing.")

    _command(show)(servers, tools, since, until, run, log, as_json, as_csv)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{round(share * 100, 2):g}%"
