"""The whole of a sign-in, with nothing stood in for: Chromium, an OpenID provider and GNOME's keyring."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from jeepney import message_bus
from jeepney.io.blocking import Proxy, open_dbus_connection

HERE = Path(__file__).parent
KEYRING = """
printf password | gnome-keyring-daemon --foreground --unlock --components=secrets > /dev/null &
echo "$DBUS_SESSION_BUS_ADDRESS"
read -r _
kill $!
"""
STORED_KEYS = """
import secretstorage
for item in secretstorage.search_items(secretstorage.dbus_init(), {"service": "mcpledger"}):
    print(len(item.get_secret()))
"""


def wait_for(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.1)
    raise AssertionError("the condition never held")


@pytest.fixture
def secret_service(scratch, monkeypatch):
    """On a bus of its own, with its files in the scratch home. The keyring package finds it by itself."""
    monkeypatch.delenv("PYTHON_KEYRING_BACKEND")
    (scratch.home / "run").mkdir(0o700)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(scratch.home / "run"))
    command, pipe = ["dbus-run-session", "--", "sh", "-c", KEYRING], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as session:
        address = session.stdout.readline().strip()
        monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", address)
        with open_dbus_connection(address) as bus:
            wait_for(lambda: Proxy(message_bus, bus).NameHasOwner("org.freedesktop.secrets")[0])
        yield session


@pytest.fixture
def server_url(interop_dir):
    command = ["node", HERE / "oidc_server.cjs", interop_dir]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield next(line for line in server.stdout if line.startswith("http")).strip()
        server.kill()


@pytest.mark.timeout(300)
def test_sign_in_through_chromium_with_the_key_in_a_secret_service(
    secret_service, server_url, interop_dir, scratch, cli, monkeypatch
):
    def login(choice, status):
        person = ["node", HERE / "sign_in_browser.cjs", interop_dir, shutil.which("chromium"), choice]
        monkeypatch.setenv("BROWSER", f"{shlex.join(map(str, person))} %s")
        done, page = cli("login", "notes", status=status), scratch.project / f"{choice}.txt"
        wait_for(page.exists)
        return done.stdout + done.stderr, page.read_text()

    cli("add", "--transport", "http", "notes", server_url)
    output, page = login("consent", 0)
    assert "notes: signed in and connected, with 1 tool" in output and "warning" not in output
    assert page.startswith("Signed in")
    assert subprocess.check_output([sys.executable, "-c", STORED_KEYS], text=True) == "64\n"
    assert not list(scratch.state.rglob("token.key"))
    assert "the system keyring" in cli("get", "notes").stdout

    output, page = login("cancel", 1)
    assert "consent was denied" in output and page.startswith("Not signed in")
    assert [cli("call", "mcp__notes__whoami").stdout for _ in range(2)] == ["ada\n"] * 2
    assert "credentials-renewed" in cli("log").stdout

    address = os.environ["DBUS_SESSION_BUS_ADDRESS"]
    monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", f"unix:path={scratch.home}/no-bus")
    assert "is in the system keyring, but" in cli("call", "mcp__notes__whoami", status=1).stderr
    monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", address)
    assert "its tokens are revoked" in cli("logout", "notes").stdout
    assert "needs-auth" in cli("call", "mcp__notes__whoami", status=1).stderr
