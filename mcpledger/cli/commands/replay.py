"""`replay`: the same decisions again, with no server."""

import itertools
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Annotated

import typer

from mcpledger.actors.machine import RULES
from mcpledger.cli import flags, output
from mcpledger.cli.logs import find_run, open_log
from mcpledger.events.errors import LogUnavailable
from mcpledger.events.records import encode
from mcpledger.replay import wording
from mcpledger.replay.bundle import Bundle as BundleFile
from mcpledger.replay.bundle import Header
from mcpledger.replay.replayer import Divergence, LogReplayer, Report, replay_rows
from mcpledger.replay.script import servers_in
from mcpledger.replay.steps import Step, steps_of
from mcpledger.store.history import as_json as event_json
from mcpledger.store.history import iso_time
from mcpledger.store.reading import Log, Row

Bundle = Annotated[
    str | None, typer.Argument(metavar="[BUNDLE]", help="A bundle; without one, the log.", show_default=False)
]
_INDENT = " " * 8


def register(app: typer.Typer) -> None:
    app.command("replay", rich_help_panel="Debug")(replay)


def replay(
    bundle: Bundle = None,
    explain: Annotated[bool, typer.Option("--explain", help="Tell the story, input by input.")] = False,
    until: Annotated[
        int | None, typer.Option("--until", metavar="SEQ", min=1, help="Stop after this record.")
    ] = None,
    servers: flags.Servers = None,
    run: flags.Run = None,
    log: flags.Log = None,
    as_json: flags.Json = False,
) -> None:
    """Decide a bundle, or every run in the log, again and compare. Exits with 1 if a decision differs.

    Example: mcpledger replay bug.jsonl --explain --until 40
    """
    with open_log(source(bundle, log)) as opened:
        check_names(opened, servers or ())
        rows: Iterable[Row] = opened.rows(find_run(opened, run) if run else None)
        if until is not None:
            rows = itertools.takewhile(lambda row: row.seq <= until, rows)
        if explain and not as_json and isinstance(opened, BundleFile):
            _introduce(opened.header)
        if explain:
            report = tell(opened, rows, servers or (), as_json)
        else:
            chosen = (row for row in rows if row.entry().server in ("", *servers)) if servers else rows
            report = replay_rows(chosen, opened.page)
    if until is not None and not report.records:
        raise LogUnavailable(f"the recording begins after record {until}, so nothing was replayed")
    if explain:
        report.divergences.clear()  # Each has been shown in its place.
    if not (explain and as_json):
        print_report(report, as_json)
    if report.diverged:
        raise typer.Exit(1)


def check_names(log: Log, servers: Collection[str]) -> None:
    known: set[str] = set()
    for run in reversed(log.runs()):
        if known.issuperset(servers):
            break
        known.update(servers_in(log, run))
    if missing := set(servers) - known:
        others = output.one_line(", ".join(sorted(known))) or "none"
        raise LogUnavailable(f"no server is named {min(missing)!r}; the recording has {others}")


def _introduce(header: Header) -> None:
    about = header.about and f" for {header.about}"
    output.say((output.one_line(f"written by mcpledger {header.version}{about}"), "dim"))


def source(bundle: str | None, log: str | None) -> str | None:
    if bundle is not None and log is not None:
        raise typer.BadParameter("give a bundle or --log, not both")
    return log if bundle is None else bundle


def tell(log: Log, rows: Iterable[Row], servers: Collection[str] = (), as_json: bool = False) -> Report:
    replayer, last_heading = LogReplayer(log.page), ""
    for step, divergence in steps_of(rows, replayer, servers):
        if as_json:
            output.print_json(_step_json(step), as_line=True)
        elif step.type != "tick" or step.events or step.actions or divergence:
            heading = f"run {step.run}, {datetime.fromtimestamp(step.time):%Y-%m-%d}"
            if heading != last_heading:
                last_heading = heading
                output.say((output.one_line(heading), "bold"))
            _print_step(step)
        if divergence is not None:
            _show(divergence, stderr=as_json)
    return replayer.report


def print_report(report: Report, as_json: bool = False) -> None:
    for divergence in report.divergences:
        _show(divergence, stderr=as_json)
    for rules in sorted(report.other_rules):
        output.warn(f"recorded under rules {rules}, and these are rules {RULES}: only events are compared")
    counts = {"records": report.records, "diverged": report.diverged, "skipped": report.skipped}
    if as_json:
        output.print_json(counts)
    else:
        style = "bold red" if report.diverged else "bold green"
        output.say(
            ("{records} records replayed: {diverged} diverged, {skipped} skipped".format(**counts), style)
        )


def _print_step(step: Step) -> None:
    clock = datetime.fromtimestamp(step.time).time().isoformat(timespec="milliseconds")
    place = (f"{step.seq:>5} {clock} ", "dim"), (f"{output.one_line(step.server) or '-'}  ", "bold")
    is_decided = step.type not in ("observed", "checkpoint")
    if is_decided:
        output.say(*place, output.one_line(step.summary))
    for event in step.events:
        summary = output.one_line(event.summary)
        output.say(
            *([_INDENT] if is_decided else place), output.coloured(event.type), summary and f": {summary}"
        )
    if step.actions:
        output.say((f"{_INDENT}then {output.one_line('; '.join(step.actions))}", "dim"))


def _step_json(step: Step) -> dict[str, object]:
    return {
        "seq": step.seq,
        "time": iso_time(step.time),
        "run": step.run,
        "server": step.server or None,
        "input": {"type": step.type} | step.data,
        "events": [event_json(event) for event in step.events],
        "state": step.state or None,
        "diverged": step.diverged,
    }


def _show(divergence: Divergence, stderr: bool) -> None:
    record = divergence.record
    heading = (
        f"record {divergence.seq} of run {divergence.run}, server {record.server}, is decided differently"
    )
    output.say((output.one_line(heading), "bold red"), stderr=stderr)
    output.say(("  input    ", "dim"), output.one_line(wording.describe_input(record.input)), stderr=stderr)
    was, now = encode(record.events), encode(divergence.events)
    if was == now:
        was, now = bytes(record.effects), divergence.effects or b"[]"
    for label, text in zip(("recorded", "now"), wording.first_difference(was, now), strict=True):
        output.say((f"  {label:<9}", "dim"), output.one_line(text), stderr=stderr)
