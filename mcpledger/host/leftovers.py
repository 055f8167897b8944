"""Processes that a killed host left behind."""

from mcpledger.host.gating import Gating


class Leftovers(Gating):
    pass
