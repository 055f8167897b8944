"""Finds tools by keywords: BM25 over an SQLite FTS5 index in memory."""

import re
import sqlite3
from collections.abc import Iterable

from mcpledger.actors.facts import object_at, text_at
from mcpledger.tools.values import Tool

_TERMS_MAX = 32
_TEXT_CHARS_MAX = 2_048
_SPACELESS = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese have no spaces, so a character is a word.
_WORD = re.compile(rf"[{_SPACELESS}]|[^\W_{_SPACELESS}]+")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_FILLER_WORDS = "a an and any are as at be by can for from i in into is it mcp me my of on or some that the"
_FILLER = frozenset([*_FILLER_WORDS.split(), "this", "to", "tool", "tools", "want", "with"])
_TABLE = """CREATE VIRTUAL TABLE tools USING fts5(
    name, server, description, arguments, tokenize = 'porter unicode61 remove_diacritics 2')"""
_QUERY = "SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 8, 4, 1, 0.5), rowid LIMIT ?"


class ToolIndex:
    """One thread at a time may use it."""

    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute(_TABLE)
        self._rows: dict[tuple[str, str], int] = {}  # By name and hash.
        self._names: dict[int, str] = {}
        self._by_name: dict[str, list[str]] = {}  # Full and own names, in lower case.
        self._last_row = 0

    def update(self, tools: Iterable[Tool]) -> None:
        """Only what differs from the last time is indexed."""
        wanted = {(tool.name, tool.hash): tool for tool in tools}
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
            if len(found) < limit and (expression := _expression(terms, as_prefixes)):
                rows = self._db.execute(_QUERY, (expression, limit))
                found |= dict.fromkeys(self._names[row] for (row,) in rows)
        return list(found)[:limit]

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


def _expression(terms: list[str], as_prefixes: bool) -> str:
    """Every word is quoted, so nothing in a query is FTS5's own syntax."""

    def quoted(word: str) -> str:
        return f'"{word}"*' if as_prefixes and len(word) > 2 else f'"{word}"'

    def whole(word: str) -> str:
        parts = [quoted(part) for part in _words(word) if part not in _FILLER]
        return f"({parts[0]} OR ({' AND '.join(parts[1:])}))" if len(parts) > 1 else "".join(parts)

    words = dict.fromkeys(word for term in terms for word in _words(term) if word not in _FILLER)
    required = [whole(word) for term in terms if term.startswith("+") for word in _WORD.findall(term)]
    wanted = " OR ".join(map(quoted, list(words)[:_TERMS_MAX]))
    return wanted and " AND ".join([*filter(None, required[:_TERMS_MAX]), f"({wanted})"])
