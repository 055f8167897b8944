"""JSON files as people save them: with a byte-order mark, comments or trailing commas."""

import json
import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from mcpledger.config.options import is_json_text
from mcpledger.events.errors import ConfigError
from mcpledger.events.kinds import Event
from mcpledger.events.kinds.gates import ConfigWarning
from mcpledger.events.limits import KIB, MIB

FILE_BYTES_MAX = 256 * MIB
_JSON5_CHARS_MAX = 32 * KIB  # The JSON5 library takes about a second for this much.
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?|\'(?:[^\'\\\n]++|\\.)*+\'?'
_STRING_OR_COMMENT = re.compile(rf"{_STRING}|//[^\r\n]*|/\*(?s:.*?)\*/|/\*(?s:.*)")
_STRING_OR_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[\]}}])")
_BEFORE_STRAY_BACKSLASH = re.compile(r"""(?:[^\\]|\\["'\\/bfnrt]|\\u[0-9a-fA-F]{4})*+(?=\\)""")


class UnreadableFile(ConfigError):
    """A file that exists but cannot be used."""

    def __init__(self, file: object, problem: str) -> None:
        super().__init__(f"{file}: {problem}")
        self.file = str(file)
        self.problem = problem


@dataclass
class Notes:
    """What reading brought to light, each with the server that it concerns, or with none."""

    found: list[tuple[str, Event]] = field(default_factory=list)
    skipped: list[UnreadableFile] = field(default_factory=list)

    def skip(self, error: UnreadableFile) -> None:
        self.skipped.append(error)
        self.warn(error.file, f"{error.problem}; nothing in this file is used")

    def warn(self, file: object, reason: str, server: str = "") -> None:
        self.found.append((server, ConfigWarning(storable(reason), storable(str(file)))))


def storable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which the log cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def read_bytes(path: Path, *, pipes: bool = False) -> bytes | None:
    """None if there is no such file. A repository could link to a device, so pipes are opt-in."""
    try:
        path.stat()
        if path.is_dir() or not (pipes or path.is_file()):
            raise UnreadableFile(path, "it is not a file")
        with path.open("rb") as file:
            data = file.read(FILE_BYTES_MAX + 1)
    except (FileNotFoundError, NotADirectoryError):
        if path.is_symlink():
            raise UnreadableFile(path, "it is a link to a file that is not there") from None
        return None
    except OSError as error:
        raise UnreadableFile(path, error.strerror or str(error)) from None
    except ValueError:
        raise UnreadableFile(ascii(str(path)), "no file can have this name") from None
    if len(data) > FILE_BYTES_MAX:
        raise UnreadableFile(path, f"it is larger than {FILE_BYTES_MAX // MIB} MiB")
    return data


def decode(data: bytes, file: object) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UnreadableFile(file, f"line {line} is not UTF-8 text; save the file as UTF-8") from None


def read_text(path: Path, *, pipes: bool = False) -> str:
    """Of a file that somebody named, so that a missing one is an error."""
    data = read_bytes(path, pipes=pipes)
    if data is None:
        raise UnreadableFile(path, "there is no such file")
    return decode(data, path)


def read_object(path: Path, notes: Notes) -> dict[str, Any] | None:
    data = read_bytes(path)
    return None if data is None else parse_object(decode(data, path), path, notes)


def read_or_warn(path: Path, notes: Notes) -> dict[str, Any]:
    try:
        return read_object(path, notes) or {}
    except UnreadableFile as error:
        notes.skip(error)
        return {}


def read_given(given: str, label: str, notes: Notes) -> tuple[str, dict[str, Any]]:
    """A file or JSON text that the caller named, and what to call it."""
    if is_json_text(given):
        return label, parse_object(given, label, notes)
    path = Path(os.path.expanduser(given)).absolute()
    return str(path), parse_object(read_text(path, pipes=True), path, notes)


def parse_object(text: str, file: object, notes: Notes) -> dict[str, Any]:
    def build(pairs: Any) -> dict[str, Any]:
        built = dict(pairs)
        if len(built) < len(pairs):
            repeated.update(key for key, uses in Counter(key for key, _ in pairs).items() if uses > 1)
        return built

    repeated: set[str] = set()
    if not text.strip():
        raise UnreadableFile(file, "it is empty")
    try:
        # Decimal keeps a number's spelling: a version 1.10 must not reach a server as 1.1.
        value = _parse(text, file, object_pairs_hook=build, parse_float=Decimal)
    except RecursionError:
        raise UnreadableFile(file, "it is nested too deeply") from None
    except (ValueError, ArithmeticError):
        raise UnreadableFile(file, "it holds a number that is too large") from None
    if not isinstance(value, dict):
        raise UnreadableFile(file, f"it holds {kind_of(value)}, not a JSON object")
    for key in sorted(repeated):
        notes.warn(file, f"the key {key!r} appears twice in one object; only the last is used")
    return value


def has_comments(text: str) -> bool:
    return any(token[0][0] == "/" for token in _STRING_OR_COMMENT.finditer(text))


def kind_of(value: object) -> str:
    """Names a value's type for a message. The value itself might be a secret."""
    kinds = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}
    is_number = isinstance(value, int | float | Decimal)
    return kinds.get(type(value), "a number" if is_number else f"a {type(value).__name__}")


def as_text(value: object) -> str:
    """A setting that stands for a variable's value, spelled as in JSON."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _parse(text: str, file: object, **hooks: Any) -> Any:
    with suppress(json.JSONDecodeError):
        return json.loads(text, **hooks)
    # Comments and trailing commas are common, and need not wait for the slow library.
    try:
        return json.loads(_STRING_OR_LAST_COMMA.sub(_blank, _STRING_OR_COMMENT.sub(_blank, text)), **hooks)
    except json.JSONDecodeError as error:
        if len(text) > _JSON5_CHARS_MAX:
            limit = f"over {_JSON5_CHARS_MAX // KIB} KiB, keys and text need double quotes"
            raise UnreadableFile(file, f"{_place(text, error.pos)}: {error.msg} ({limit})") from None
    # JSON5 would quietly read "C:\Program Files" as "C:Program Files".
    for token in _STRING_OR_COMMENT.finditer(text):
        if token[0][0] != "/" and (stray := _BEFORE_STRAY_BACKSLASH.match(token[0])):
            place = _place(text, token.start() + stray.end())
            raise UnreadableFile(file, f"{place}: a backslash must be written twice (\\\\), or as /")
    import json5

    value, problem, position = json5.parse(text, **hooks)
    if problem is None:
        return value
    if "recursion" in problem:
        raise RecursionError
    raise UnreadableFile(file, f"{_place(text, position)}: {_syntax_cause(text, position)}")


def _blank(token: re.Match[str]) -> str:
    """Strings stay, and so does the place of everything else. A comment that never ends is an error."""
    is_kept = token[0][0] in "\"'" or (token[0].startswith("/*") and not token[0].endswith("*/"))
    return token[0] if is_kept else " " * len(token[0])


def _syntax_cause(text: str, position: int) -> str:
    if position >= len(text):
        return "the file ends too early"
    if re.search("[\u201c\u201d\u2018\u2019]", text[max(0, position - 1) : position + 1]):
        return "use straight quotes, not typographic ones"
    if text[position] in "\r\n":
        return "a quote is not closed"
    return f"unexpected {text[position]!r}" + (
        "; is a comma missing before it?" if text[position] == '"' else ""
    )


def _place(text: str, position: int) -> str:
    line, column = text.count("\n", 0, position) + 1, position - text.rfind("\n", 0, position)
    return f"line {line}, column {column}"
