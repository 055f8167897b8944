"""Results go to stdout and the rest to stderr. Whatever a server or a file says stays plain text."""

import functools
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec

from mcpledger.actors.codec.encoder import dump_json
from mcpledger.actors.codec.numbers import ExactFloat
from mcpledger.store.history import Event

if TYPE_CHECKING:
    from rich.console import Console

Styled = str | tuple[str, str]  # Text, or text and its style.

# Control characters could move the cursor or retitle the window; the others reorder what is shown.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_STYLES = {
    "green": "connected approved signed-in answered",
    "yellow": "pending reconnecting expired needs-auth needs-approval call-deferred fell-back config-warning",
    "red": "failed invalid policy-rejected faulted list-failed gap",
    "dim": "idle closed disabled declined stderr noise ignored server-logged checkpoint",
}
_STYLE_OF = {word: style for style, words in _STYLES.items() for word in words.split()}


def printable(text: str) -> str:
    """Escape all control characters except newlines and tabs."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return printable(text.strip()).replace("\n", " ⏎ ").replace("\t", " ")


def coloured(word: str, width: int = 0) -> Styled:
    """A state or an event's type, in the colour of its kind."""
    return word.ljust(width), _STYLE_OF.get(word, "cyan")


@functools.cache
def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(*parts: Styled, stderr: bool = False) -> None:
    """Print one line, with control characters escaped and without wrapping."""
    stream = sys.stderr if stderr else sys.stdout
    if stderr:  # Where both go to one file, a message must follow the output that it is about.
        with suppress(OSError):
            sys.stdout.flush()
    pairs = [
        (printable(part), "") if isinstance(part, str) else (printable(part[0]), part[1]) for part in parts
    ]
    if stream.isatty():
        from rich.text import Text

        console(stderr=stderr).print(Text.assemble(*pairs), soft_wrap=True)
    else:
        print("".join(text for text, _ in pairs), file=stream)


def complain(message: str) -> None:
    say(("error: ", "bold red"), message, stderr=True)


def warn(message: str) -> None:
    say(("warning: ", "bold yellow"), message, stderr=True)


def section(heading: str, body: str, *, stderr: bool = False) -> None:
    """Print a heading and an indented body, coloured where it is a diff."""
    say((one_line(heading), "bold"), stderr=stderr)
    for line in body.split("\n"):
        say(("  " + line, {"+": "green", "-": "red"}.get(line[:1], "")), stderr=stderr)


def table(headings: Sequence[str], rows: Iterable[Sequence[Styled]]) -> None:
    """Print a table. Long cells fold on a terminal; in a pipe each row is one line, for `grep`."""
    cells = [
        [(one_line(c), "") if isinstance(c, str) else (one_line(c[0]), c[1]) for c in row] for row in rows
    ]
    if not sys.stdout.isatty():
        lines = [list(headings), *([text for text, _ in row] for row in cells)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            print("  ".join(map(str.ljust, line, widths)).rstrip())
        return
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(heading, overflow="fold") for heading in headings)
    grid = Table(*columns, box=None, pad_edge=False, header_style="bold")
    for row in cells:
        grid.add_row(*(Text(text, style) for text, style in row))
    console().print(grid)


def print_json(value: Any, *, as_line: bool = False) -> None:
    """Print JSON in ASCII, which is safe in any terminal and any locale."""
    plain = msgspec.to_builtins(value, builtin_types=(ExactFloat,), str_keys=True)
    print(dump_json(plain, indent=None if as_line else 2))


def write_exactly(text: str) -> None:
    """Write UTF-8 to stdout whatever the locale, with a server's undecodable bytes as it sent them."""
    try:
        data = text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        data = text.encode(errors="surrogatepass")
    sys.stdout.flush()
    sys.stdout.buffer.write(data)


def print_event(event: Event, server_width: int = 12) -> None:
    clock = datetime.fromtimestamp(event.time).isoformat(" ", timespec="milliseconds")
    place = (f"{event.seq:>5} {clock} ", "dim"), (f"{one_line(event.server) or '-':<{server_width}} ", "bold")
    say(*place, coloured(event.type, 16), " ", one_line(event.summary))
