"""What reading the configuration and keeping the gates brings to light."""

from mcpledger.events.kinds import Event


class ConfigWarning(Event, frozen=True, tag="config-warning"):
    """Something in a file was read differently than it may have been meant."""

    reason: str
    file: str = ""

    def describe(self) -> str:
        return f"{self.file}: {self.reason}" if self.file else self.reason
