"""Compares names as people mistype them, so that a restriction holds across case and separators."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache


@lru_cache(maxsize=65_536)
def folded(name: str) -> str:
    """A name without case or separators: `drop-table`, `dropTable` and `DROP_TABLE` are all `droptable`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name


@lru_cache(maxsize=65_536)
def snake_case(name: str) -> str:
    """A name or glob as lower-case words joined by `_`. The words stay apart: `set_*` is not `settings`."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).casefold()
    return re.sub(r"(?:[^\w*]|_)+", "_", words).strip("_")


def nearest(name: str, candidates: Iterable[str], cutoff: float = 0.75) -> str:
    """The candidate that `name` most resembles, or "" if none is close."""
    by_folded = {folded(candidate): candidate for candidate in candidates}
    close = difflib.get_close_matches(folded(name), by_folded, n=1, cutoff=cutoff)
    return by_folded[close[0]] if close else ""


def did_you_mean(candidate: str) -> str:
    return f"; did you mean {candidate}?" if candidate else ""
