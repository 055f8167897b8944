"""From an effect and the bytes behind its handles to a body and headers. It does no I/O."""

import base64
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from mcpledger.actors.codec.header_params import Mirrored, mirrored_values
from mcpledger.actors.machine.state import MODERN
from mcpledger.events.effects import Send
from mcpledger.events.version import __version__

META = "io.modelcontextprotocol/"
_CLIENT = {"name": "mcpledger", "version": __version__}
_CAPABILITIES: dict[str, dict[str, Any]] = {
    "roots": {},
    "elicitation": {"form": {}, "url": {}},
    "sampling": {},
}
_HEADER_SAFE = re.compile(r"([!-~]([ -~]*[!-~])?)?")

_encode = msgspec.json.Encoder().encode


class Encoder:
    def __init__(self, offers: tuple[str, ...]) -> None:
        self._capabilities = {name: _CAPABILITIES[name] for name in offers}
        self._modern_meta: dict[str, Any] = {
            f"{META}clientInfo": msgspec.Raw(_encode(_CLIENT)),
            f"{META}clientCapabilities": msgspec.Raw(_encode(self._capabilities)),
        }

    def request(self, send: Send, cursor: Any, uris: list[str]) -> bytes:
        """One of the host's own requests."""
        params: dict[str, Any] = {} if cursor is None else {"cursor": cursor}
        if send.method == "initialize":
            params = {
                "protocolVersion": send.revision,
                "capabilities": self._capabilities,
                "clientInfo": _CLIENT,
            }
        elif send.method == "subscriptions/listen":
            wanted: dict[str, Any] = {f"{topic}ListChanged": True for topic in send.topics}
            params = {"notifications": wanted | ({"resourceSubscriptions": uris} if uris else {})}
        elif uris:
            params = {"uri": uris[0]}
        if send.revision in MODERN:
            params["_meta"] = {f"{META}protocolVersion": send.revision} | self._modern_meta
        message: dict[str, Any] = {"jsonrpc": "2.0", "id": send.request, "method": send.method}
        if send.method.startswith("notifications/"):
            del message["id"]
        return _encode(message | {"params": params} if params else message)

    def call(self, send: Send, params: bytes, continuation: bytes, meta: Mapping[str, Any]) -> bytes:
        """`params` and `continuation` are encoded objects: large arguments are encoded only once."""
        full_meta = {**meta, "progressToken": send.request}
        if send.revision in MODERN:
            full_meta[f"{META}protocolVersion"] = send.revision
            full_meta |= self._modern_meta
            full_meta[f"{META}logLevel"] = "info"
        members = params[1:-1] + b"," + continuation[1:-1] if len(continuation) > 2 else params[1:-1]
        template = b'{"jsonrpc":"2.0","id":%d,"method":%b,"params":{%b,"_meta":%b}}'
        return template % (send.request, _encode(send.method), members, _encode(full_meta))


def cancellation(request: int) -> bytes:
    return _encode({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": request}})


def response(question_id: Any, result: Any, error_code: int, error: str) -> bytes:
    outcome = {"error": {"code": error_code, "message": error}} if error_code else {"result": result}
    return _encode({"jsonrpc": "2.0", "id": question_id} | outcome)


def protocol_headers(revision: str, method: str = "") -> dict[str, str]:
    if method == "initialize":
        return {}  # No revision has been agreed yet.
    headers = {"MCP-Protocol-Version": revision}
    if method and revision in MODERN:
        headers["Mcp-Method"] = method
    return headers


def call_headers(name: str, mirrored: Mirrored, params: bytes) -> dict[str, str]:
    headers = {"Mcp-Name": _header_value(name)}
    if mirrored:
        arguments = msgspec.json.decode(params).get("arguments")
        for header, value in mirrored_values(mirrored, arguments).items():
            headers[f"Mcp-Param-{header}"] = _header_value(value)
    return headers


def _header_value(text: str) -> str:
    if _HEADER_SAFE.fullmatch(text) and not (text.startswith("=?base64?") and text.endswith("?=")):
        return text
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="
