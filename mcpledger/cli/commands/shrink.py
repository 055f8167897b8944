"""`shrink`: from a long recording to the few inputs that matter, and to a test."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from mcpledger.cli import flags, output
from mcpledger.cli.logs import as_config_error, choose_run, open_log, source
from mcpledger.cli.story import tell
from mcpledger.events.errors import ConfigError, HostError
from mcpledger.replay.bundle import Bundle, save_bundle
from mcpledger.replay.export import ExportScope, cut_rows
from mcpledger.replay.memory import MemoryLog


def shrink(
    bundle: flags.Bundle = None,
    path: Annotated[
        str | None, typer.Option("--output", "-o", metavar="BUNDLE", help="Write the result here.")
    ] = None,
    test: Annotated[
        str | None, typer.Option("--pytest", metavar="FILE", help="Write it as a test, in a new file.")
    ] = None,
    at: Annotated[int | None, typer.Option(metavar="SEQ", help="The failure in this record.")] = None,
    predicate: Annotated[
        str | None,
        typer.Option(metavar="FILE:FUNCTION", help="Keep what makes this true of the list of steps."),
    ] = None,
    server: flags.Server = None,
    run: flags.Run = None,
    log: flags.Log = None,
    as_json: flags.Json = False,
) -> None:
    """Reduce a recording to the few inputs that still cause its worst failure, and explain them.

    Example: mcpledger shrink bug.jsonl --pytest test_bug.py
    """
    from mcpledger.replay import shrinker
    from mcpledger.replay.script import regression

    if at is not None and predicate is not None:
        raise typer.BadParameter("give --at or --predicate, not both")
    if path == "-" or test == "-" or (path is not None and path == test):
        raise typer.BadParameter("-o and --pytest each need a file of their own")
    if test is not None and Path(test).expanduser().exists():
        raise ConfigError(f"{test} exists already, so it is left alone")
    with open_log(source(bundle, log)) as opened, as_config_error():
        chosen = choose_run(opened, run, server, at)
        target = shrinker.find_target(opened, chosen, server, _load(predicate) if predicate else None, at)
        # Whoever exported a bundle has decided on its payloads. Nobody has asked for those of a log.
        kept = ExportScope(keeps_payloads=isinstance(opened, Bundle))
    try:
        script = shrinker.shrunk(target)
    except ValueError as error:
        raise HostError(output.one_line(str(error))) from None
    small = MemoryLog(script.rows(chosen), script.pages)
    before, after = len(target.script.moves), sum(1 for _ in script.play())
    notes = [f"{before} inputs shrank to {after} that still lead to {target.description}"]
    if path is not None:
        save_bundle(Path(path).expanduser(), cut_rows(small, kept), small.page, target.description)
        notes.append(f"wrote {path}")
    if test is not None:
        text, fails = regression.regression_test(script, target.goal, target.check)
        try:
            Path(test).expanduser().write_text(text, encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"cannot write {test}: {error.strerror}") from None
        purpose = "fails until the host is fixed" if fails else "pins today's decision"
        notes.append(f"wrote {test}, which {purpose}")
    if as_json:
        output.print_json(
            {"before": before, "after": after, "server": script.server, "failure": target.description}
        )
        return
    tell(small, small.rows())
    for note in notes:
        output.say((note, "bold"))


def _load(spec: str) -> Callable[[Any], object]:
    """Load a predicate. This runs the user's own file, never anything that a bundle names."""
    file, _, name = spec.rpartition(":")
    try:
        function = runpy.run_path(file)[name]
    except Exception as error:
        raise ConfigError(f"--predicate takes FILE:FUNCTION, and {spec!r} gives {error!r}") from None

    def predicate(steps: Any) -> object:
        try:
            return function(steps)
        except Exception as error:
            raise ConfigError(f"the predicate raised {error!r} on {len(steps)} steps") from None

    return predicate
