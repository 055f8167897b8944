"""Signing in to servers."""

from typing import TypedDict

from mcpledger.host.gating import Gating


class SignInOptions(TypedDict, total=False):
    pass


class SignIn(Gating):
    pass
