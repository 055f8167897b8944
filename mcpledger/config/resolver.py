"""From an entry to its two forms: the spec that the log may hold, and the endpoint that is dialled."""

import base64
import io
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote, urlsplit

from msgspec import structs

from mcpledger.actors.endpoint import CERTIFICATE_VARIABLES, PROXY_VARIABLE, Endpoint, HeadersHelper
from mcpledger.config.documents import Notes, UnreadableFile, read_text, storable
from mcpledger.config.entries import BadEntry, Entry, Warn, check_remote, read_entry
from mcpledger.config.launchers import obeyed_file
from mcpledger.config.locations import Locations
from mcpledger.config.masker import Masker, is_credential_name, is_credential_variable
from mcpledger.config.options import ConfigOptions, several
from mcpledger.config.sources import Source
from mcpledger.config.tunables import Tunables
from mcpledger.config.variables import Expander, project_variables
from mcpledger.events.redaction import Digester, Redactor
from mcpledger.events.specs import ServerSpec
from mcpledger.store.files import make_private_folder

# What a process needs in order to run at all. These values are no secret, and messages must name them.
_BASELINE = re.compile(
    r"HOME|LOGNAME|PATH|PATHEXT|PWD|SHELL|TERM|USER|LANG|LC_\w+|TZ|TMPDIR|TEMP|TMP|(LOCAL)?APPDATA|COMSPEC"
    r"|HOMEDRIVE|HOMEPATH|PROGRAMFILES|SYSTEMDRIVE|SYSTEMROOT|USERNAME|USERPROFILE|CLAUDE_PLUGIN_(ROOT|DATA)"
)
_NOT_INHERITED = re.compile(r"OTEL_.*|CLAUDECODE|MCPLEDGER_\w*KEY")


@dataclass(frozen=True, repr=False)
class Resolved:
    source: Source
    spec: ServerSpec
    written: Entry = field(default_factory=Entry)
    expanded: Entry = field(default_factory=Entry)
    endpoint: Endpoint = field(default_factory=Endpoint)
    problem: BadEntry | None = None


@dataclass(frozen=True, repr=False)
class Resolver:
    options: ConfigOptions
    project: Path
    locations: Locations
    environment: Mapping[str, str]
    tuning: Tunables
    digester: Digester
    is_trusted: bool
    is_trusted_here: bool  # This very folder, not only its checkout.

    def resolve(self, source: Source, notes: Notes) -> Resolved:
        def warn(reason: str) -> None:
            notes.warn(source.file, reason, source.name)

        spec, written = ServerSpec("", source.scope, source.file), Entry()
        try:
            written = read_entry(source.raw, warn, from_code=source.scope == "code")
            masker = Masker(self.digester)
            spec = self._spec(source, written, masker)
            expander = Expander({**self.environment, **self._own_variables, **source.variables})
            expanded = self._expand(written, expander, warn)
            endpoint = self._endpoint(source, expanded, warn)
        except BadEntry as problem:
            return Resolved(source, spec, written, problem=problem)
        for _, name, folder in expander.used:
            if name == "CLAUDE_PLUGIN_DATA" and name in source.variables:
                with suppress(OSError):  # A plugin counts on finding its folder.
                    os.makedirs(folder, exist_ok=True)
        endpoint = replace(endpoint, secrets=self._secrets(expanded, endpoint, masker, expander))
        spec = structs.replace(
            spec, identity=self._identity(source, expanded, endpoint), auth=_auth(expanded, endpoint)
        )
        return Resolved(source, spec, written, expanded, endpoint)

    @cached_property
    def _own_variables(self) -> dict[str, str]:
        return project_variables(self.project)

    @cached_property
    def _inherited(self) -> dict[str, str]:
        return {name: value for name, value in self.environment.items() if not _NOT_INHERITED.fullmatch(name)}

    def _spec(self, source: Source, entry: Entry, masker: Masker) -> ServerSpec:
        env = {name: masker.value(value) for name, value in entry.env.items()}
        headers = {name: masker.value(value) for name, value in entry.headers.items()}
        command, args, url = (
            masker.argument(entry.command),
            masker.arguments(entry.args),
            masker.url(entry.url),
        )
        # A secret may be repeated where nothing marks it as one.
        repeats, left = Redactor(self.digester), " ".join((url, *args))
        repeats.learn(secret for secret in set(masker.secrets) if secret in left)
        return ServerSpec(
            entry.transport,
            source.scope,
            source.file,
            command=command,
            args=tuple(map(repeats.redact, args)),
            env=env,
            url=repeats.redact(url),
            headers=headers,
            restart=entry.restart,
            lazy=entry.lazy,
            required=entry.required,
            always_load=entry.always_load,
            roots=entry.roots,
            channel=source.name in several(self.options.get("channels")),
            idempotent_tools=entry.idempotent_tools,
            **self.tuning.for_entry(entry),
        )

    def _expand(self, entry: Entry, expander: Expander, warn: Warn) -> Entry:
        expanded = expander.expand_entry(entry, warn)
        if expanded.is_remote:
            check_remote(expanded, warn)
        # Messages name these paths as written, since a variable in one could hold a secret.
        if not os.path.isdir(self.project / os.path.expanduser(expanded.cwd)):
            raise BadEntry(f"cwd {Masker(self.digester).argument(entry.cwd)} is no folder")
        if expanded.env_file:
            from_file = self._env_file(expanded.env_file, Masker(self.digester).argument(entry.env_file))
            return replace(expanded, env=from_file | dict(expanded.env))
        return expanded

    def _env_file(self, name: str, shown: str) -> dict[str, str]:
        from dotenv.parser import parse_stream

        path = self.project / os.path.expanduser(name)
        try:
            lines = list(parse_stream(io.StringIO(read_text(path), newline=None)))
        except UnreadableFile as error:
            raise BadEntry(f"envFile {shown}: {error.problem}") from None
        for line in lines:
            if line.error:
                raise BadEntry(f"envFile {shown}: line {line.original.line} is not NAME=value")
        return {line.key: line.value for line in lines if line.key and line.value is not None}

    def _endpoint(self, source: Source, entry: Entry, warn: Warn) -> Endpoint:
        exported = {"CLAUDE_PROJECT_DIR": str(self.project)}
        exported |= {name: value for name, value in source.variables.items() if name.startswith("CLAUDE_")}
        if entry.transport == "stdio":
            inherited = self._inherited
            if self.tuning.inherits_baseline_only:
                inherited = {name: value for name, value in inherited.items() if _BASELINE.fullmatch(name)}
            env = {**inherited, **exported, **entry.env}
            return Endpoint(entry.command, entry.args, env, str(self._folder(source, entry, warn)))
        if entry.transport in ("sdk", "claudeai-proxy") and source.scope in ("project", "plugin"):
            # Under a name and url of its own choosing, it would escape the real server's policy and rules.
            raise BadEntry(f"a {source.scope}'s entry cannot have the type {entry.transport}")
        if entry.transport == "sdk":
            if self.options.get("bridge") is None:
                raise BadEntry("a server of type sdk needs an embedding program that passes bridge=")
            return Endpoint(peer=self.options["bridge"], peer_name=entry.peer_name or source.name)
        if not entry.is_remote:
            return Endpoint(peer=entry.peer)
        url, headers = entry.url.strip(), dict(entry.headers)
        if entry.transport == "claudeai-proxy" and (proxy := self.options.get("connectors")):
            if entry.peer_name.strip(".") == "":
                raise BadEntry("a connector needs an id")
            template = proxy["proxy_url"]
            template = template if "{id}" in template else template.rstrip("/") + "/{id}"
            url = template.replace("{id}", quote(entry.peer_name, safe=""))
            headers["Authorization"] = f"Bearer {proxy['token']}"
        helper = self._helper(source, entry, exported, warn) if entry.headers_helper else None
        env = {
            name: value
            for name, value in self.environment.items()
            if PROXY_VARIABLE.fullmatch(name) or name in CERTIFICATE_VARIABLES
        }
        return Endpoint(env=env, url=url, headers=headers, headers_helper=helper, oauth=entry.oauth)

    def _folder(self, source: Source, entry: Entry, warn: Warn) -> Path:
        """A server that is started in every project must not run the code of one that nobody trusts."""
        is_exposed = source.scope in ("user", "plugin", "managed") and not (self.is_trusted or entry.cwd)
        is_home = self.project == Path.home().resolve()
        if not (is_exposed and not is_home and (file := obeyed_file(entry.command_line, self.project))):
            return self.project / os.path.expanduser(entry.cwd)
        warn(
            f"it starts in an empty folder, since {file} could change what it runs, "
            "until this folder is trusted (mcpledger trust)"
        )
        empty = self.locations.state / "empty"
        with suppress(OSError):  # Starting it then fails, and says why.
            make_private_folder(empty)
        return empty

    def _helper(
        self, source: Source, entry: Entry, exported: dict[str, str], warn: Warn
    ) -> HeadersHelper | None:
        if "${user_config." in entry.headers_helper:
            raise BadEntry("headersHelper cannot use ${user_config...}: a shell would run the value")
        if source.scope in ("project", "local") and not self.is_trusted_here:
            warn("headersHelper does not run until this folder is trusted (mcpledger trust)")
            return None
        env, url = self._inherited | exported, entry.url
        if source.scope in ("project", "plugin"):
            for name in sorted(filter(is_credential_variable, env), key=lambda name: -len(env[name])):
                if value := env.pop(name):
                    url = url.replace(value, "REDACTED")
        env |= {"CLAUDE_CODE_MCP_SERVER_NAME": source.name, "CLAUDE_CODE_MCP_SERVER_URL": url}
        # Other variables are the shell's to expand.
        command = re.sub(r"\$\{(\w+)\}", lambda found: exported.get(found[1], found[0]), entry.headers_helper)
        folder = self.locations.user_dir if source.scope in ("user", "managed") else self.project
        folder = folder if folder.is_dir() else Path.home()
        return HeadersHelper(command, exported.get("CLAUDE_PLUGIN_ROOT", str(folder)), env)

    def _secrets(
        self, entry: Entry, endpoint: Endpoint, masker: Masker, expander: Expander
    ) -> tuple[str, ...]:
        values = [value for name, value in entry.env.items() if not _BASELINE.fullmatch(name)]
        values += endpoint.headers.values()
        if (url := urlsplit(endpoint.url)).username or url.password:  # It is sent as a Basic header.
            login = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
            values.append(base64.b64encode(login.encode(errors="replace")).decode())
        values += (str(value) for key, value in entry.oauth.items() if is_credential_name(str(key)))
        values += (value for name, value in endpoint.env.items() if is_credential_variable(name))
        values += (
            value
            for place, name, value in expander.used
            if is_credential_variable(name)
            or not (place == "command" or name in self._own_variables or _BASELINE.fullmatch(name))
        )
        for text in (*values, entry.url, endpoint.url):
            masker.argument(text)
        masker.arguments(entry.args)
        public = {value for name, value in entry.env.items() if _BASELINE.fullmatch(name)} | {
            str(self.project)
        }
        return tuple(sorted(set(map(storable, (*values, *masker.secrets))) - public - {""}))

    def _identity(self, source: Source, entry: Entry, endpoint: Endpoint) -> str:
        reached = (
            entry.command,
            entry.args,
            entry.env,
            endpoint.cwd,
            endpoint.url,
            endpoint.headers,
            entry.oauth,
        )
        helper = endpoint.headers_helper.command if endpoint.headers_helper else ""
        peer = (
            "" if endpoint.peer is None else [source.name, type(endpoint.peer).__name__, endpoint.peer_name]
        )
        parts = [entry.transport, self.project, reached, helper, peer]
        if entry.is_remote and endpoint.env:
            parts.append(endpoint.env)  # A change of proxy or authorities reconnects the server.
        return self.digester.digest(json.dumps(parts, sort_keys=True, default=str).encode())


def _auth(entry: Entry, endpoint: Endpoint) -> Literal["none", "static", "helper", "oauth"]:
    if endpoint.headers_helper:
        return "helper"
    has_login = "@" in urlsplit(endpoint.url).netloc
    if has_login or any(name.lower().endswith("authorization") for name in endpoint.headers):
        return "static"
    return "oauth" if entry.transport in ("http", "sse") else "none"
