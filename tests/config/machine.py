"""A user's machine in a scratch folder: a project, a home and a managed folder."""

import json
from pathlib import Path

import pytest

from mcpledger.config.locations import Locations, decision_store
from mcpledger.events.kinds.gates import ConfigWarning
from mcpledger.events.redaction import Digester
from mcpledger.gates.planner import make_plan

DIGESTER = Digester(b"a key for tests")


class Machine:
    def __init__(self, root: Path):
        self.root = root.resolve()
        self.project = self.root / "project"
        self.project.mkdir(parents=True, exist_ok=True)
        self.home = self.root / "home"
        self.locations = Locations(
            state=self.root / "state",
            managed=self.root / "managed",
            user_dir=self.root / "claude",
            user_file=self.root / "claude" / ".claude.json",
        )
        self.mcp_json = self.project / ".mcp.json"
        self.managed_mcp = self.locations.managed / "managed-mcp.json"
        self.settings_files = {
            "managed": self.locations.managed / "managed-settings.json",
            "local": self.project / ".claude" / "settings.local.json",
            "project": self.project / ".claude" / "settings.json",
            "user": self.locations.user_dir / "settings.json",
        }
        self.decisions = decision_store(self.locations, self.project)

    def write(self, path, content):
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    def project_servers(self, **servers):
        self.write(self.mcp_json, {"mcpServers": servers})

    def user_file(self, user=None, **section):
        self.write(self.locations.user_file, {"mcpServers": user, "projects": {str(self.project): section}})

    def settings(self, scope, **values):
        return self.write(self.settings_files[scope], values)

    def plan(self, **options):
        return make_plan({"project": self.project, "locations": self.locations} | options, DIGESTER)

    def one(self, entry, **options):
        """The planned server for one entry in a file."""
        return self.plan(mcp_config=json.dumps({"mcpServers": {"s": entry}}), **options).servers["s"]

    def states(self, **options):
        return {name: server.blocked for name, server in self.plan(**options).servers.items()}


def warnings(plan):
    return "\n".join(note.describe() for _, note in plan.notes if isinstance(note, ConfigWarning))


@pytest.fixture
def machine(scratch):
    return Machine(scratch.project.parent)
