"""What an agent's loop and its model use."""

from typing import TypedDict

from mcpledger.host.gating import Gating


class AgentOptions(TypedDict, total=False):
    pass


class Agent(Gating):
    pass
