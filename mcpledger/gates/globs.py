"""Patterns in which `*` is the only special character."""

import fnmatch
import re
from collections.abc import Callable
from functools import lru_cache, partial

from mcpledger.config.spelling import folded, snake_case


@lru_cache(maxsize=4_096)
def glob(pattern: str) -> Callable[[str], bool]:
    return partial(fnmatch.fnmatchcase, pat=re.sub(r"[?\[]", r"[\g<0>]", pattern))


@lru_cache(maxsize=4_096)
def loose_glob(pattern: str) -> Callable[[str], bool]:
    """As `glob`, ignoring case and separators. Since `.` is a separator, `.*` works like `*`."""
    if "*" not in pattern:
        return lambda name: folded(name) == folded(pattern)
    as_written, by_words = glob(pattern.casefold()), glob(snake_case(pattern))
    return lambda name: as_written(name.casefold()) or by_words(snake_case(name))
