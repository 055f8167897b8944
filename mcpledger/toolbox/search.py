"""Finds tools by keywords: BM25 over an SQLite FTS5 index in memory."""

import re
import sqlite3
from collections.abc import Iterable, Iterator
from itertools import combinations

from mcpledger.actors.codec.facts import object_at, text_at
from mcpledger.events.errors import ConfigError
from mcpledger.tools.values import Tool

_TERMS_MAX = 32
_SCORED_MAX = 500  # Scoring a tool costs ten times as much as matching it.
_PAIRED_MAX = 5
_IN_NAMES = "{name server}: "
_TEXT_CHARS_MAX = 2_048
_SPACELESS = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese have no spaces, so a character is a word.
_WORD = re.compile(rf"[{_SPACELESS}]|[^\W_{_SPACELESS}]+")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_FILLER_WORDS = "a an and any are as at be by can for from i in into is it mcp me my of on or some that the"
_FILLER = frozenset([*_FILLER_WORDS.split(), "this", "to", "tool", "tools", "want", "with"])
_TABLE = """CREATE VIRTUAL TABLE tools USING fts5(
    name, server, description, arguments, tokenize = 'porter unicode61 remove_diacritics 2')"""
_COUNT = f"SELECT count(*) FROM (SELECT 1 FROM tools WHERE tools MATCH ? LIMIT {_SCORED_MAX})"
_BEST = f"""SELECT rowid FROM (
    SELECT rowid, bm25(tools, 8, 4, 1, 0.5) AS score FROM tools WHERE tools MATCH ? LIMIT {_SCORED_MAX}
) ORDER BY score, rowid LIMIT ?"""


class ToolIndex:
    """One thread at a time may use it."""

    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        try:
            self._db.execute(_TABLE)
        except sqlite3.OperationalError:
            self._db.close()
            raise ConfigError(
                f"tool search needs SQLite 3.27 or newer with FTS5, and this is {sqlite3.sqlite_version}; "
                "set ENABLE_TOOL_SEARCH=false"
            ) from None
        self._rows: dict[tuple[str, str], int] = {}  # By name and hash.
        self._names: dict[int, str] = {}
        self._by_name: dict[str, list[str]] = {}  # Full and own names, in lower case.
        self._last_row = 0

    def update(self, tools: Iterable[Tool]) -> None:
        """Only what differs from the last time is indexed."""
        wanted = {(tool.name, tool.digest): tool for tool in tools}
        last_row = self._last_row
        with self._db:
            for key in self._rows.keys() - wanted.keys():
                row = self._rows.pop(key)
                del self._names[row]
                self._db.execute("DELETE FROM tools WHERE rowid = ?", (row,))
            for key, tool in wanted.items():
                if key not in self._rows:
                    row = self._last_row = self._rows[key] = self._last_row + 1
                    self._names[row] = tool.name
                    columns = "rowid, name, server, description, arguments"
                    self._db.execute(f"INSERT INTO tools({columns}) VALUES (?,?,?,?,?)", (row, *_texts(tool)))
            if self._last_row - last_row > _SCORED_MAX:
                self._db.execute("INSERT INTO tools(tools) VALUES ('optimize')")
        self._by_name = {}
        for tool in wanted.values():
            for name in {tool.name.lower(), tool.own_name.lower()}:
                self._by_name.setdefault(name, []).append(tool.name)

    def named(self, name: str) -> list[str]:
        """The tools with this full name, or that their servers call so."""
        found = self._by_name.get(name.strip().lower(), [])
        return [name.strip()] if name.strip() in found else found

    def search(self, query: str, limit: int) -> list[str]:
        """The best first. A word after `+` must be there. Beginnings of words fill the places left over."""
        found = dict.fromkeys(self.named(query))
        terms = query[:_TEXT_CHARS_MAX].split()[:_TERMS_MAX]
        for as_prefixes in (False, True):
            required, words = _parse(terms, as_prefixes)
            for expression in self._groups(required, words) if words and len(found) < limit else ():
                rows = self._db.execute(_BEST, (" AND ".join([*required, expression]), limit))
                found |= dict.fromkeys(self._names[row] for (row,) in rows)
                if len(found) >= limit:
                    break
        return list(found)[:limit]

    def _groups(self, required: list[str], words: list[str]) -> Iterator[str]:
        """All matches, or if they are too many to score, groups of them from the likeliest down."""

        def are_few(expression: str) -> bool:
            (count,) = self._db.execute(_COUNT, (" AND ".join([*required, expression]),)).fetchone()
            return bool(count < _SCORED_MAX)

        if not are_few(_any(words)):
            every = f"({' AND '.join(words)})"
            yield _IN_NAMES + every
            if rare := _any(filter(are_few, words)):
                yield f"{rare} AND {_any(words)}"
            if len(words) > 2:
                pairs = combinations(words[:_PAIRED_MAX], 2)
                yield _IN_NAMES + _any(f"({one} AND {other})" for one, other in pairs)
            yield every
            yield _IN_NAMES + _any(words)
        yield _any(words)

    def close(self) -> None:
        self._db.close()


def _words(text: str) -> list[str]:
    """`get_GitHubUser` gives get, githubuser, git, hub and user."""
    words = []
    for word in _WORD.findall(text[:_TEXT_CHARS_MAX]):
        words.append(word.lower())
        if not word[1:].islower() and len(parts := _HUMP.split(word)) > 1:
            words += map(str.lower, parts)
    return words


def _texts(tool: Tool) -> list[str]:
    about = f"{text_at(tool.definition, 'title')} {tool.description}"
    arguments = " ".join(object_at(tool.input_schema, "properties"))
    parts = (tool.own_name, tool.server, about, arguments)
    return [" ".join(word for word in _words(part) if word not in _FILLER) for part in parts]


def _any(expressions: Iterable[str]) -> str:
    joined = " OR ".join(expressions)
    return joined and f"({joined})"


def _parse(terms: list[str], as_prefixes: bool) -> tuple[list[str], list[str]]:
    """What must match, and what ranks. Every word is quoted, so nothing in a query is FTS5's syntax."""

    def quoted(word: str) -> str:
        return f'"{word}"*' if as_prefixes and len(word) > 2 else f'"{word}"'

    def whole(word: str) -> str:
        parts = [quoted(part) for part in _words(word) if part not in _FILLER]
        return f"({parts[0]} OR ({' AND '.join(parts[1:])}))" if len(parts) > 1 else "".join(parts)

    words = dict.fromkeys(word for term in terms for word in _words(term) if word not in _FILLER)
    required = [whole(word) for term in terms if term.startswith("+") for word in _WORD.findall(term)]
    return list(filter(None, required))[:_TERMS_MAX], list(map(quoted, words))[:_TERMS_MAX]
