"""Patterns in which `*` is the only special character."""

from collections.abc import Callable


def glob(pattern: str) -> Callable[[str], bool]:
    """The test takes time in proportion to the text, however many stars there are."""
    if "*" not in pattern:
        return lambda text: text == pattern
    first, *middle, last = pattern.split("*")
    if not middle and not last:
        return lambda text: text.startswith(first)

    def matches(text: str) -> bool:
        position, end = len(first), len(text) - len(last)
        if position > end or not text.startswith(first) or not text.endswith(last):
            return False
        for part in middle:
            position = text.find(part, position, end)
            if position < 0:
                return False
            position += len(part)
        return True

    return matches
