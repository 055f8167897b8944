"""Retention, shipping and telemetry."""

from typing import TypedDict

from mcpledger.host.gating import Gating


class UpkeepOptions(TypedDict, total=False):
    pass


class Upkeep(Gating):
    pass
