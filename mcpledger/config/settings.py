"""The settings files, strongest first, each knowing whether it may grant anything."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mcpledger.actors.codec.facts import object_at
from mcpledger.actors.endpoint import PROXY_VARIABLE
from mcpledger.config.documents import (
    Notes,
    UnreadableFile,
    as_text,
    kind_of,
    read_given,
    read_object,
    read_or_warn,
)
from mcpledger.config.locations import Locations, checkout_root


@dataclass(frozen=True)
class Layer:
    scope: str  # managed, settings, local, project or user.
    file: str
    values: dict[str, Any] = field(repr=False)
    trusted: bool = True  # A file in a folder that nobody trusted can only restrict.

    def get(self, key: str) -> Any:
        *outer, last = key.split(".")
        return object_at(self.values, *outer).get(last)

    def names(self, key: str, notes: Notes) -> list[str]:
        """A list of text. A lone string counts as a list of one, since dropping it could drop a denial."""
        value = self.get(key)
        items = value if isinstance(value, list) else [] if value is None else [value]
        for item in items:
            if not isinstance(item, str):
                notes.warn(self.file, f"{key} holds {kind_of(item)} where text belongs; it is skipped")
        return [item for item in items if isinstance(item, str)]


@dataclass(frozen=True)
class Settings:
    layers: tuple[Layer, ...] = ()
    broken: UnreadableFile | None = None  # A managed file whose policy is unknown.

    @property
    def managed(self) -> "Settings":
        return Settings(tuple(layer for layer in self.layers if layer.scope == "managed"), self.broken)

    @property
    def trusted(self) -> "Settings":
        return Settings(tuple(layer for layer in self.layers if layer.trusted), self.broken)

    def having(self, key: str) -> Iterator[Layer]:
        return (layer for layer in self.layers if layer.get(key) is not None)

    def first(self, key: str) -> Any:
        return next((layer.get(key) for layer in self.having(key)), None)

    def lock(self, key: str) -> Layer | None:
        """The managed file that turns on a restriction. A value that is not plainly false turns it on."""
        layer = next(self.managed.having(key), None)
        return layer if layer and layer.get(key) is not False else None

    def merged(self, key: str) -> dict[str, Any]:
        return {
            name: value for layer in self.layers[::-1] for name, value in object_at(layer.values, key).items()
        }

    def environment(self) -> dict[str, str]:
        """The process's environment, with what trusted settings add to it."""
        environment = dict(os.environ)
        for layer in self.trusted.layers[::-1]:
            for name, value in object_at(layer.values, "env").items():
                if value is not None and re.fullmatch(r"[^=\0]+", name) and "\0" not in str(value):
                    # Otherwise a weaker `https_proxy` would win over an administrator's `HTTPS_PROXY`.
                    others = {name.lower(), name.upper()} if PROXY_VARIABLE.fullmatch(name) else set()
                    environment |= dict.fromkeys({name, *others & environment.keys()}, as_text(value))
        return environment

    def hooks(self) -> list[tuple[str, dict[str, Any]]]:
        """The `hooks` objects that may run, each with its file."""
        if self.lock("disableAllHooks"):
            return []
        only_managed = self.broken or self.lock("allowManagedHooksOnly") or self.plugins_only("hooks")
        usable = (
            self.managed if only_managed or self.trusted.first("disableAllHooks") is True else self.trusted
        )
        return [(layer.file, hooks) for layer in usable.layers if (hooks := object_at(layer.values, "hooks"))]

    def plugins_only(self, surface: str) -> Layer | None:
        layer = self.lock("strictPluginOnlyCustomization")
        surfaces = layer.get("strictPluginOnlyCustomization") if layer else None
        return None if isinstance(surfaces, list) and surface not in surfaces else layer


def read_settings(
    locations: Locations, project: Path | None, given: Sequence[str], notes: Notes, *, trusted: bool
) -> Settings:
    """Without a project, only managed files and those that the caller gave are read."""
    layers, broken = _managed_layers(locations.managed, notes)
    layers += [Layer("settings", *read_given(text, "--settings", notes)) for text in reversed(given)]
    if project is not None:
        user_dir = locations.user_dir.resolve()
        files = {
            project / ".claude" / "settings.local.json": "local",
            checkout_root(project) / ".claude" / "settings.local.json": "local",
            project / ".claude" / "settings.json": "project",
        } | {user_dir / "settings.json": "user"}
        for path, scope in files.items():
            if values := read_or_warn(path, notes):
                layers.append(Layer(scope, str(path), values, trusted or path.parent == user_dir))
    for layer in layers:
        _warn_of_misplaced(layer, notes)
    return Settings(tuple(layers), broken)


def _managed_layers(folder: Path, notes: Notes) -> tuple[list[Layer], UnreadableFile | None]:
    layers: list[Layer] = []
    broken, drop_ins = None, folder / "managed-settings.d"
    try:
        names = sorted(name for name in os.listdir(drop_ins) if name.endswith(".json") and name[0] != ".")
    except (FileNotFoundError, NotADirectoryError):
        names = []
    except OSError as error:
        names, broken = [], UnreadableFile(drop_ins, error.strerror or str(error))
    for path in (folder / "managed-settings.json", *(drop_ins / name for name in names)):
        try:
            if values := read_object(path, notes):
                layers.insert(0, Layer("managed", str(path), values))
        except UnreadableFile as error:
            broken = broken or error
    if broken:
        notes.warn(broken.file, f"{broken.problem}; no server starts until this managed file can be read")
    return layers, broken


def _warn_of_misplaced(layer: Layer, notes: Notes) -> None:
    if layer.get("mcpServers"):
        notes.warn(layer.file, "mcpServers is not read from a settings file; move it to .mcp.json")
    for key in ("permissions", "env", "hooks", "enabledPlugins"):
        if not isinstance(layer.get(key), dict | None):
            notes.warn(layer.file, f"{key} is {kind_of(layer.get(key))}, not an object; it is ignored")
    if idle := [key for key in ("env", "hooks", "enabledPlugins") if layer.get(key) and not layer.trusted]:
        notes.warn(layer.file, f"ignored until this folder is trusted (mcpledger trust): {', '.join(idle)}")
    for key in ("deny", "ask", "allow"):
        if layer.get(key):
            notes.warn(layer.file, f"{key} is ignored here; it belongs inside permissions")
