"""Finds installed plugins and the entries of their servers."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcpledger.actors.codec.facts import object_at
from mcpledger.config.documents import (
    Notes,
    UnreadableFile,
    as_text,
    parse_object,
    read_object,
    read_or_warn,
    read_text,
)
from mcpledger.config.settings import Settings
from mcpledger.config.sources import Source, server_map, sources_of
from mcpledger.events.names import safe
from mcpledger.events.text import clean_text


def installed_plugins(
    user_dir: Path, project: Path, settings: Settings, notes: Notes
) -> list[tuple[str, Path]]:
    """The id and folder of each plugin that trusted settings enable."""
    enabled = [
        plugin
        for plugin, is_enabled in settings.trusted.merged("enabledPlugins").items()
        if is_enabled is True
    ]
    index = read_or_warn(user_dir / "plugins" / "installed_plugins.json", notes) if enabled else {}
    installed = []
    for plugin in enabled:
        name, _, marketplace = plugin.partition("@")
        cache = user_dir / "plugins" / "cache" / marketplace / name
        if root := _folder_from_index(object_at(index, "plugins").get(plugin), project) or _newest_version(
            cache
        ):
            installed.append((plugin, root))
        else:
            notes.warn(cache, f"the plugin {plugin!r} is enabled but not installed")
    return installed


def plugin_sources(plugin: str, root: Path, user_dir: Path, settings: Settings, notes: Notes) -> list[Source]:
    """The entries of one plugin. `plugin` is its id, or empty for a folder named in `plugins=`."""
    manifest_path = root / ".claude-plugin" / "plugin.json"
    manifest = read_or_warn(manifest_path, notes)
    name = clean_text(str(manifest.get("name") or plugin.partition("@")[0] or root.name))
    plugin = plugin or name
    variables = {
        "CLAUDE_PLUGIN_ROOT": str(root),
        "CLAUDE_PLUGIN_DATA": str(user_dir / "plugins" / "data" / re.sub(r"[^\w-]", "-", plugin, flags=re.A)),
    } | _user_config_variables(plugin, manifest, settings)
    declared = manifest.get("mcpServers") or []
    sources: dict[str, Source] = {}
    for part in (None, *(declared if isinstance(declared, list) else [declared])):
        path = root / (part or ".mcp.json") if isinstance(part, str | None) else manifest_path
        try:
            entries = (
                part if path == manifest_path else _entries_in(path, notes, is_required=part is not None)
            )
        except UnreadableFile as error:
            notes.warn(path, f"{error.problem}; the plugin {safe(name)} gets no server from it")
            continue
        for source in sources_of(entries, "plugin", str(path), notes):
            sources[source.name] = replace(source, name=f"plugin:{name}:{source.name}", variables=variables)
    return list(sources.values())


def _entries_in(path: Path, notes: Notes, *, is_required: bool) -> dict[str, Any]:
    if path.suffix in (".mcpb", ".dxt"):
        raise UnreadableFile(path, "packed bundles are not read")
    document = parse_object(read_text(path), path, notes) if is_required else read_object(path, notes)
    return server_map(document or {}, str(path), notes)


def _user_config_variables(plugin: str, manifest: dict[str, Any], settings: Settings) -> dict[str, str]:
    options = {
        key: object_at(field).get("default") for key, field in object_at(manifest, "userConfig").items()
    }
    for layer in reversed(settings.layers):
        if layer.scope not in ("project", "local"):
            options |= object_at(layer.values, "pluginConfigs", plugin, "options")
    return {f"user_config.{key}": as_text(value) for key, value in options.items() if value is not None}


def _folder_from_index(installs: object, project: Path) -> Path | None:
    for install in map(object_at, installs if isinstance(installs, list) else [installs]):
        folder = install.get("installPath")
        is_for_project = install.get("projectPath") in (None, str(project))
        if isinstance(folder, str) and is_for_project and Path(folder).is_dir():
            return Path(folder)
    return None


def _newest_version(cache: Path) -> Path | None:
    def sort_key(version: Path) -> tuple[list[int], float]:
        is_numbered = re.fullmatch(r"v?\d+(\.\d+)+", version.name)  # Else a commit's hash.
        return [
            int(part) for part in re.findall(r"\d+", version.name) if is_numbered
        ], version.stat().st_mtime

    return max((version for version in cache.glob("*") if version.is_dir()), key=sort_key, default=None)
