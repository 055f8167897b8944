"""Ranks tools for a query: exact names, then BM25 over an SQLite FTS5 index, blended with similarities."""

import re
import sqlite3
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import combinations, islice

from mcpledger.actors.codec.facts import object_at, text_at
from mcpledger.events.errors import ConfigError
from mcpledger.tools.values import Tool

_TERMS_MAX = 32
_SCORED_MAX = 500  # Scoring a tool costs ten times as much as matching it.
_PAIRED_MAX = 5
_CANDIDATES = 50
_KEYWORD_WEIGHT = 0.15  # Beside similarity. Tuned on ToolE.
_RELATED = 0.2  # The least similarity of a tool that shares no keyword with the query.
_CONVINCING = 0.3  # The least similarity of the best tool, if none shares a keyword.
_PUNCTUATION = "\"'`()[]{}<>.;:?!+*"
_IN_NAMES = "{name server}: "
TEXT_CHARS_MAX = 2_048
_SPACELESS = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese have no spaces, so a character is a word.
_WORD = re.compile(rf"[{_SPACELESS}]|[^\W_{_SPACELESS}]+")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_FILLER_WORDS = "a an and any are as at be by can for from i in into is it mcp me my of on or some that the"
_FILLER = frozenset([*_FILLER_WORDS.split(), "this", "to", "tool", "tools", "want", "with"])
# Not "search", "find", "fetch", "read" or "write": such tools take any subject.
_VERB_WORDS = "add create delete edit get list make new remove set show update"
_GERUNDS = "adding creating deleting editing getting making removing showing updating"
_VERBS = frozenset([*_VERB_WORDS.split(), *_GERUNDS.split()])
_TABLE = """CREATE VIRTUAL TABLE tools USING fts5(
    name, server, description, arguments, tokenize = 'porter unicode61 remove_diacritics 2')"""
_COUNT = f"SELECT count(*) FROM (SELECT 1 FROM tools WHERE tools MATCH ? LIMIT {_SCORED_MAX})"
_ALL = "SELECT rowid FROM tools WHERE tools MATCH ?"
_BEST = f"""SELECT rowid, score FROM (
    SELECT rowid, bm25(tools, 8, 4, 1, 0.5) AS score FROM tools WHERE tools MATCH ? LIMIT {_SCORED_MAX}
) ORDER BY score, rowid LIMIT ?"""


class ToolIndex:
    """A keyword index of tools, in memory. One thread at a time may use it."""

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
        self._all: set[str] = set()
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
        self._all, self._by_name = set(self._names.values()), {}
        for tool in wanted.values():
            for name in {tool.name.lower(), tool.own_name.lower()}:
                self._by_name.setdefault(name, []).append(tool.name)

    def named(self, name: str) -> list[str]:
        """The tools with this full name, or that their servers call so."""
        found = self._by_name.get(name.strip().lower(), [])
        return [name.strip()] if name.strip() in found else found

    def search(self, query: str, limit: int, similarities: Mapping[str, float] | None = None) -> list[str]:
        """The tools that the query names, then the best matches. A word after `+` must be there.

        `similarities` says how close each tool is to the query in meaning, the closest first.
        """
        query = query[:TEXT_CHARS_MAX]
        terms = query.split()[:_TERMS_MAX]
        eligible = self._eligible(terms)
        scores = self._keyword_scores(terms, limit, max(limit, _CANDIDATES))
        if similarities:
            scores = _blended(scores, similarities, eligible, limit)
        named = self._named_among(query, eligible, scores)
        return list(dict.fromkeys([*self.named(query), *named, *scores]))[:limit]

    def _eligible(self, terms: list[str]) -> Container[str]:
        """The names of the tools that have every required word."""
        required = " AND ".join(_parse(terms, as_prefixes=True)[0])
        return {self._names[row] for (row,) in self._db.execute(_ALL, (required,))} if required else self._all

    def _named_among(self, query: str, eligible: Container[str], scores: Mapping[str, float]) -> list[str]:
        """The best tool of each name in the query, and then other servers' tools of those names.

        A name that is an ordinary word, such as `search`, may be there by chance, so it gets one place only.
        """
        identifiers, words, namesakes = [], [], []
        for term in dict.fromkeys(term.strip(_PUNCTUATION) for term in re.split(r"[\s,]+", query)):
            tools = [name for name in self.named(term) if name in eligible]
            tools.sort(key=lambda name: -scores.get(name, 0))
            if term.isalpha() and not _HUMP.search(term):
                words += tools[:1]
            else:
                identifiers += tools[:1]
                namesakes += tools[1:]
        return [*identifiers, *words, *namesakes]

    def _keyword_scores(self, terms: list[str], enough: int, most: int) -> dict[str, float]:
        """BM25 by name, the best first. Beginnings of words fill the places left over."""
        found: dict[str, float] = {}
        for as_prefixes in (False, True):
            required, words = _parse(terms, as_prefixes)
            # A verb alone is no match: "create a playlist" must not find every `create_*` tool.
            subjects = [word for word in words if word.strip('"*') not in _VERBS]
            if subjects and len(subjects) < len(words):
                required.append(_any(subjects))
            for expression in self._groups(required, words) if words else ():
                for row, score in self._db.execute(_BEST, (" AND ".join([*required, expression]), most)):
                    found.setdefault(self._names[row], -score)
                if len(found) >= enough:
                    return found
        return found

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


def summary_of(tool: Tool) -> str:
    """The text that stands for a tool in search by meaning."""
    name = " ".join(_WORD.findall(_HUMP.sub(" ", f"{tool.server} {tool.own_name}")))
    return f"{name}: {tool.description}"[:TEXT_CHARS_MAX]


def _blended(
    keywords: Mapping[str, float], similarities: Mapping[str, float], eligible: Container[str], limit: int
) -> dict[str, float]:
    """Scores that mix keywords with meaning, the best first. Empty if nothing fits."""
    closest = list(islice((name for name in similarities if name in eligible), limit))
    if not keywords and not (closest and similarities[closest[0]] >= _CONVINCING):
        return {}
    best = max(keywords.values(), default=0) or 1
    scores = {
        name: (1 - _KEYWORD_WEIGHT) * similarities.get(name, 0)
        + _KEYWORD_WEIGHT * keywords.get(name, 0) / best
        for name in (*keywords, *(name for name in closest if similarities[name] >= _RELATED))
    }
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


def _words(text: str) -> list[str]:
    """`get_GitHubUser` gives get, githubuser, git, hub and user."""
    words = []
    for word in _WORD.findall(text[:TEXT_CHARS_MAX]):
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
