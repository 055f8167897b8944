"""The user's file, ~/.claude.json: another program's, often megabytes, and only a little of it ours."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from mcpledger.actors.codec.facts import object_at
from mcpledger.config.documents import Notes, UnreadableFile, decode, parse_object, read_bytes
from mcpledger.config.locations import main_checkout

# JavaScript cuts text in the middle of an emoji, and msgspec refuses the half that is left.
_CUT_EMOJI = re.compile(rb"\\ud(?=[89ab]..(?!\\ud[c-f]))")
_STAND_IN = rb"\u0000\u0001"


@dataclass(frozen=True, repr=False)
class UserFile:
    servers: object = None
    here: Any = None  # `projects[path]` for the project's own folder,
    checkout: Any = None  # and for the top of its checkout, if that is another folder.

    @property
    def sections(self) -> list[dict[str, Any]]:
        return [section for section in (self.here, self.checkout) if section]


class _Outline(msgspec.Struct, rename="camel"):
    mcp_servers: msgspec.Raw = msgspec.Raw(b"null")
    projects: dict[str, msgspec.Raw] = {}


def project_key(projects: dict[str, Any], folder: Path) -> str:
    """On Windows the keys are written with either kind of slash."""
    return str(folder) if str(folder) in projects else folder.as_posix()


def read_user_file(path: Path, project: Path, notes: Notes) -> UserFile:
    root = main_checkout(project)
    try:
        data = read_bytes(path)
        ours = b"{}" if data is None else _our_part(data, {project, root})
        document = parse_object(decode(ours, path), path, notes)
    except UnreadableFile as error:
        notes.skip(error)
        return UserFile()
    projects = object_at(document, "projects")
    here, checkout = (object_at(projects, project_key(projects, folder)) for folder in (project, root))
    return UserFile(document.get("mcpServers"), here, checkout if root != project else None)


def _our_part(data: bytes, folders: set[Path]) -> bytes:
    """Skipping other projects' histories is several times faster than building them."""
    try:
        outline = msgspec.json.decode(_CUT_EMOJI.sub(_STAND_IN.replace(b"\\", b"\\\\"), data), type=_Outline)
    except (ValueError, RecursionError):
        return data
    keys = {project_key(outline.projects, folder) for folder in folders}
    outline.projects = {key: outline.projects[key] for key in keys & outline.projects.keys()}
    return msgspec.json.encode(outline).replace(_STAND_IN, rb"\ud")
