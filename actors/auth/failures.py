"""The one error that leaves this package."""

from typing import Literal

Outcome = Literal["needs-login", "unreachable", "refused"]


class AuthFailure(Exception):
    """No credentials could be had. `outcome` says whether a person, patience or a new entry would help."""

    def __init__(self, cause: str, outcome: Outcome = "needs-login") -> None:
        super().__init__(cause.encode(errors="replace").decode())  # It goes into the log.
        self.outcome = outcome
