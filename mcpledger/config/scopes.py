"""Collects every entry that a host could use, strongest scope first."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mcpledger.actors.codec.facts import object_at
from mcpledger.config.documents import Notes, UnreadableFile, argument_text, parse_object, read_object
from mcpledger.config.locations import Locations, checkout_root
from mcpledger.config.options import ConfigOptions, several
from mcpledger.config.plugins import Plugin
from mcpledger.config.settings import Settings
from mcpledger.config.sources import Source, server_map, sources_of
from mcpledger.config.userfile import UserFile
from mcpledger.events.errors import ConfigError
from mcpledger.events.specs import Verdict

ASK_ADMINISTRATOR = "ask the administrator of this machine"


def reads_project(options: ConfigOptions) -> bool:
    """Whether the user's and the project's files are read: not if a program names servers but no project."""
    names_servers = options.get("servers") is not None or options.get("mcp_config")
    return options.get("project") is not None or not names_servers


@dataclass(frozen=True, repr=False)
class Scopes:
    """Reads the entries of each scope."""

    options: ConfigOptions
    project: Path
    locations: Locations
    settings: Settings
    user_file: UserFile
    plugins: list[Plugin]
    notes: Notes

    def sources(self) -> tuple[list[Source], Verdict | None]:
        """All entries, and the verdict that excludes the scopes that a user writes, if managed files do."""
        managed, exclusion = self._managed()
        others = self._from_options()
        if not self.options.get("strict_mcp_config"):
            others += self._from_files()
            others += [source for plugin in self.plugins for source in plugin.sources(self.notes)]
            others += self._connectors()
        exempt_scope = "connector" if self.settings.managed.first("allowAllClaudeAiMcps") is True else ""
        return managed + [
            replace(source, excluded=exclusion) if exclusion and source.scope != exempt_scope else source
            for source in others
        ], exclusion or self._plugins_only()

    def _managed(self) -> tuple[list[Source], Verdict | None]:
        path = self.locations.managed / "managed-mcp.json"
        sources, reason = [], ""
        try:
            if (document := read_object(path, self.notes)) is not None:
                sources = self._in_file(document, "managed", str(path))
                reason = "only the servers in managed-mcp.json may run"
        except UnreadableFile as error:
            self.notes.warn(path, f"{error.problem}; no server starts until this managed file can be read")
            reason = f"managed-mcp.json cannot be read: {error.problem}"
        for layer in self.settings.managed.having("managedMcpServers"):
            for source in sources_of(layer.get("managedMcpServers"), "managed", layer.file, self.notes):
                if "command" in object_at(source.raw):
                    self.notes.warn(
                        layer.file, f"managedMcpServers takes no command; {source.name!r} is skipped"
                    )
                else:
                    sources.append(source)
        return sources, _exclusion("managed-mcp.json", str(path), reason) if reason else None

    def _in_file(self, document: dict[str, Any], scope: str, file: str) -> list[Source]:
        return sources_of(server_map(document, file, self.notes), scope, file, self.notes)

    def _from_options(self) -> list[Source]:
        servers = self.options.get("servers") or {}
        if not isinstance(servers, Mapping):
            raise ConfigError("servers= must map names to entries")
        sources = sources_of(servers, "code", "", self.notes)
        for config in reversed(several(self.options.get("mcp_config"))):
            file, text = argument_text(config, "--mcp-config")
            sources += self._in_file(parse_object(text, file, self.notes), "mcp-config", file)
        return sources

    def _from_files(self) -> list[Source]:
        if not reads_project(self.options):
            return []
        user_path, path = str(self.locations.user_file), self.project / ".mcp.json"
        sources = []
        for section in self.user_file.sections:
            sources += sources_of(section.get("mcpServers"), "local", user_path, self.notes)
        checkout_file = checkout_root(self.project) / ".mcp.json"
        if os.path.exists(checkout_file) and not os.path.lexists(path):
            self.notes.warn(
                checkout_file, f"it is not read from a folder below; work in {checkout_file.parent} to use it"
            )
        try:
            sources += self._in_file(read_object(path, self.notes) or {}, "project", str(path))
        except UnreadableFile as error:
            self.notes.skip(error)
        sources += sources_of(self.user_file.servers, "user", user_path, self.notes)
        return [replace(source, excluded=self._plugins_only()) for source in sources]

    def _plugins_only(self) -> Verdict | None:
        layer, reason = self.settings.plugins_only("mcp"), "managed settings admit servers only from plugins"
        return _exclusion("strictPluginOnlyCustomization", layer.file, reason) if layer else None

    def _connectors(self) -> list[Source]:
        connectors = self.options.get("connectors")
        if not connectors:
            return []
        if not {"proxy_url", "token", "servers"} <= connectors.keys():
            raise ConfigError("connectors= needs proxy_url, token and servers")
        is_off = self.settings.environment().get("ENABLE_CLAUDEAI_MCP_SERVERS", "").lower() in ("false", "0")
        is_off |= any(layer.get("disableClaudeAiConnectors") is True for layer in self.settings.layers)
        entries = {
            f"claude.ai {connector.get('name')}": {
                "type": "claudeai-proxy",
                "url": connector.get("url"),
                "id": connector.get("id"),
            }
            for connector in connectors["servers"]
        }
        return [] if is_off else sources_of(entries, "connector", "", self.notes)


def _exclusion(rule: str, file: str, reason: str) -> Verdict:
    return Verdict(False, "policy", rule, file, reason=reason, fix=ASK_ADMINISTRATOR)
