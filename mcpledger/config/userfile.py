"""Reads our few keys from the user's file, ~/.claude.json, which belongs to Claude Code."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mcpledger.actors.codec.facts import object_at
from mcpledger.config.documents import Notes, UnreadableFile, read_object
from mcpledger.config.layers import Layer, require_name_lists
from mcpledger.config.locations import main_checkout


@dataclass(frozen=True, repr=False)
class UserFile:
    """The user-scope servers, and the sections of `projects` that concern this project."""

    servers: object = None
    here: Any = None  # The section for the project's own folder.
    checkout: Any = None  # The section for the top of its checkout, if that is another folder.

    @property
    def sections(self) -> list[dict[str, Any]]:
        return [section for section in (self.here, self.checkout) if section]


def project_key(projects: dict[str, Any], folder: Path) -> str:
    """A folder's key in `projects`. On Windows, keys are written with either kind of slash."""
    return str(folder) if str(folder) in projects else folder.as_posix()


def read_user_file(path: Path, project: Path, notes: Notes) -> UserFile:
    root = main_checkout(project)
    try:
        document = read_object(path, notes) or {}
        projects = object_at(document, "projects")
        here, checkout = (object_at(projects, project_key(projects, folder)) for folder in (project, root))
        for section in (here, checkout):
            require_name_lists(Layer("local", str(path), section))
    except UnreadableFile as error:
        notes.skip_or_stop(error)  # It may disable any server.
        return UserFile()
    return UserFile(document.get("mcpServers"), here, checkout if root != project else None)
