"""Patterns in which `*` is the only special character."""

import fnmatch
import re
from collections.abc import Callable
from functools import lru_cache, partial


@lru_cache(maxsize=4_096)
def glob(pattern: str) -> Callable[[str], bool]:
    start, star, rest = pattern.partition("*")
    if not rest:  # Nearly all are, and compiling a thousand patterns would take 0.1 s.
        return lambda text: text.startswith(start) if star else text == start
    return partial(fnmatch.fnmatchcase, pat=re.sub(r"[?\[]", r"[\g<0>]", pattern))
