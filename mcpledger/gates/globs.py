"""Patterns in which `*` is the only special character."""

import fnmatch
import re
from collections.abc import Callable
from functools import lru_cache, partial


@lru_cache(maxsize=4_096)
def glob(pattern: str) -> Callable[[str], bool]:
    if "*" not in pattern:
        return lambda text: text == pattern
    return partial(fnmatch.fnmatchcase, pat=re.sub(r"[?\[]", r"[\g<0>]", pattern))
