"""Other hosts' configuration: where it is, and each entry as `.mcp.json` spells it."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from mcpledger.actors.codec.facts import object_at
from mcpledger.actors.platforms import HOME_VARIABLE
from mcpledger.config.documents import Notes, UnreadableFile, parse_object, read_text
from mcpledger.config.entries import BadEntry, Warn, read_entry
from mcpledger.config.sources import server_map, sources_of, wrappers_in
from mcpledger.config.variables import REFERENCE, variable_for

Raw = dict[str, Any]

_EDITOR_VARIABLES = {
    "workspaceFolder": "${CLAUDE_PROJECT_DIR:-.}",
    "workspaceRoot": "${CLAUDE_PROJECT_DIR:-.}",
    "userHome": f"${{{HOME_VARIABLE}}}",
    "pathSeparator": os.sep,
    "/": os.sep,
}
_CLINE = "User/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json"


def _as_is(entry: Raw, name: str, document: Raw) -> None:
    pass


def _from_cline(entry: Raw, name: str, document: Raw) -> None:
    _seconds(entry, "timeout", "timeout")
    if "transportType" in entry:
        entry.setdefault("type", entry.pop("transportType"))


def _from_gemini(entry: Raw, name: str, document: Raw) -> None:
    if entry.get("httpUrl"):
        entry.update(type="http", url=entry.pop("httpUrl"))
    elif entry.get("url"):
        entry.setdefault("type", "sse")
    entry.update(_each_text(entry, lambda text: re.sub(r"\$([A-Z_][A-Z0-9_]*)\b", r"${\1}", text)))
    allowed, excluded = (object_at(document, "mcp").get(key) for key in ("allowed", "excluded"))
    if (isinstance(allowed, list) and name not in allowed) or (
        isinstance(excluded, list) and name in excluded
    ):
        entry["disabled"] = True


def _from_codex(entry: Raw, name: str, document: Raw) -> None:
    _seconds(entry, "tool_timeout_sec", "timeout")
    _seconds(entry, "startup_timeout_sec", "startupTimeout")
    if "startup_timeout_ms" in entry:
        entry["startupTimeout"] = entry.pop("startup_timeout_ms")
    entry.pop("env_vars", None)  # Names to pass on; here a server inherits the environment.
    headers = dict(object_at(entry.pop("http_headers", None)))
    headers |= {key: f"${{{name}}}" for key, name in object_at(entry.pop("env_http_headers", None)).items()}
    if variable := entry.pop("bearer_token_env_var", None):
        headers["Authorization"] = f"Bearer ${{{variable}}}"
    if headers:
        entry["headers"] = headers
    if "url" in entry:
        entry["type"] = "http"


@dataclass(frozen=True)
class OtherHost:
    in_home: tuple[str, ...] = ()
    in_app_data: tuple[str, ...] = ()
    in_project: tuple[str, ...] = ()
    adapt: Callable[[Raw, str, Raw], None] = _as_is

    def user_files(self) -> list[Path]:
        import platformdirs

        app_data = platformdirs.user_config_path(roaming=True)
        return [Path.home() / file for file in self.in_home] + [app_data / file for file in self.in_app_data]

    def project_files(self, project: Path) -> list[Path]:
        return [project / file for file in self.in_project]


OTHER_HOSTS = {
    "claude-desktop": OtherHost(in_app_data=("Claude/claude_desktop_config.json",)),
    "cursor": OtherHost((".cursor/mcp.json",), in_project=(".cursor/mcp.json",)),
    "vscode": OtherHost(in_app_data=("Code/User/mcp.json",), in_project=(".vscode/mcp.json",)),
    "windsurf": OtherHost((".codeium/windsurf/mcp_config.json",)),
    "gemini": OtherHost(
        (".gemini/settings.json",), in_project=(".gemini/settings.json",), adapt=_from_gemini
    ),
    "codex": OtherHost((".codex/config.toml",), in_project=(".codex/config.toml",), adapt=_from_codex),
    "cline": OtherHost(
        (".cline/data/settings/cline_mcp_settings.json",), (f"Code/{_CLINE}",), adapt=_from_cline
    ),
}


def read_other(host: OtherHost, path: Path, notes: Notes) -> dict[str, Raw | BadEntry]:
    """Each entry, converted, or why it could not be. Raises `UnreadableFile`."""
    import tomllib

    text = read_text(path)
    try:
        is_toml = path.suffix.lower() == ".toml"
        document = tomllib.loads(text, parse_float=Decimal) if is_toml else parse_object(text, path, notes)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UnreadableFile(path, str(error)) from None
    # These files hold other settings too, and often no server.
    has_servers = wrappers_in(document) or object_at(document, "mcp", "servers")
    converted: dict[str, Raw | BadEntry] = {}
    for source in sources_of(server_map(document, str(path), notes) if has_servers else {}, "", "", notes):

        def warn(reason: str, server: str = source.name) -> None:
            notes.warn(path, reason, server)

        try:
            converted[source.name] = _convert(host, source.name, source.raw, document, warn)
        except BadEntry as problem:
            converted[source.name] = problem
    return converted


def _convert(host: OtherHost, name: str, raw: object, document: Raw, warn: Warn) -> Raw:
    def respell(found: re.Match[str]) -> str:
        kind, _, key = found["name"].partition(":")
        if kind == "input":
            key = variable_for(key)
            warn(f"{found[0]} became ${{{key}}}; set that variable")
        if kind in ("env", "input") and key:
            return found[0].replace(found["name"], key, 1)
        return _EDITOR_VARIABLES.get(kind, found[0])

    if not isinstance(raw, dict):
        raise BadEntry("the entry is not an object")
    entry = {key: value for key, value in raw.items() if value is not None}
    host.adapt(entry, name, document)
    if "serverUrl" in entry:
        entry.setdefault("url", entry.pop("serverUrl"))
    entry = _each_text(entry, lambda text: REFERENCE.sub(respell, text))
    read = read_entry(entry, warn)
    for ignored in ("transport", "autoApprove", "alwaysAllow", "trust"):
        if not isinstance(entry.get(ignored), dict):
            entry.pop(ignored, None)
    # What Claude Code insists on: a type, and text for every value.
    strict = {"command": read.command, "args": list(read.args), "env": read.env, "headers": read.headers}
    rest = {key: value for key, value in entry.items() if key != "type"}
    return {"type": read.transport} | rest | {key: value for key, value in strict.items() if value}


def _seconds(entry: Raw, key: str, ours: str) -> None:
    try:
        if key in entry:
            entry[ours] = round(float(str(entry.pop(key))) * 1000)
    except (ValueError, OverflowError):
        raise BadEntry(f"{key} must be a number of seconds") from None


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    if isinstance(value, int | float | Decimal | None):
        return value
    return change(str(value))  # TOML also has dates.
