"""Events: facts in the past tense, one module for each area.

A tag is for good. A new field needs a default, and none is named seq, index, time, run, server or type.
"""

from mcpledger.events.specs import Value


class Event(Value, frozen=True, tag_field="type"):
    def describe(self) -> str:
        """The event for a person, in one line and without its tag."""
        return str(getattr(self, "reason", ""))


def tag_of(value: Value) -> str:
    return str(value.__struct_config__.tag)
