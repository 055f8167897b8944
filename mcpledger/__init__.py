"""An MCP host core that stays up, keeps an audit log and replays its connection bugs."""

from mcpledger.config.locations import Locations
from mcpledger.config.options import ApprovalRequest, PermissionRequest
from mcpledger.events.errors import (
    CallTimeout,
    ConfigError,
    HostError,
    LogUnavailable,
    OutcomeUnknown,
    PermissionDenied,
    ServerError,
    ServerUnavailable,
    UnknownTool,
)
from mcpledger.events.version import __version__
from mcpledger.host.answering import ElicitRequest
from mcpledger.host.assembly import Host, open_host
from mcpledger.store.history import Event
from mcpledger.tools.values import Progress, ServerStatus, Tool, ToolResult

__all__ = [
    "ApprovalRequest",
    "CallTimeout",
    "ConfigError",
    "ElicitRequest",
    "Event",
    "Host",
    "HostError",
    "Locations",
    "LogUnavailable",
    "OutcomeUnknown",
    "PermissionDenied",
    "PermissionRequest",
    "Progress",
    "ServerError",
    "ServerStatus",
    "ServerUnavailable",
    "Tool",
    "ToolResult",
    "UnknownTool",
    "__version__",
    "open_host",
]
