"""Which of the host's environment variables a stdio server inherits."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from mcpledger.actors.endpoint import PROXY_VARIABLE
from mcpledger.config.documents import UnreadableFile, read_text
from mcpledger.config.entries import Entry
from mcpledger.config.masker import BASELINE_VARIABLE, credentials_in

_HOST_ONLY = re.compile(r"OTEL_.*|CLAUDECODE|MCPLEDGER_\w*(KEY|TOKEN)|MCP_CLIENT_SECRET")
_NODE_LAUNCHER = re.compile(r"(?<![\w.-])(npx|npm|pnpx|pnpm|yarn|bunx|bun|deno)(\.\w+)?(\s|$)", re.I)
_PYTHON_LAUNCHER = re.compile(r"(?<![\w.-])(uvx?|pipx?)(\.\w+)?(\s|$)", re.I)
# A launcher that downloads the server needs its registry's credentials.
_REGISTRY_VARIABLES = {
    _NODE_LAUNCHER: re.compile(
        r"(npm_config|pnpm_config|yarn|bun_config|corepack_npm)_.*|NODE_AUTH_TOKEN", re.I
    ),
    _PYTHON_LAUNCHER: re.compile(r"(UV|PIP)_\w*(INDEX|PROXY|FIND_LINKS)\w*"),
}
_NPMRC_VARIABLE = re.compile(r"npm_config_(user|global)config", re.I)
_ENV_FLAG = re.compile(r"\0(?:-e|--env)[\0=]?(\w+)(?=\0)")  # As in: docker run -e NAME
_SHELL_VARIABLE = re.compile(r"[$%](\w+)")  # As in: sh -c 'server --key $NAME'


class HostEnvironment:
    """The host's variables, sorted into those that any process may have and those that hold credentials."""

    def __init__(self, variables: Mapping[str, str], trusted_project: Path | None) -> None:
        self.variables = {name: value for name, value in variables.items() if not _HOST_ONLY.fullmatch(name)}
        self._trusted_project = trusted_project

    @cached_property
    def credentials(self) -> frozenset[str]:
        names = {name for name, value in self.variables.items() if credentials_in(name, value)}
        if any(name.startswith("GIT_CONFIG_") for name in names):  # git stops if one of its list is missing.
            names |= self.variables.keys() & {"GIT_CONFIG_COUNT"}
        return frozenset(name for name in names if not PROXY_VARIABLE.fullmatch(name))

    def inherited_by(
        self, entry: Entry, *, has_variables: bool, baseline_only: bool
    ) -> tuple[dict[str, str], tuple[str, ...]]:
        """The variables that a server inherits, and the names of the credentials withheld from it."""
        if entry.transport != "stdio":
            return {}, ()
        if entry.inherit_env is True:
            return self.variables, ()
        named = {name.upper() for name in (*(entry.inherit_env or ()), *entry.env)}
        named |= {name.upper() for name in self._needed_by_command(entry, has_variables)}
        withheld = {name for name in self.credentials if name.upper() not in named}
        inherited = {
            name: value
            for name, value in self.variables.items()
            if name not in withheld
            and (not baseline_only or name.upper() in named or BASELINE_VARIABLE.fullmatch(name))
        }
        return inherited, tuple(sorted(withheld))

    def _needed_by_command(self, entry: Entry, has_variables: bool) -> Iterable[str]:
        yield from _ENV_FLAG.findall("\0".join(("", *entry.args, "")))
        line = " ".join(entry.command_line)
        if has_variables:  # An argument given in code may be a user's text, which must not name a credential.
            yield from _SHELL_VARIABLE.findall(line)
        for launcher, variables in _REGISTRY_VARIABLES.items():
            if launcher.search(line):
                yield from filter(variables.fullmatch, self.variables)
        if _NODE_LAUNCHER.search(line):
            yield from self._named_by_npmrc

    @cached_property
    def _named_by_npmrc(self) -> list[str]:
        """The variables that npm's own settings use, as in `_authToken=${NPM_TOKEN}`."""
        files = [value for name, value in self.variables.items() if _NPMRC_VARIABLE.fullmatch(name)]
        for folder in filter(None, (os.path.expanduser("~"), str(self._trusted_project or ""))):
            files += (os.path.join(folder, name) for name in (".npmrc", ".yarnrc.yml"))
        names = []
        for file in files:
            with suppress(UnreadableFile):
                names += re.findall(r"\$\{(\w+)", re.sub(r"(?m)^\s*[#;].*", "", read_text(Path(file))))
        return names
