"""Signing in, and staying signed in."""

from mcpledger.events.kinds import Event


class NeedsAuth(Event, frozen=True, tag="needs-auth"):
    """A person must sign in before the server can be used."""

    reason: str


class CredentialsRenewed(Event, frozen=True, tag="credentials-renewed"):
    """A token was refreshed or stepped up, or the headers helper ran again."""

    reason: str = ""


class StepUpNeeded(Event, frozen=True, tag="step-up-needed"):
    """The server wants a wider scope than the token has."""

    scope: str = ""

    def describe(self) -> str:
        return self.scope


class SignedIn(Event, frozen=True, tag="signed-in"):
    """Somebody signed in."""

    account: str
    who: str = ""

    def describe(self) -> str:
        return self.who and f"by {self.who}"


class SignedOut(Event, frozen=True, tag="signed-out"):
    """Somebody signed out."""

    who: str = ""

    def describe(self) -> str:
        return self.who and f"by {self.who}"
