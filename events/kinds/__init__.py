"""Events: facts in the past tense, one module for each area.

A tag never changes. A new field needs a default, and none is named seq, index, time, run, server or type.
"""

from mcpledger.events.specs import Value


class StoredEvent(Value, frozen=True, tag_field="type"):
    """Something that happened. Each subclass with a tag is a type that the log can hold."""

    def describe(self) -> str:
        """Return one line for a person, to be shown after the tag."""
        return str(getattr(self, "reason", ""))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def with_detail(text: str, detail: str) -> str:
    return f"{text}: {detail}" if detail else text


def tag_of(value: Value) -> str:
    return str(value.__struct_config__.tag)
