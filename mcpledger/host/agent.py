"""What an agent's loop and its model use."""

from typing import TypedDict

from mcpledger.host.browsing import Browsing


class AgentOptions(TypedDict, total=False):
    pass


class Agent(Browsing):
    pass
