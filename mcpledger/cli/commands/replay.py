"""`replay`: the same decisions again, with no server."""

import typer

from mcpledger.cli import flags, output
from mcpledger.cli.logs import open_log
from mcpledger.events.records import encode
from mcpledger.replay.replayer import Divergence, Report, replay_rows


def register(app: typer.Typer) -> None:
    app.command("replay", rich_help_panel="Debug")(replay)


def replay(log: flags.Log = None, as_json: flags.Json = False) -> None:
    """Decide every run in the log again, and compare. Exits with 1 if a decision differs.

    Example: mcpledger replay --json
    """
    with open_log(log) as opened:
        report = replay_rows(opened.rows(), opened.page)
    print_report(report, as_json)
    if report.divergences:
        raise typer.Exit(1)


def print_report(report: Report, as_json: bool = False) -> None:
    for divergence in report.divergences:
        _show(divergence, stderr=as_json)
    counts = {"records": report.records, "diverged": len(report.divergences), "skipped": report.skipped}
    if as_json:
        output.print_json(counts)
    else:
        style = "bold red" if report.divergences else "bold green"
        output.say(
            ("{records} records replayed: {diverged} diverged, {skipped} skipped".format(**counts), style)
        )


def _show(divergence: Divergence, stderr: bool) -> None:
    record = divergence.record
    output.say(
        (f"record {divergence.seq} of run {divergence.run}, server {record.server}", "bold"), stderr=stderr
    )
    for label, value in (
        ("input", encode(record.input)),
        ("recorded", encode(record.events) + b" " + bytes(record.effects)),
        ("now", encode(divergence.events) + b" " + divergence.effects),
    ):
        output.say((f"  {label:<9}", "dim"), value.decode(), stderr=stderr)
